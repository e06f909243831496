"""Draws episodes as indices. Episode i depends on the data, the shape, the seed and i alone."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fsz.data.dataset import Subset
from fsz.errors import InputError, listed

DEFAULT_QUERIES = 15
LARGEST_EPISODE = 5_000_000


class Draw(NamedTuple):
    """E episodes, as indices into a subset."""

    classes: np.ndarray  # [E, W]
    support: np.ndarray  # [E, W, S]
    mask: np.ndarray  # [E, W, S]
    query: np.ndarray  # [E, Q]
    labels: np.ndarray  # [E, Q], each query's way


@dataclass(frozen=True)
class Shape:
    ways: int
    shots: int
    queries: int
    """For each class; on average, with `imbalance`."""
    within_coarse: bool = False
    """All ways of an episode share a coarse class."""
    imbalance: float | None = None
    """The concentration of a Dirichlet draw of the classes' shares of the queries."""


def require_fit(subset: Subset, shape: Shape) -> None:
    """Refuse a shape that the subset cannot fill."""
    where = f"the {subset.name} split of {subset.dataset.name}"
    needed = shape.shots + shape.queries
    if shape.ways > len(subset.classes):
        own = not subset.dataset.published and subset.name != "all"
        hint = ", or pass --split all with a pretrained --backbone" if own else ""
        raise InputError(
            f"{shape.ways} ways need as many classes, and {where} has {len(subset.classes)}. "
            f"Lower --ways{hint}."
        )
    sizes = zip(subset.classes, subset.counts, strict=True)
    if small := [f"{info.name} ({count})" for info, count in sizes if count < needed]:
        raise InputError(
            f"{shape.shots} shots and {shape.queries} queries need {needed} images a class, and "
            f"these classes of {where} have fewer: {listed(small)}. Lower --shots or --queries, "
            "or leave such classes out with --drop-small-classes."
        )
    if shape.ways * needed > LARGEST_EPISODE:
        raise InputError(f"An episode holds at most {LARGEST_EPISODE:,} images. Ask for fewer.")
    if shape.within_coarse and not _families(subset, shape.ways):
        raise InputError(
            f"No coarse class in {where} has {shape.ways} classes. Lower --ways, or leave out "
            "--within-coarse."
        )


def _families(subset: Subset, ways: int) -> list[np.ndarray]:
    """The classes of each coarse class that has at least `ways`."""
    coarse = subset.coarse_ids(subset.coarse_names)
    families = (np.flatnonzero(coarse == parent) for parent in range(len(subset.coarse_names)))
    return [family for family in families if len(family) >= ways]


class Sampler:
    """Episode i reads its own stretch of one random stream, so any range costs the same."""

    def __init__(self, subset: Subset, shape: Shape, seed: int, stream: int = 0) -> None:
        require_fit(subset, shape)
        self.subset, self.shape, self.seed = subset, shape, (seed, stream)
        everything = [np.arange(len(subset.classes))]
        families = _families(subset, shape.ways) if shape.within_coarse else everything
        self.family_sizes = np.array([len(family) for family in families])
        self.family_starts = np.cumsum(self.family_sizes) - self.family_sizes
        self.members = np.concatenate(families)
        self.total_queries = shape.ways * shape.queries
        most = min(self.total_queries, int(subset.counts.max()) - shape.shots)
        self.per_class = shape.shots + (most if shape.imbalance else shape.queries)

    def draw(self, start: int, stop: int) -> Draw:
        ways, shots, count = self.shape.ways, self.shape.shots, stop - start
        # Raw bits, since NumPy may change its distributions but not its bit streams.
        length = 1 + ways * (1 + self.per_class)
        bits = np.random.PCG64(self.seed).advance(start * length).random_raw((count, length))
        halves = bits.astype("<u8", copy=False).view("<u4")
        picks, spare = halves[:, 1::2], halves[:, 0::2]

        family = _below(picks[:, 0], self.family_sizes.size)
        chosen = _distinct(picks[:, 1 : 1 + ways].T, self.family_sizes[family]).T
        classes = self.members[self.family_starts[family, None] + chosen]
        sizes = self.subset.counts[classes]
        per_class = picks[:, 1 + ways :].reshape(count, self.per_class, ways).swapaxes(0, 1)
        images = (_distinct(per_class, sizes) + self.subset.starts[classes]).swapaxes(0, 1)

        keys = bits[:, 1 + ways * (1 + shots) :] << np.uint64(32)
        if self.shape.imbalance:
            quota = self._quotas(spare[:, 1 : 1 + ways], sizes - shots)
            keys >>= np.uint64(1)
            unused = np.arange(self.per_class - shots)[:, None] >= quota[:, None, :]
            keys[unused.reshape(count, -1)] |= np.uint64(1 << 63)
        # Sorting keys that carry their own position is much faster than an argsort.
        keys |= np.arange(keys.shape[1], dtype=np.uint64)
        keys.sort(axis=1)
        order = (keys[:, : self.total_queries] & np.uint64(2**31 - 1)).view(np.int64)
        candidates = images[:, shots:].reshape(count, -1)
        query = candidates.take(order + np.arange(count)[:, None] * candidates.shape[1])
        labels = (np.arange(keys.shape[1]) % ways).take(order)
        support = np.ascontiguousarray(images[:, :shots].swapaxes(1, 2))
        return Draw(classes, support, np.ones(support.shape, bool), query, labels)

    def _quotas(self, bits: np.ndarray, room: np.ndarray) -> np.ndarray:
        """Queries for each class: Dirichlet shares of the total, within what each class has."""
        from scipy.special import gammaincinv

        shares = gammaincinv(self.shape.imbalance, (bits + 0.5) / 2**32).clip(1e-300)
        quota = np.zeros_like(room)
        while (left := self.total_queries - quota.sum(1, keepdims=True)).any():
            edges = np.cumsum(shares * (quota < room), 1)
            edges = np.round(edges / edges[:, -1:].clip(1e-300) * left).astype(np.int64)
            quota = np.minimum(room, quota + np.diff(edges, prepend=0))
        return quota


def _below(bits: np.ndarray, limit: np.ndarray | int) -> np.ndarray:
    """32 random bits to an integer in `range(limit)`."""
    return (np.multiply(bits, limit, dtype=np.int64, order="C") >> 32).astype(np.int32)


def _distinct(bits: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`[K, ...]` random words to K distinct integers below `sizes`, in uniformly random order."""
    taken = np.arange(len(bits)).reshape(-1, *[1] * sizes.ndim)
    code = _below(bits, np.maximum(sizes - taken, 0))
    # A Lehmer code: each pick counts among the values that earlier picks left.
    for place in range(len(code) - 2, -1, -1):
        later = code[place + 1 :]
        later += later >= code[place]
    return code
