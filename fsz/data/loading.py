"""From whatever the user calls a dataset to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fsz.data import classes as grouping
from fsz.data.dataset import Dataset
from fsz.data.images import Preprocessing
from fsz.data.memory import Features, FeatureStore, TorchSource
from fsz.data.source import Source
from fsz.data.store import Store, open_store
from fsz.data.user import UserFiles
from fsz.errors import InputError, unknown
from fsz.options import construct, resolve_options
from fsz.registry import Registry

_OWN_SIZE_RANGE = (28, 84)
LARGEST_IMAGE_SIZE = 2048


@dataclass(frozen=True)
class DataRequest:
    dataset: Any
    """A name, a path, `Features`, a `Source` or a torch dataset."""
    data_dir: str | Path | None = None
    classes: str | Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    preprocessing: Preprocessing | None = None
    """A trained model's, which then replaces the dataset's own."""


def load_dataset(request: DataRequest, registry: Registry) -> Dataset:
    store: Store
    if isinstance(request.dataset, Features):
        name, source, how = request.dataset.name, Source(), None
        store = FeatureStore(request.dataset)
        source.published = False
    else:
        name, source, identity = _source(request, registry)
        size = request.image_size or (request.preprocessing or Preprocessing(0)).size
        size = size or source.image_size or 0
        if size > LARGEST_IMAGE_SIZE:
            raise InputError(f"--image-size is at most {LARGEST_IMAGE_SIZE}, not {size}.")
        how = request.preprocessing or Preprocessing(size, source.channels, source.invert)
        how = replace(how, size=size or _OWN_SIZE_RANGE[1])
        store = open_store(source, identity, how)
        if not size:
            how = replace(how, size=max(_OWN_SIZE_RANGE[0], int(store.sides.max())))
            store.resize(how.size)
    if request.classes and source.published:
        raise InputError(f"--classes is for your own data, and '{name}' has its published classes.")
    return _assemble(name, source, store, how, request.classes)


def _source(request: DataRequest, registry: Registry) -> tuple[str, Source, Any]:
    """The dataset's name, its source, and what besides its files decides the images, if known."""
    given = request.dataset
    if not isinstance(given, str | Path):
        source = given if isinstance(given, Source) else TorchSource(given)
        return type(given).__name__, source, None
    folder = Path(request.data_dir).expanduser().resolve() if request.data_dir else None
    if folder and not folder.is_dir():
        raise InputError(f"--data-dir '{request.data_dir}' is not a folder.")
    path, names = Path(given).expanduser(), registry.names("datasets")
    if given in names:
        name, target, context = str(given), registry.load("datasets", str(given)), folder
    elif given and path.exists():
        context, target = path.resolve(), UserFiles
        # A user's copy never carries a benchmark's name.
        name = f"./{context.name}" if context.name in names else context.name
    else:
        raise InputError(f"{unknown('dataset', str(given), names)} Nor is it a path that exists.")
    options = resolve_options(target, request.options, "dataset")
    return name, construct(target, options, context), (name, str(context), options)


def _assemble(
    name: str, source: Source, store: Store, how: Preprocessing | None, table: str | Path | None
) -> Dataset:
    notes = [source.note] if source.note else []
    classes = grouping.group_classes(store.index, not source.published, notes)
    splits_images = grouping.take_source_splits(classes, store.index)
    if table:
        grouping.apply_class_table(classes, Path(table).expanduser())
    grouping.require_all_or_none(classes)
    if drawn := classes[0].split is None:
        grouping.draw_split(classes)
    turns = range(4) if source.rotations else [None]
    groups = [np.array(c.rows) + (turn or 0) * len(store) for c in classes for turn in turns]
    rows = np.concatenate(groups)
    return Dataset(
        name=name,
        origin=source.origin or name,
        published=source.published,
        store=store,
        classes=[grouping.describe(found, turn) for found in classes for turn in turns],
        rows=rows,
        labels=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
        image_splits=np.array(store.index.split)[rows % len(store)] if splits_images else None,
        preprocessing=how,
        augmentation=source.augmentation,
        drawn_split=drawn,
        notes=notes,
    )
