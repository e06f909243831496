"""A classifier's support set and its queries, read as a run's data is."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsz.data.features import FeatureStore, Rescaling, as_vectors
from fsz.data.images import Preprocessing, decode_all, enlarge
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.memory import ImageList
from fsz.data.store import Index, Store, open_store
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
    notes: list[str]


def read_examples(
    X: Any, y: Any, coarse: Any, request: DataRequest, registry: Registry
) -> Examples:
    if y is None:
        return _of_path(X, request, registry)
    if not len(X) == len(y) == len(y if coarse is None else coarse):
        raise InputError(f"There are {len(X)} images, and another number of labels.")
    labels = [label.item() if hasattr(label, "item") else label for label in y]
    parents: list[Any] = [None] * len(labels) if coarse is None else list(map(str, coarse))
    rows = np.arange(len(labels))
    if isinstance(request.preprocessing, Rescaling) or getattr(X, "ndim", 0) == 2:
        vectors = as_vectors(X)
        rescaling = request.rescaling_for(vectors)
        vector_store = FeatureStore(vectors, rescaling, Index([], [], [], [], []))
        return Examples(vector_store, rows, labels, parents, rescaling, False, [])
    source = ImageList(X)
    how = request.preprocessing_for(source, DEFAULT_SIZE)
    store = open_store(source, list(map(str, source.files())) or None, how)
    return Examples(store, rows, labels, parents, how, source.on_disk, [])


def _of_path(X: Any, request: DataRequest, registry: Registry) -> Examples:
    if not isinstance(X, str | Path):
        raise InputError("Pass labels with the images, or the path of class folders alone.")
    if not (path := Path(X).expanduser()).exists():
        raise InputError(f"There is no support set at '{X}'.")
    size = request.image_size or (None if request.preprocessing else DEFAULT_SIZE)
    dataset = load_dataset(replace(request, dataset=path, image_size=size), registry)
    owners = [dataset.classes[label] for label in dataset.labels]
    labels, parents = [info.name for info in owners], [info.coarse for info in owners]
    how, notes = dataset.preprocessing, dataset.notes
    return Examples(dataset.store, dataset.rows, labels, parents, how, True, notes)


def query_batches(
    X: Any, how: Preprocessing | Rescaling, shape: tuple[int, ...], size: int
) -> Iterator[np.ndarray]:
    """Rows like a store's. Queries stream through, and leave nothing in the cache."""
    if isinstance(how, Rescaling):
        vectors = as_vectors(X, shape[0])
        for start in range(0, len(vectors), size):
            yield how.apply(vectors[start : start + size])
        return
    decoded = decode_all(ImageList(X).samples(), how, lambda count: None)
    while batch := [enlarge(image.pixels, how.size) for _, image in islice(decoded, size)]:
        yield np.stack(batch)
