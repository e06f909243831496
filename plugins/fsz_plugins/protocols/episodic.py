"""N-way K-shot episodes of classes that training never saw (Vinyals et al. 2016)."""

from dataclasses import dataclass
from typing import Any

import fsz
from fsz_plugins.protocols.new_classes import divide_classes, require_classes

_OF_EPISODES = ("ways", "queries", "episodes", "within_coarse", "imbalance", "drop_small_classes")
_USUAL_QUERIES = 15
_ROOM_FOR_IMBALANCE = 3
"""By default a class can supply so many times its even share of the queries."""
_VALIDATION_STREAM = 2
_VALIDATION_IMAGES = 6000
_VALIDATION_CLASSES = 300


def usual_queries(subset: fsz.Subset, shots: int, room: int = 1) -> int:
    """15, or the share 1 / `room` of what the smallest class leaves."""
    return max(1, min(_USUAL_QUERIES, (int(subset.counts.min()) - shots) // room))


@dataclass(frozen=True)
class Episodic(fsz.Protocol):
    ways: int = 5
    shots: int = 5
    queries: int | None = None
    episodes: int = 600
    within_coarse: bool = False
    imbalance: float | None = None
    drop_small_classes: bool = False

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        least_images = self.shots + (self.queries or 1) if self.drop_small_classes else 0
        division = divide_classes(dataset, split, least_images)
        by_images = fsz.Remedy(
            {"protocol": "supervised"} | dict.fromkeys(_OF_EPISODES),
            "to test on new images of all classes",
        )
        what = f"{self.ways} ways"
        require_classes(division.test, self.ways, what, self._with_so_many, by_images)
        return division

    def _with_so_many(self, classes: int) -> dict[str, Any] | None:
        if classes >= self.ways:
            return {}
        return {"ways": classes} if classes >= 2 else None

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        room = _ROOM_FOR_IMBALANCE if self.imbalance else 1
        queries = self.queries or usual_queries(division.test, self.shots, room)
        shape = fsz.Shape(self.ways, self.shots, queries, self.within_coarse, self.imbalance)
        return fsz.EpisodeSampler(division.test, shape, self.episodes, seed)

    def validation(
        self, division: fsz.Division, ways: int, shots: int, count: int
    ) -> fsz.Tasks | None:
        classes = min(len(division.val.classes), _VALIDATION_CLASSES)
        images = max(_VALIDATION_IMAGES // max(1, classes), shots + _USUAL_QUERIES)
        wanted = fsz.Shape(ways, shots, _USUAL_QUERIES)
        if not (fitting := fsz.nearest_shape(division.val.thinned(classes, images), wanted)):
            return None
        subset, shape = fitting
        return fsz.EpisodeSampler(subset, shape, count, seed=0, stream=_VALIDATION_STREAM)
