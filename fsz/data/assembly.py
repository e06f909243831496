"""From a store's flat index to a `Dataset`, and the line that says what was understood."""

import copy
from collections import Counter
from pathlib import Path

import numpy as np

from fsz.data import classes as grouping
from fsz.data.dataset import Dataset
from fsz.data.features import Rescaling
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.source import SPLITS, Source
from fsz.data.store import Store
from fsz.errors import InputError


def assemble(
    name: str,
    source: Source,
    store: Store,
    how: Preprocessing | Rescaling,
    class_table: str | Path | None,
    as_support: bool,
) -> Dataset:
    index, reading = store.index, copy.deepcopy(store.reading)
    if source.note:
        reading.notes.insert(0, source.note)
    rows = list(range(len(index.label)))
    if as_support:
        tested = [index.name[row] for row in rows if index.split[row] == "test"]
        reading.leave_out("the test part, which a support set never takes", tested)
        rows = [row for row in rows if index.split[row] != "test"]
    if not source.published:
        rows = grouping.without_copies(index, rows, reading)
    if not (source.published or as_support):
        rows = grouping.without_further_versions(index, rows, reading)
    if not rows:
        raise InputError(f"No image is left. {' '.join(reading.remarks())}")

    classes = grouping.group_classes(index, rows)
    splits_images = not as_support and grouping.take_source_splits(classes, index)
    if class_table:
        grouping.apply_class_table(classes, Path(class_table).expanduser())
    grouping.require_all_or_none(classes)
    if drawn := classes[0].split is None:
        grouping.draw_split(classes)
    turns = range(4) if source.rotations else [None]
    groups = [np.array(c.rows) + (turn or 0) * len(store) for c in classes for turn in turns]
    all_rows = np.concatenate(groups)
    image_splits = np.array(index.split)[all_rows % len(store)] if splits_images else None
    if reading.layout:
        split = "" if as_support else _split_in_words(classes, image_splits, drawn)
        reading.understood = f"Read {reading.layout}: {_classes_in_words(classes)}.{split}"
    return Dataset(
        name=name,
        origin=reading.origin or source.origin or name,
        published=source.published,
        public=source.public,
        store=store,
        classes=[grouping.describe(found, turn, index) for found in classes for turn in turns],
        rows=all_rows,
        labels=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        image_splits=image_splits,
        preprocessing=how,
        augmentation=source.augmentation,
        drawn_split=drawn,
        reading=reading,
    )


def _classes_in_words(classes: list[grouping.Class]) -> str:
    images = sum(len(found.rows) for found in classes)
    examples = ", ".join(found.name for found in classes[:3]) + ", …" * (len(classes) > 3)
    coarse = len({found.coarse for found in classes} - {None})
    within = f" in {coarse:,} coarse ones" if coarse else ""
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
