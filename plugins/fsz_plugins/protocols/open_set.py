"""Episodes whose queries also come from classes that have no shots (Liu et al. 2020, PEELER)."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

import fsz
from fsz_plugins.protocols.episodic import usual_queries
from fsz_plugins.protocols.new_classes import divide_classes, require_classes


@dataclass(frozen=True)
class OpenSet(fsz.Protocol):
    training = "usual"

    ways: int = 5
    shots: int = 5
    queries: int | None = None
    episodes: int = 600
    within_coarse: bool = False
    drop_small_classes: bool = False
    unknown: fsz.Count = 5
    """Classes, each with as many queries as a known one."""
    score: Literal["probability", "logit"] = "probability"
    """A query seems unknown if its best class has a low one."""

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        least_images = self.shots + (self.queries or 1) if self.drop_small_classes else 0
        division = divide_classes(dataset, split, least_images)
        what = f"{self.ways} ways and {self.unknown} unknown ones"
        require_classes(division.test, self.ways + self.unknown, what, self._with_so_many)
        return division

    def _with_so_many(self, classes: int) -> dict[str, Any] | None:
        if classes >= self.ways + self.unknown:
            return {}
        ways = min(self.ways, (classes + 1) // 2)
        return {"ways": ways, "set": {"protocol.unknown": classes - ways}} if ways >= 2 else None

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        queries = self.queries or usual_queries(division.test, self.shots)
        shape = fsz.Shape(self.ways + self.unknown, self.shots, queries, self.within_coarse)
        return OpenEpisodes(self, fsz.EpisodeSampler(division.test, shape, self.episodes, seed))


class OpenEpisodes(fsz.Tasks):
    """Ordinary episodes, whose last ways lose their shots."""

    has_unknowns = True

    def __init__(self, rules: OpenSet, whole: fsz.EpisodeSampler) -> None:
        self.whole, self.score = whole, rules.score
        self.support = self.query = whole.support
        self.ways, self.shots, self.queries = rules.ways, whole.shots, whole.queries
        self.count, self.images_per_task = whole.count, whole.images_per_task
        self.title = f"{rules.ways}-way {rules.shots}-shot, {rules.unknown} unknown"

    def draw(self, start: int, stop: int) -> fsz.Draw:
        draw, known = self.whole.draw(start, stop), slice(self.ways)
        return fsz.Draw(
            classes=draw.classes[:, known],
            support=draw.support[:, known],
            mask=draw.mask[:, known],
            query=draw.query,
            labels=np.where(draw.labels < self.ways, draw.labels, fsz.UNKNOWN),
        )

    def strangeness(self, logits: Tensor) -> Tensor:
        top, way = logits.max(2, keepdim=True)
        if self.score == "logit":
            return -top.squeeze(2)
        # The odds against the best class keep its probability's order, and never round to a tie.
        return (logits - top).scatter(2, way, -np.inf).logsumexp(2)
