"""Precomputed features as a dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import xxhash

from fsz.data.source import Index, Reading
from fsz.data.store import Store
from fsz.errors import InputError

_LARGEST_OFFSET = 100
"""In units of the features' spread."""
_SPREADS = (1e-4, 1e4)


@dataclass(frozen=True, eq=False)
class Features:
    """Vectors `[N, D]` with a label each, and perhaps a coarse label and a split each.

    A coarse label may be several, from the top of a taxonomy down.
    """

    vectors: Any
    labels: Sequence[Any]
    coarse: Sequence[Any] | None = None
    splits: Sequence[str] | None = None
    name: str = "features"


@dataclass(frozen=True)
class Rescaling:
    """`(x - offset) * scale`, for features whose differences float32 would lose. Most need none."""

    offset: tuple[float, ...] = ()
    scale: float = 1.0

    @classmethod
    def suiting(cls, vectors: np.ndarray) -> Self:
        sample = vectors[:: 1 + len(vectors) // 10_000].astype(np.float64)
        mean, spread = sample.mean(0), float(np.sqrt(sample.var(0).mean()))
        if not spread:
            return cls()
        far = abs(mean) > _LARGEST_OFFSET * spread
        offset = tuple((mean * far).tolist()) if far.any() else ()
        usual = _SPREADS[0] < spread < _SPREADS[1]
        return cls(offset, 1.0 if usual else 2.0 ** -round(np.log2(spread)))

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        if self.offset and len(self.offset) != vectors.shape[1]:
            raise InputError(
                f"The model takes {len(self.offset)} features, not {vectors.shape[1]}."
            )
        if self != Rescaling():
            vectors = (vectors - np.array(self.offset or 0.0)) * self.scale
        return np.ascontiguousarray(vectors, np.float32)


class FeatureStore(Store):
    def __init__(self, vectors: np.ndarray, how: Rescaling, index: Index) -> None:
        self.vectors, self.shape, self.index = how.apply(vectors), vectors.shape[1:], index
        self.reading = Reading()

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.vectors[rows]


def holds_vectors(values: Any) -> bool:
    """Whether it is rows of numbers, and not images."""
    if isinstance(values, list | tuple):
        first = values[0] if len(values) else None
        is_list_of_numbers = isinstance(first, list) and all(
            isinstance(x, int | float) for x in first
        )
        return is_list_of_numbers or getattr(first, "ndim", 0) == 1
    if getattr(values, "ndim", 0) != 2:
        return False
    return isinstance(values, torch.Tensor) or np.asarray(values[:1]).dtype.kind in "fiub"


def as_features(dataset: Any) -> Features | None:
    """`Features`, also of `(vectors, labels)`. None for any other dataset."""
    if isinstance(dataset, tuple) and len(dataset) == 2 and holds_vectors(dataset[0]):
        return Features(*dataset)
    return dataset if isinstance(dataset, Features) else None


def as_vectors(values: Any, length: int | None = None) -> np.ndarray:
    """`[N, D]`, in float64 unless they came with fewer digits."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().to(torch.promote_types(values.dtype, torch.float32))
    try:
        vectors = np.asarray(values if hasattr(values, "__len__") else list(values))
        vectors = np.ascontiguousarray(vectors, "f4" if vectors.dtype == "f4" else "f8")
    except (ValueError, TypeError):
        raise InputError("Features must be an array of numbers of the shape [N, D].") from None
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"Features must have the shape [N, D], not {list(vectors.shape)}.")
    if length not in (None, vectors.shape[1]):
        raise InputError(f"The model takes {length} features, not {vectors.shape[1]}.")
    if not np.isfinite(vectors).all():
        row = np.isfinite(vectors).all(1).argmin()
        raise InputError(f"Row {row} of the features holds NaN or infinity.")
    return vectors


def vector_digests(vectors: np.ndarray) -> list[int]:
    """Of the float32 values, unless rounding to those would make distinct vectors equal."""
    with np.errstate(over="ignore"):
        rounded = [xxhash.xxh3_64_intdigest(row.data) for row in vectors.astype("f4", copy=False)]
    if vectors.dtype == "f4":
        return rounded
    exact = [xxhash.xxh3_64_intdigest(row.data) for row in vectors]
    return rounded if len(set(rounded)) == len(set(exact)) else exact
