"""Lists the samples of a Python object: a torch dataset, a data frame, a list, or `(X, y)`."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.utils import data as torch_data

from fsz.data.reading.arrays import as_label, as_labels, as_lineage, as_picture, form_of
from fsz.data.reading.columns import image_column, rows_of, titled
from fsz.data.reading.listing import Listing
from fsz.data.reading.locating import Locator
from fsz.data.reading.names import split_name
from fsz.data.reading.options import ReadingOptions, Role
from fsz.data.reading.table import Table
from fsz.data.source import Sample
from fsz.data.taxonomy import parents_of
from fsz.errors import InputError, listed

_FORMS = (
    "A dataset is a name, a path, a DataFrame, (images, labels), fsz.Features, or a sequence of "
    "(image, label) or of dicts"
)


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "itertuples")


def _table_of(frame: Any) -> Table:
    if not len(frame):
        raise InputError("The DataFrame has no rows.")
    cells = frame.astype(object).where(frame.notna(), None)
    rows = list(cells.itertuples(index=False, name=None))
    places = [f"row {row}" for row in range(len(rows))]
    return Table("the DataFrame", list(map(str, frame.columns)), rows, places)


def list_frame(frame: Any, options: ReadingOptions) -> Listing:
    listing, table = Listing(options), _table_of(frame)
    locator = Locator.in_folder(options.images or Path())
    listing.add_rows(locator.locate(table, rows_of(table, options.columns)))
    listing.settle_lookalikes()
    listing.reading.layout = "a table"
    return listing


def images_in_frame(frame: Any, options: ReadingOptions) -> list[Any]:
    table = _table_of(frame)
    column = image_column(table, options.columns) if len(table.titles) > 1 else 0
    cells = [row[column] for row in table.rows]
    return [options.images / c if options.images and isinstance(c, str) else c for c in cells]


def is_pair(value: Any) -> bool:
    """Whether it is `(images, labels)`, and not two items of `(image, label)`."""
    if not (isinstance(value, tuple | list) and len(value) == 2):
        return False
    if not all(hasattr(side, "__len__") and not isinstance(side, Mapping | str) for side in value):
        return False
    return not all(isinstance(side, tuple) and len(side) in (2, 3) for side in value)


class Items:
    """Gives an object's samples one at a time, and as often as asked."""

    def __init__(self, dataset: Any, options: ReadingOptions) -> None:
        self.columns = options.columns or {}
        self.values: dict[str, Any] = {}
        """Each label as it came, by its text."""
        if isinstance(dataset, torch_data.DataLoader):
            raise InputError(f"{_FORMS}, not a DataLoader. Pass its .dataset.")
        if isinstance(dataset, Mapping):
            raise InputError(f"{_FORMS}, not {form_of(dataset)}. Pass one of its values.")
        if is_pair(dataset):
            images = images_in_frame(dataset[0], options) if is_frame(dataset[0]) else dataset[0]
            dataset = list(zip(images, as_labels(dataset[1], len(images)), strict=True))
        elif (
            not hasattr(dataset, "__len__")
            or not hasattr(dataset, "__getitem__")
            or isinstance(dataset, torch_data.IterableDataset)
        ):
            if not hasattr(dataset, "__iter__"):
                raise InputError(f"{_FORMS}, not {form_of(dataset)}.")
            dataset = list(dataset)
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Sample]:
        names_of: dict[int, list[str]] = {}
        for row in range(len(self.dataset)):
            place = f"item {row}"
            owner, index = _owner(self.dataset, row)
            fields = self._fields(owner[index], place)
            if id(owner) not in names_of:
                names_of[id(owner)] = _class_names(owner, self.columns.get("label"))
            label = _named(as_label(fields["label"], place), names_of[id(owner)], place)
            if self.values.setdefault(str(label), label) != label:
                other = self.values[str(label)]
                raise InputError(
                    f"The labels hold both {other!r} and {label!r}. Give them one type."
                )
            lineage = as_lineage(fields.get("coarse"), place)
            coarse, above = parents_of([lineage])[lineage]
            split, photo = (
                None
                if (value := as_label(fields.get(role), place, optional=True)) is None
                else str(value)
                for role in ("split", "photo")
            )
            image = fields["path"]
            name = str(image) if isinstance(image, str | Path) else place
            split = split and split_name(split, place)
            yield Sample(as_picture(image, place), str(label), name, coarse, split, above, photo)

    def _fields(self, item: Any, place: str) -> dict[str, Any]:
        if isinstance(item, tuple | list) and len(item) >= 2:
            return dict(zip(("path", "label", "coarse"), item, strict=False))
        if not isinstance(item, Mapping):
            raise InputError(f"{_FORMS}, and {place} is {form_of(item)}. Give each image a label.")
        keys = {
            role: self._key(item, role) for role in ("path", "label", "coarse", "split", "photo")
        }
        for role in ("path", "label"):
            if keys[role] not in item:
                raise InputError(
                    f"{place} is a dict of {listed(item)}. Say which key is the {role}, with "
                    f"set={{'dataset.columns.{role}': KEY}}."
                )
        return {role: item.get(key) for role, key in keys.items()}

    def _key(self, item: Mapping[Any, Any], role: Any) -> Any:
        return self.columns.get(role) or _usual_key(list(item), role)


def _usual_key(keys: list[Any], role: Role) -> Any:
    titles = list(map(str, keys))
    if role == "photo":
        return None
    found = titled(role, titles, surely=True) or (titled(role, titles) if role != "split" else [])
    # Hugging Face's items may hold the image, and beside it the path that it once had.
    found.sort(key=lambda at: titles[at].lower() not in ("image", "img", "label"))
    return keys[found[0]] if found else None


def _owner(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that really holds an item, since each may number its classes in its own way."""
    while True:
        if type(dataset) is torch_data.Subset:
            dataset, index = dataset.dataset, int(dataset.indices[index])
        elif type(dataset) is torch_data.ConcatDataset:
            starts = [0, *dataset.cumulative_sizes]
            part = bisect_right(starts, index) - 1
            dataset, index = dataset.datasets[part], index - starts[part]
        else:
            return dataset, index


def _class_names(dataset: Any, key: str | None) -> list[str]:
    """The names that a dataset's whole-number labels stand for. Empty if it has none."""
    if isinstance(features := getattr(dataset, "features", None), Mapping):  # Hugging Face's
        feature = features.get(key or _usual_key(list(features), "label"))
        return list(getattr(feature, "names", ()))
    names = getattr(dataset, "classes", None)
    names = [] if names is None or isinstance(names, int) else list(map(str, names))
    if transform := getattr(dataset, "target_transform", None):
        numbers = set(map(int, getattr(dataset, "targets", range(len(names))))) if names else ()
        if any(as_label(transform(n), f"the class {names[n]}") != n for n in numbers):
            return []
    return names


def _named(label: Any, names: list[str], place: str) -> Any:
    if not names or type(label) is not int:
        return label
    if not 0 <= label < len(names):
        raise InputError(
            f"The label of {place} is {label}, and the dataset's {len(names)} class names are "
            "numbered from 0. Pass a list of (image, label) instead."
        )
    return names[label]


def image_of_item(item: Any, options: ReadingOptions) -> Any:
    """The image itself, also of `(image, label)` or of a dict."""
    if isinstance(item, Mapping) and "bytes" not in item:
        key = (options.columns or {}).get("path") or _usual_key(list(item), "path")
        return item.get(key, item)
    is_pair_with_label = isinstance(item, tuple) and len(item) in (2, 3)
    return item[0] if is_pair_with_label else item
