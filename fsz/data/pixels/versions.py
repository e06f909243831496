"""Finds the images that are one photo, saved again or resized.

A search tree over coarse outlines proposes a few neighbours for each image, so the time is nearly
linear. A pair is then joined only if it agrees everywhere, and far better than its classmates do:
pictures from a fixed camera, or drawn from one template, are all alike and yet distinct.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache

import numpy as np
from PIL import Image

FINGERPRINT_SIDE = 64
_COLOUR_SIDE = 8
FINGERPRINT = np.dtype(
    [
        ("grey", "u1", (FINGERPRINT_SIDE, FINGERPRINT_SIDE)),
        ("colours", "u1", (_COLOUR_SIDE, _COLOUR_SIDE, 3)),
        ("size", "<u4", 2),
    ]
)
_NEIGHBOURS = 6
_FARTHEST_OUTLINE = 0.3
_SEARCH_SLACK = 3
# Grey levels, of 255.
_LEAST_CONTRAST = 2
_LARGEST_DIFFERENCE = 6
_LARGEST_LOCAL_DIFFERENCE = 30
_LARGEST_COLOUR_DIFFERENCE = 20
# In pixels of the smaller image.
_LARGEST_SHIFT = 0.75
# Shares.
_OF_CONTRAST = 0.2
_OF_CLASSMATES = 0.3
_GAINS = (0.75, 1.33)
_LEAST_CLASS, _CLASSMATES = 5, 12


def fingerprint_of(image: Image.Image, whole_size: tuple[int, int]) -> bytes:
    """`image` is grey or RGB, and may have been decoded at less than its `whole_size`."""
    small = image.resize((FINGERPRINT_SIDE,) * 2, Image.Resampling.BILINEAR, reducing_gap=4)
    colours = small.reduce(FINGERPRINT_SIDE // _COLOUR_SIDE).convert("RGB")
    size = np.array(whole_size, "<u4")
    return small.convert("L").tobytes() + colours.tobytes() + size.tobytes()


def version_pairs(
    prints: np.ndarray, rows: Sequence[int], labels: Sequence[object]
) -> Iterator[tuple[int, int]]:
    """Pairs among `rows` that show one photo. Only the order of `rows` settles ties."""
    judge = _Judge(prints, rows, labels)
    for first, second in _similar_outlines(prints, np.array(rows)):
        if judge.same_photo(first, second):
            yield first, second


def _similar_outlines(prints: np.ndarray, rows: np.ndarray) -> list[list[int]]:
    from scipy.fft import dctn
    from scipy.spatial import KDTree

    brightness = prints["colours"][rows].sum(3, dtype=np.float32)
    # The 24 lowest frequencies after the mean, at unit length.
    outlines = dctn(brightness, axes=(1, 2))[:, :5, :5].reshape(len(rows), -1)[:, 1:]
    lengths = np.linalg.norm(outlines, axis=1)
    rows, outlines = rows[lengths > 0], outlines[lengths > 0] / lengths[lengths > 0, None]
    if len(rows) < 2:
        return []
    _, nearest = KDTree(outlines).query(
        outlines, 1 + _NEIGHBOURS, eps=_SEARCH_SLACK, distance_upper_bound=_FARTHEST_OUTLINE
    )
    first, place = np.nonzero((nearest < len(rows)) & (nearest != np.arange(len(rows))[:, None]))
    pairs = np.sort(np.column_stack([first, nearest[first, place]]), axis=1)
    return rows[np.unique(pairs, axis=0)].tolist()


class _Judge:
    def __init__(self, prints: np.ndarray, rows: Sequence[int], labels: Sequence[object]) -> None:
        self.prints, self.labels = prints, labels
        self.members: dict[object, list[int]] = defaultdict(list)
        for row in rows:
            self.members[labels[row]].append(row)
        self.grey = lru_cache(4096)(self._grey)
        self.usual_difference = lru_cache(4096)(self._usual_difference)

    def same_photo(self, first: int, second: int) -> bool:
        sizes = self.prints["size"][[first, second]]
        shortest = int(sizes.min())
        # Compare at half the smaller one's resolution, where resampling has left few traces.
        side = next((side for side in (64, 32, 16) if shortest >= 2 * side), 8)
        ours, theirs = self.grey(first, side), self.grey(second, side)
        contrast = min(ours.std(), theirs.std())
        if contrast < _LEAST_CONTRAST:
            return False
        # Another exposure is a version within a class. Between classes it may be the point.
        gain = _gain(ours, theirs) if self.labels[first] == self.labels[second] else 1
        residual = abs(ours - gain * theirs)
        difference = _rms(residual)
        if difference > 2 * _LARGEST_DIFFERENCE:
            return False
        if (sizes[0] != sizes[1]).any():
            # Resizing may move an edge by a part of a pixel.
            residual = (residual - _steepness(ours) * _LARGEST_SHIFT * side / shortest).clip(0)
        return bool(
            _rms(residual) <= min(_LARGEST_DIFFERENCE, _OF_CONTRAST * contrast)
            and residual.max() <= _LARGEST_LOCAL_DIFFERENCE
            and self._colour_difference(first, second, gain, shortest) <= _LARGEST_COLOUR_DIFFERENCE
            and difference <= _OF_CLASSMATES * self.usual_difference(first, side)
            and difference <= _OF_CLASSMATES * self.usual_difference(second, side)
        )

    def _colour_difference(self, first: int, second: int, gain: float, shortest: int) -> float:
        """Over patches of 8 pixels or more, since JPEG keeps no finer colour."""
        apart = self.prints["colours"][first] - np.float32(gain) * self.prints["colours"][second]
        side = next((side for side in (_COLOUR_SIDE, 4) if shortest >= 8 * side), 2)
        patches = apart.reshape(side, _COLOUR_SIDE // side, side, _COLOUR_SIDE // side, 3)
        return float(abs(patches.mean((1, 3))).max())

    def _grey(self, row: int, side: int) -> np.ndarray:
        grey = self.prints["grey"][row].astype(np.float32)
        return grey if side == FINGERPRINT_SIDE else _averaging(side) @ grey @ _averaging(side).T

    def _usual_difference(self, row: int, side: int) -> float:
        """The median difference from some of its class. Infinite if the class is too small."""
        members = self.members[self.labels[row]]
        if len(members) < _LEAST_CLASS:
            return np.inf
        ours = self.grey(row, side)
        chosen = members[:: 1 + len(members) // _CLASSMATES]
        others = [self.grey(other, side) for other in chosen if other != row]
        return float(np.median([_rms(ours - _gain(ours, other) * other) for other in others]))


@cache
def _averaging(side: int) -> np.ndarray:
    """The matrix that averages a fingerprint's rows down to `side`."""
    group = FINGERPRINT_SIDE // side
    return np.eye(side, dtype=np.float32).repeat(group, 1) / group


def _gain(ours: np.ndarray, theirs: np.ndarray) -> float:
    return min(max(float(ours.sum() / (theirs.sum() or 1)), _GAINS[0]), _GAINS[1])


def _steepness(grey: np.ndarray) -> np.ndarray:
    """At each pixel, the largest step to one of its four neighbours."""
    around = np.pad(grey, 1, mode="edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    return abs(np.stack(neighbours) - grey).max(0)


def _rms(values: np.ndarray) -> float:
    return float(np.sqrt(np.vdot(values, values) / values.size))
