"""From whatever the user calls a dataset to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fsz.data import classes as grouping
from fsz.data.dataset import Dataset
from fsz.data.features import Features, FeatureStore, Rescaling, as_vectors, vector_digests
from fsz.data.images import Preprocessing
from fsz.data.memory import TorchSource, label_text
from fsz.data.source import Source
from fsz.data.store import Index, Store, open_store
from fsz.data.tables import split_name
from fsz.data.user import UserFiles
from fsz.errors import InputError, encodable, unknown
from fsz.plugins.registry import Registry
from fsz.settings.options import construct, resolve_options

_OWN_SIZE_RANGE = (28, 84)


@dataclass(frozen=True)
class DataRequest:
    dataset: Any
    """A name, a path, `Features`, a `Source` or a torch dataset."""
    data_dir: str | Path | None = None
    classes: str | Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    preprocessing: Preprocessing | Rescaling | None = None
    """A trained model's, which then replaces the dataset's own."""
    rescale: bool = True

    def asks_the_same_as(self, other: "DataRequest") -> bool:
        named = isinstance(self.dataset, str | Path) and isinstance(other.dataset, str | Path)
        same_data = self.dataset == other.dataset if named else self.dataset is other.dataset
        return same_data and replace(self, dataset=None) == replace(other, dataset=None)

    def preprocessing_for(self, source: Source, default_size: int) -> Preprocessing:
        how = self.preprocessing or Preprocessing(default_size, source.channels, source.invert)
        if not isinstance(how, Preprocessing):
            raise InputError("The checkpoint takes precomputed features, and these are images.")
        return replace(how, size=self.image_size or how.size)

    def rescaling_for(self, vectors: np.ndarray) -> Rescaling:
        if isinstance(self.preprocessing, Preprocessing):
            raise InputError("The checkpoint takes images, and these are precomputed features.")
        if self.image_size or self.options:
            raise InputError("Precomputed features take no --image-size and no dataset.OPTION.")
        return self.preprocessing or (Rescaling.suiting(vectors) if self.rescale else Rescaling())


def load_dataset(request: DataRequest, registry: Registry) -> Dataset:
    if isinstance(request.dataset, Features):
        return _of_features(request.dataset, request)
    name, source, options, identity = _source(request, registry)
    if request.classes and source.published:
        raise InputError(f"--classes is for your own data, and '{name}' has its published classes.")
    how = request.preprocessing_for(source, source.image_size or _OWN_SIZE_RANGE[1])
    store = open_store(source, identity, how)
    if not (request.image_size or request.preprocessing or source.image_size):
        how = replace(how, size=max(_OWN_SIZE_RANGE[0], int(store.sides.max())))
        store.resize(how.size)
    return _assemble(name, source, options, store, how, request.classes)


def _of_features(features: Features, request: DataRequest) -> Dataset:
    vectors = as_vectors(features.vectors)

    def column(name: str) -> list[Any]:
        values = getattr(features, name)
        if values is not None and len(values) != len(vectors):
            raise InputError(f"There are {len(vectors)} vectors but {len(values)} {name}.")
        return [None] * len(vectors) if values is None else list(map(label_text, values))

    index = Index(
        label=column("labels"),
        name=[f"row {row}" for row in range(len(vectors))],
        coarse=column("coarse"),
        split=[split and split_name(split, "splits") for split in column("splits")],
        content=vector_digests(vectors),
    )
    source, how = Source(), request.rescaling_for(vectors)
    source.published = False
    if how != Rescaling():
        source.note = (
            "The features were shifted or scaled, since float32 would lose their differences."
        )
    return _assemble(
        features.name, source, {}, FeatureStore(vectors, how, index), how, request.classes
    )


def _source(request: DataRequest, registry: Registry) -> tuple[str, Source, dict[str, Any], Any]:
    """A name, a source, its options, and what besides its files decides the images, if known."""
    given = registry.default("dataset") if request.dataset is None else request.dataset
    if not isinstance(given, str | Path):
        if request.options:
            raise InputError(f"A dataset passed from Python has no dataset.{min(request.options)}.")
        source = given if isinstance(given, Source) else TorchSource(given)
        return type(given).__name__, source, {}, None
    folder = Path(request.data_dir).expanduser().resolve() if request.data_dir else None
    if folder and not folder.is_dir():
        raise InputError(f"--data-dir '{request.data_dir}' is not a folder.")
    path, names = Path(given).expanduser(), registry.names("datasets")
    if given in names:
        name, target, context = str(given), registry.load("datasets", str(given)), folder
    elif given and path.exists():
        context, target = path.resolve(), UserFiles
        # A user's copy never carries a benchmark's name.
        name = f"./{context.name}" if context.name in names else encodable(context.name)
    else:
        raise InputError(f"{unknown('dataset', str(given), names)} Nor is it a path that exists.")
    options = resolve_options(target, request.options, "dataset")
    return name, construct(target, options, context), options, (name, str(context), options)


def _assemble(
    name: str,
    source: Source,
    options: dict[str, Any],
    store: Store,
    how: Preprocessing | Rescaling,
    table: str | Path | None,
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
        public=source.public,
        options=options,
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
