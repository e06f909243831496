"""A classifier's support set, read as a run's data is."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsz.data.features import Features, FeatureStore, Rescaling, as_vectors, holds_vectors
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.reading.arrays import as_labels, as_picture, form_of
from fsz.data.reading.objects import images_in_frame, is_frame, is_pair
from fsz.data.source import Index, Reading, Sample, Source
from fsz.data.store import Store, open_store
from fsz.errors import InputError
from fsz.plugins.registry import Registry

DEFAULT_SIZE = 84


class Examples(NamedTuple):
    store: Store
    rows: np.ndarray
    labels: list[Any]
    parents: list[str | None]
    preprocessing: Preprocessing | Rescaling
    on_disk: bool
    """They come from files, so their features are worth caching."""
    reading: Reading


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
        raise InputError("`classes` is for a dataset. Beside labels, pass `coarse` to `fit`.")
    if isinstance(X, str | Path) or not hasattr(X, "__iter__"):
        raise InputError(f"With labels, pass a list of images, and not {form_of(X)}.")
    X = X if hasattr(X, "__len__") else list(X)
    labels = as_labels(y, len(X))
    parents = [None] * len(X) if coarse is None else as_labels(coarse, len(X), "coarse", True)
    parents = [None if parent is None else str(parent) for parent in parents]
    if isinstance(request.preprocessing, Rescaling) or holds_vectors(X):
        vectors = as_vectors(X)
        how = request.rescaling_for(vectors)
        store = FeatureStore(vectors, how, Index())
        return Examples(store, np.arange(len(X)), labels, parents, how, False, Reading())
    return _of_images(X, labels, parents, request)


class _Numbered(Source):
    """Images whose labels are their places in the list."""

    published = find_versions = False
    can_skip = True

    def __init__(self, images: list[Any], skip_unreadable: bool) -> None:
        self.images, self.skip_unreadable = images, skip_unreadable
        self.on_disk = all(isinstance(image, str | Path) for image in images)

    def files(self) -> list[Path]:
        return [Path(image).expanduser().resolve() for image in self.images] if self.on_disk else []

    def samples(self) -> Iterable[Sample]:
        for place, image in enumerate(self.images):
            name = str(image) if isinstance(image, str | Path) else f"image {place}"
            yield Sample(as_picture(image, name), str(place), name)


def _of_images(X: Any, labels: list[Any], parents: list[Any], request: DataRequest) -> Examples:
    options = request.reading_options()
    images = images_in_frame(X, options) if is_frame(X) else list(X)
    source = _Numbered(images, options.skip_unreadable)
    identity = (list(map(str, source.files())), options.skip_unreadable) if source.on_disk else None
    store = open_store(source, identity, request.preprocessing_for(source, DEFAULT_SIZE, options))
    places = list(map(int, store.index.label))
    labels, parents = [labels[at] for at in places], [parents[at] for at in places]
    rows = np.arange(len(places))
    return Examples(store, rows, labels, parents, store.how, source.on_disk, store.reading)


def _of_dataset(X: Any, request: DataRequest, registry: Registry) -> Examples:
    on_disk = isinstance(X, str | Path)
    if on_disk and not (X := Path(X).expanduser()).exists():
        raise InputError(f"There is no support set at '{X}'.")
    if not (request.image_size or request.preprocessing or isinstance(X, Features)):
        request = replace(request, image_size=DEFAULT_SIZE)
    dataset = load_dataset(replace(request, dataset=X, as_support=True), registry)
    owners = [dataset.classes[label] for label in dataset.labels]
    labels = [dataset.label_values.get(info.name, info.name) for info in owners]
    parents = [info.coarse for info in owners]
    how = dataset.preprocessing
    return Examples(dataset.store, dataset.rows, labels, parents, how, on_disk, dataset.reading)
