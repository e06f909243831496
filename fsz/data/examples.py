"""A classifier's support set or its test images, read as a run's data is."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fsz.data.features import (
    Features,
    FeatureStore,
    Rescaling,
    as_vectors,
    holds_vectors,
    vector_digests,
)
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.reading.arrays import as_labels, as_parents, as_picture, form_of
from fsz.data.reading.objects import images_in_frame, is_frame, is_pair
from fsz.data.reading.options import ReadingOptions
from fsz.data.source import Index, Reading, Sample, Source
from fsz.data.store import Store, open_store
from fsz.data.taxonomy import Parent
from fsz.errors import InputError, encodable
from fsz.plugins.registry import Registry

DEFAULT_SIZE = 84


@dataclass(frozen=True)
class Examples:
    store: Store
    rows: np.ndarray
    labels: list[Any]
    parents: list[Parent]
    preprocessing: Preprocessing | Rescaling
    on_disk: bool
    """They come from files, so their features are worth caching."""
    reading: Reading
    folder: Path | None = None
    """The one that the store's names start from."""
    texts: dict[Any, str] = field(default_factory=dict)
    """What a class table calls each label."""

    @property
    def paths(self) -> list[str]:
        """Where a user finds each."""
        names = [self.store.index.name[row] for row in self.rows]
        if self.folder:
            names = [str(self.folder / n) if (self.folder / n).exists() else n for n in names]
        return list(map(encodable, names))

    def pictures(self, places: Any = slice(None)) -> Iterator[np.ndarray]:
        """Images `[H, W, C]` as they are stored."""
        return (self.store.read_unenlarged(row[None])[0] for row in self.rows[places])

    @property
    def contents(self) -> np.ndarray:
        """A digest of each, which its copies share."""
        return np.array(self.store.index.content, np.uint64)[self.rows]

    @property
    def photos(self) -> np.ndarray:
        """A digest of each, which all versions of its photo share."""
        index = self.store.index
        return np.array(index.content, np.uint64)[np.array(index.photo)[self.rows]]


def read_examples(
    X: Any, y: Any, coarse: Any, request: DataRequest, registry: Registry
) -> Examples:
    """`X` is images or vectors with their labels `y`, or alone anything that is a dataset."""
    if y is None and is_pair(X):
        X, y = X
    if y is None:
        if coarse is not None:
            raise InputError("Pass `coarse` with labels. A dataset holds its own coarse classes.")
        return _of_dataset(X, request, registry)
    if request.classes:
        raise InputError(
            "`classes` is for a dataset. Beside labels, pass `coarse` and `names` to `fit`."
        )
    if isinstance(X, str | Path) or not hasattr(X, "__iter__"):
        raise InputError(f"With labels, pass a list of images, and not {form_of(X)}.")
    X = X if hasattr(X, "__len__") else list(X)
    labels = as_labels(y, len(X))
    parents = as_parents(coarse, len(X))
    if isinstance(request.preprocessing, Rescaling) or holds_vectors(X):
        vectors, places = as_vectors(X), range(len(X))
        how = request.rescaling_for(vectors)
        index = Index(
            name=[f"row {place}" for place in places],
            content=vector_digests(vectors),
            photo=list(places),
        )
        store = FeatureStore(vectors, how, index)
        return Examples(store, np.arange(len(X)), labels, parents, how, False, Reading())
    return _of_images(X, labels, parents, request)


class _Listed(Source):
    """Each image carries its place in the list as its ancestor, since some may be left out."""

    published, can_skip = False, True

    def __init__(self, images: list[Any], labels: list[Any], options: ReadingOptions) -> None:
        self.images, self.labels = images, list(map(str, labels))
        self.skip_unreadable, self.find_versions = options.skip_unreadable, options.versions
        self.on_disk = all(isinstance(image, str | Path) for image in images)

    def files(self) -> list[Path]:
        return [Path(image).expanduser().resolve() for image in self.images] if self.on_disk else []

    def identity(self) -> Any:
        names = list(map(str, (*self.files(), *self.images))) if self.on_disk else None
        return names and (names, self.labels, self.skip_unreadable, self.find_versions)

    def samples(self) -> Iterable[Sample]:
        for place, (image, label) in enumerate(zip(self.images, self.labels, strict=True)):
            name = str(image) if isinstance(image, str | Path) else f"image {place}"
            yield Sample(as_picture(image, name), label, name, above=(str(place),))


def _of_images(X: Any, labels: list[Any], parents: list[Parent], request: DataRequest) -> Examples:
    options = request.reading_options()
    source = _Listed(images_in_frame(X, options) if is_frame(X) else list(X), labels, options)
    how = request.preprocessing_for(source, DEFAULT_SIZE, options)
    store = open_store(source, source.identity(), how)
    places = [int(place) for (place,) in store.index.above]
    labels, parents = [labels[at] for at in places], [parents[at] for at in places]
    rows = np.arange(len(places))
    return Examples(store, rows, labels, parents, store.how, source.on_disk, store.reading)


def _of_dataset(X: Any, request: DataRequest, registry: Registry) -> Examples:
    request, folder = replace(request, part=request.part or "support"), None
    if on_disk := isinstance(X, str | Path):
        if not (X := Path(X).expanduser()).exists():
            raise InputError(
                f"There is no {'test' if request.part == 'test' else 'support'} set at '{X}'."
            )
        folder = X if X.is_dir() else X.parent
    if not (request.image_size or request.preprocessing or isinstance(X, Features)):
        request = replace(request, image_size=DEFAULT_SIZE)
    dataset = load_dataset(replace(request, dataset=X), registry)
    owners = [dataset.classes[label] for label in dataset.labels]
    values = dataset.label_values
    return Examples(
        store=dataset.store,
        rows=dataset.rows,
        labels=[values.get(info.name, info.name) for info in owners],
        parents=[info.parent for info in owners],
        preprocessing=dataset.preprocessing,
        on_disk=on_disk,
        reading=dataset.reading,
        folder=folder,
        texts={values.get(name, name): text for name, text in dataset.texts.items()},
    )
