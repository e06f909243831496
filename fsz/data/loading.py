"""From whatever the user calls a dataset to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from fsz.data.assembly import Part, assemble
from fsz.data.dataset import Dataset
from fsz.data.features import (
    Features,
    FeatureStore,
    Rescaling,
    as_features,
    as_vectors,
    vector_digests,
)
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.reading.arrays import as_labels, as_parents
from fsz.data.reading.doubts import no_classes_error, one_label_error
from fsz.data.reading.names import dataset_name, split_name
from fsz.data.reading.options import ReadingOptions
from fsz.data.reading.own_data import OwnData
from fsz.data.source import Index, Sample, Source
from fsz.data.store import open_store
from fsz.errors import InputError, encodable, unknown
from fsz.plugins.registry import Registry
from fsz.runtime.files import digest
from fsz.settings.options import construct, resolve_options
from fsz.settings.request import same_data

_OWN_SIZE_RANGE = (28, 84)


@dataclass(frozen=True)
class DataRequest:
    dataset: Any
    """A name, a path, or a Python object that holds images or features."""
    data_dir: str | Path | None = None
    classes: str | Path | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    image_size: int | None = None
    preprocessing: Preprocessing | Rescaling | None = None
    """A trained model's, which then replaces the dataset's own."""
    from_benchmark: bool = False
    """That model trained on one. Each benchmark then makes its own ink bright, as that did."""
    rescale: bool = True
    whole_images: bool = False
    part: Part | None = None
    """For a classifier: with every version of each photo, and perhaps with one class."""
    name: str | None = None
    """In place of the data's own."""

    def asks_the_same_as(self, other: "DataRequest") -> bool:
        same_options = replace(self, dataset=None) == replace(other, dataset=None)
        return same_options and same_data(self.dataset, other.dataset)

    def reading_options(self) -> ReadingOptions:
        return ReadingOptions(**resolve_options(ReadingOptions, self.options, "dataset"))

    def preprocessing_for(
        self, source: Source, default_size: int, options: ReadingOptions | None
    ) -> Preprocessing:
        how = self.preprocessing
        if isinstance(how, Rescaling):
            raise InputError("The checkpoint takes precomputed features, and these are images.")
        if how is None:
            how = Preprocessing(default_size, source.channels, source.invert, levels=None)
            if not source.published:
                how = replace(how, fit="squash" if self.whole_images else "auto", ground="auto")
        if self.from_benchmark and source.public:
            how = replace(how, invert=source.invert)
        if options and options.levels and options.levels[0] >= options.levels[1]:
            raise InputError("dataset.levels is [BLACK, WHITE], and the second must be larger.")
        chosen = {name: getattr(options, name, None) for name in ("fit", "levels", "bands")}
        changes = {name: value for name, value in chosen.items() if value}
        return replace(how, size=self.image_size or how.size, **changes)

    def rescaling_for(self, vectors: np.ndarray) -> Rescaling:
        if isinstance(self.preprocessing, Preprocessing):
            raise InputError("The checkpoint takes images, and these are precomputed features.")
        if self.image_size or self.options:
            raise InputError("Precomputed features take no --image-size and no dataset.OPTION.")
        return self.preprocessing or (Rescaling.suiting(vectors) if self.rescale else Rescaling())


def load_dataset(request: DataRequest, registry: Registry) -> Dataset:
    features = as_features(request.dataset)
    dataset = _of_features(features, request) if features else _of_images(request, registry)
    if request.name in (None, dataset.name):
        return dataset
    if request.name in registry.names("datasets"):
        raise InputError(f"'{request.name}' is a benchmark's name. Choose another --dataset-name.")
    return replace(dataset, name=encodable(request.name or dataset.name))


def _of_images(request: DataRequest, registry: Registry) -> Dataset:
    name, source, options, identity = _source(request, registry)
    own = source if isinstance(source, OwnData) else None
    default_size = source.image_size or _OWN_SIZE_RANGE[1]
    store = open_store(
        source,
        identity,
        request.preprocessing_for(source, default_size, own.options if own else None),
    )
    if not (request.image_size or request.preprocessing or source.image_size):
        store.resize(max(_OWN_SIZE_RANGE[0], int(store.sides.max())))
    one_class = len(set(zip(store.index.label, store.index.coarse, strict=True))) == 1
    if own and isinstance(own.given, Path) and one_class and not request.part:
        if store.reading.layout.startswith("folders"):
            raise no_classes_error(own.given, store.index.name)
        raise one_label_error(own.given, store.index.label[0])
    dataset = assemble(name, source, store, store.how, request.classes, request.part)
    if not own:
        return replace(dataset, options=options)
    place = digest(str(own.given)) if isinstance(own.given, Path) else None
    return replace(dataset, options=options, label_values=own.label_values(), place=place)


def require_known_dataset(given: Any, registry: Registry) -> None:
    known = registry.names("datasets")
    if not isinstance(given, str | Path) or given in known:
        return
    if not (given and Path(given).expanduser().exists()):
        raise InputError(f"{unknown('dataset', str(given), known)} Nor is it a path that exists.")


def _source(request: DataRequest, registry: Registry) -> tuple[str, Source, dict[str, Any], Any]:
    """A name, a source, its options, and what besides its files decides the images, if known."""
    given = registry.default("dataset") if request.dataset is None else request.dataset
    folder = Path(request.data_dir).expanduser().resolve() if request.data_dir else None
    if folder and not folder.is_dir():
        raise InputError(f"--data-dir '{request.data_dir}' is not a folder.")
    if isinstance(given, Source):
        if request.options:
            raise InputError("A source that is already built takes no dataset.OPTION.")
        return type(given).__name__, given, {}, None
    name = type(given).__name__
    if isinstance(given, str | Path):
        known = registry.names("datasets")
        if given in known:
            target = registry.load("datasets", str(given))
            options = resolve_options(target, request.options, "dataset")
            return (
                str(given),
                construct(target, options, folder),
                options,
                (given, str(folder), options),
            )
        require_known_dataset(given, registry)
        given = Path(given).expanduser().resolve()
        # A user's copy never carries a benchmark's name.
        name = f"./{given.name}" if given.name in known else encodable(dataset_name(given))
    source = OwnData(given, request.reading_options())
    return name, source, vars(source.options), source.identity()


def _of_features(features: Features, request: DataRequest) -> Dataset:
    vectors = as_vectors(features.vectors)
    count = len(vectors)
    labels = as_labels(features.labels, count)
    parents, splits = as_parents(features.coarse, count), [None] * count
    if features.splits is not None:
        splits = as_labels(features.splits, count, "splits", optional=True)
    index = Index()
    for row, content in enumerate(vector_digests(vectors)):
        name = f"row {row}"
        coarse, above = parents[row]
        split = None if splits[row] is None else split_name(str(splits[row]), name)
        index.add(Sample(b"", str(labels[row]), name, coarse, split, above), content)
    source, how = Source(), request.rescaling_for(vectors)
    source.published = False
    if how != Rescaling():
        source.note = (
            "The features were shifted or scaled, since float32 would lose their differences."
        )
    store = FeatureStore(vectors, how, index)
    dataset = assemble(features.name, source, store, how, request.classes, request.part)
    return replace(dataset, label_values={str(label): label for label in labels})
