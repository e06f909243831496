"""From a store's flat index to a `Dataset`, and the line that says what was understood."""

import copy
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np

from fsz.data import classes as grouping
from fsz.data.dataset import Dataset
from fsz.data.features import Rescaling
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.source import SPLITS, Source
from fsz.data.store import Store
from fsz.errors import InputError

Part = Literal["support", "more", "test"]
"""All but the data's test part, for a new support set or to add to one; or else that part, which
is all if the data names none."""
TEST_PART = "the test part, which a support set never takes"


def assemble(
    name: str,
    source: Source,
    store: Store,
    how: Preprocessing | Rescaling,
    class_table: str | Path | None,
    part: Part | None,
) -> Dataset:
    index, reading = store.index, copy.deepcopy(store.reading)
    if source.note:
        reading.notes.insert(0, source.note)
    rows = list(range(len(index.label)))
    tested = [row for row in rows if index.split[row] == "test"]
    if part in ("support", "more"):
        reading.leave_out(TEST_PART, [index.name[row] for row in tested])
        rows = [row for row in rows if index.split[row] != "test"]
    elif part == "test":
        rows = tested or rows
    if not source.published:
        rows = grouping.without_copies(index, rows, reading)
    if not (source.published or part):
        rows = grouping.without_further_versions(index, rows, reading)
    if not rows:
        raise InputError(f"No image is left. {' '.join(reading.remarks())}")

    classes = grouping.group_classes(index, rows)
    splits_images = not part and grouping.take_source_splits(classes, index)
    if class_table:
        before = list(map(_place_of, classes))
        grouping.apply_class_table(classes, Path(class_table).expanduser(), part == "more")
        if source.published and before != list(map(_place_of, classes)):
            raise InputError(
                f"'{name}' has its published hierarchy and split. Changing them with --classes is "
                "for your own data; here the table may give only a name and a description."
            )
    if not part:  # a classifier leaves such a class flat
        grouping.adopt_orphans(classes, reading)
    grouping.require_splits_for_all_or_none(classes)
    if drawn := classes[0].split is None:
        grouping.draw_split(classes)
    turns = range(4) if source.rotations else [None]
    groups = [np.array(c.rows) + (turn or 0) * len(store) for c in classes for turn in turns]
    all_rows = np.concatenate(groups)
    image_splits = np.array(index.split)[all_rows % len(store)] if splits_images else None
    if reading.layout:
        split = "" if part else _split_in_words(classes, image_splits, drawn)
        reading.understood = f"Read {reading.layout}: {_classes_in_words(classes)}.{split}"
    return Dataset(
        name=name,
        origin=reading.origin or source.origin or name,
        published=source.published,
        public=source.public,
        store=store,
        classes=[grouping.describe(found, turn) for found in classes for turn in turns],
        rows=all_rows,
        labels=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        image_splits=image_splits,
        preprocessing=how,
        augmentation=source.augmentation,
        drawn_split=drawn,
        reading=reading,
        texts={found.name: found.text for found in classes if found.text},
    )


def _place_of(found: grouping.Class) -> tuple[object, ...]:
    return found.coarse, found.split


def _classes_in_words(classes: list[grouping.Class]) -> str:
    images = sum(len(found.rows) for found in classes)
    examples = ", ".join(found.name for found in classes[:3]) + ", …" * (len(classes) > 3)
    coarse = len({found.coarse for found in classes} - {None})
    within = f" in {coarse:,} coarse ones" if coarse else ""
    if levels := max(len(found.above) for found in classes):
        within += f", under up to {levels} more level{'s' * (levels > 1)}"
    return f"{images:,} images of {len(classes):,} classes ({examples}){within}"


def _split_in_words(
    classes: list[grouping.Class], image_splits: np.ndarray | None, drawn: bool
) -> str:
    def counted(splits: list[str | None]) -> str:
        counts = Counter(splits)
        return ", ".join(f"{counts[split]:,} {split}" for split in SPLITS if counts[split])

    of_classes = counted([found.split for found in classes])
    words = f" {'fsz drew' if drawn else 'The data gives'} the split of the classes: {of_classes}."
    if image_splits is not None:
        words = f" The data splits the images: {counted(image_splits.tolist())}.{words}"
    return words
