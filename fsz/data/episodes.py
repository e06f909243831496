"""Draws episodes as indices. Episode i depends on the data, the shape, the seed and i alone."""

from dataclasses import dataclass

import numpy as np

from fsz.data.dataset import Subset
from fsz.data.protocol import Draw, ImpossibleTaskError, Tasks
from fsz.errors import Remedy, listed

LARGEST_EPISODE = 5_000_000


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


def nearest_shape(subset: Subset, wanted: Shape) -> tuple[Subset, Shape] | None:
    """The nearest shape that most classes can fill, and those classes. None if there is none."""
    usable = subset.counts[subset.counts > 1]
    if len(usable) < 2:
        return None
    median_size = int(np.sort(usable)[(len(usable) - 1) // 2])
    images = min(wanted.shots + wanted.queries, median_size)
    shots = min(wanted.shots, images - 1)
    subset = subset.with_at_least(images)
    return subset, Shape(min(wanted.ways, len(subset.classes)), shots, images - shots)


class EpisodeSampler(Tasks):
    """Episode i reads its own stretch of one random stream, so any range costs the same.

    A stretch has a 64-bit word for the coarse class, one for each way, and one for each image. The
    high half of a word makes the pick, and the low half shares out or shuffles the queries.
    """

    def __init__(
        self, subset: Subset, shape: Shape, count: int, seed: int, stream: int = 0
    ) -> None:
        _require_fit(subset, shape)
        self.support = self.query = subset
        self.shape, self.count, self.seed = shape, count, (seed, stream)
        self.ways, self.shots, self.queries = shape.ways, shape.shots, shape.queries

        families = [np.arange(len(subset.classes))]
        if shape.within_coarse:
            families = _families(subset, shape.ways)
        self.family_sizes = np.array([len(family) for family in families])
        self.family_starts = np.cumsum(self.family_sizes) - self.family_sizes
        self.family_members = np.concatenate(families)

        self.total_queries = shape.ways * shape.queries
        self.candidates = shape.queries
        """The images of each way that are drawn besides its shots, and may become queries."""
        if shape.imbalance:
            self.candidates = min(self.total_queries, int(subset.counts.max()) - shape.shots)
        self.images_per_task = shape.ways * (shape.shots + self.candidates)

    def draw(self, start: int, stop: int) -> Draw:
        ways, shots, count = self.ways, self.shape.shots, stop - start
        length = 1 + ways + self.images_per_task
        # Raw bits, since NumPy may change its distributions but not its bit streams.
        words = np.random.PCG64(self.seed).advance(start * length).random_raw((count, length))
        halves = words.astype("<u8", copy=False).view("<u4")
        low, high = halves[:, 0::2], halves[:, 1::2]
        of_ways, of_images = slice(1, 1 + ways), slice(1 + ways, None)
        of_candidates = slice(1 + ways + ways * shots, None)

        classes = self._classes(high[:, 0], high[:, of_ways])
        images = self._images(high[:, of_images].reshape(count, -1, ways), classes)
        support = np.ascontiguousarray(images[:, :shots].swapaxes(1, 2))
        candidates = images[:, shots:].reshape(count, -1)

        unused = self._beyond_quota(low[:, of_ways], classes) if self.shape.imbalance else None
        places = _shuffled_places(words[:, of_candidates], unused)[:, : self.total_queries]
        row_starts = np.arange(count)[:, None] * candidates.shape[1]
        query = candidates.take(row_starts + places)
        labels = np.tile(np.arange(ways), self.candidates).take(places)
        return Draw(classes, support, np.ones(support.shape, bool), query, labels)

    def _classes(self, family_bits: np.ndarray, way_bits: np.ndarray) -> np.ndarray:
        """`[E, W]`: distinct classes of one family."""
        family = _below(family_bits, self.family_sizes.size)
        chosen = _distinct(way_bits.T, self.family_sizes[family]).T
        return self.family_members[self.family_starts[family, None] + chosen]

    def _images(self, bits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """`[E, shots + candidates, W]`: distinct images of each way."""
        within_class = _distinct(bits.swapaxes(0, 1), self.support.counts[classes])
        return (within_class + self.support.starts[classes]).swapaxes(0, 1)

    def _beyond_quota(self, bits: np.ndarray, classes: np.ndarray) -> np.ndarray:
        """Which candidates go unused. A way's quota is a Dirichlet share, within what it has."""
        from scipy.special import gammaincinv

        shares = gammaincinv(self.shape.imbalance, (bits + 0.5) / 2**32).clip(1e-300)
        room = self.support.counts[classes] - self.shape.shots
        quota = np.zeros_like(room)
        while (left := self.total_queries - quota.sum(1, keepdims=True)).any():
            edges = np.cumsum(shares * (quota < room), 1)
            edges = np.round(edges / edges[:, -1:].clip(1e-300) * left).astype(np.int64)
            quota = np.minimum(room, quota + np.diff(edges, prepend=0))
        rank = np.arange(self.candidates)[:, None]
        return (rank >= quota[:, None, :]).reshape(len(quota), -1)


def _shuffled_places(words: np.ndarray, last: np.ndarray | None) -> np.ndarray:
    """For each row, the argsort of its words' low halves, with the places in `last` at the end."""
    # Sorting keys that carry their own place is much faster than an argsort.
    keys = words << np.uint64(32)
    if last is not None:
        keys >>= np.uint64(1)
        keys[last] |= np.uint64(1 << 63)
    keys |= np.arange(keys.shape[1], dtype=np.uint64)
    keys.sort(axis=1)
    keys &= np.uint64(2**31 - 1)
    return keys.view(np.int64)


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


def _families(subset: Subset, ways: int) -> list[np.ndarray]:
    """The classes of each coarse class that has at least `ways`."""
    coarse = subset.coarse_ids(subset.coarse_names)
    families = (np.flatnonzero(coarse == parent) for parent in range(len(subset.coarse_names)))
    return [family for family in families if len(family) >= ways]


def _require_fit(subset: Subset, shape: Shape) -> None:
    where = f"the {subset.name} split of {subset.dataset.name}"
    needed = shape.shots + shape.queries
    if shape.ways > len(subset.classes):
        raise ImpossibleTaskError(
            f"{shape.ways} ways need as many classes, and {where} has {len(subset.classes)}. "
            "Lower --ways."
        )
    sizes = zip(subset.classes, subset.counts, strict=True)
    if small := [f"{info.name} ({count})" for info, count in sizes if count < needed]:
        fewest = int(subset.counts.min())
        remedies = []
        if fewest > shape.queries:
            remedies.append(Remedy({"shots": fewest - shape.queries}))
        elif fewest > shape.shots:
            remedies.append(Remedy({"queries": fewest - shape.shots}))
        elif fewest > 1:
            remedies.append(Remedy({"shots": fewest - 1, "queries": 1}))
        if len(subset.classes) - len(small) >= shape.ways:
            remedies.append(Remedy({"drop_small_classes": True}, "to leave such classes out"))
        cause = (
            f"{shape.shots} shots and {shape.queries} queries need {needed} images a class, and "
            f"these classes of {where} have fewer: {listed(small)}."
        )
        message = " ".join([cause, *subset.dataset.reading.problems()])
        raise ImpossibleTaskError(message, remedies, otherwise="Add images.")
    if shape.imbalance and subset.counts.max() == needed:
        raise ImpossibleTaskError(
            f"Each class of {where} has only {shape.queries} images besides its shots, so "
            "--imbalance could not change its share. Lower --queries or --shots."
        )
    if shape.ways * needed > LARGEST_EPISODE:
        raise ImpossibleTaskError(
            f"An episode holds at most {LARGEST_EPISODE:,} images. Ask for fewer."
        )
    if shape.within_coarse and not _families(subset, shape.ways):
        raise ImpossibleTaskError(
            f"No coarse class in {where} has {shape.ways} classes. Lower --ways, or leave out "
            "--within-coarse."
        )
