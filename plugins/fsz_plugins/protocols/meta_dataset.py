"""Episodes of variable ways and shots (Triantafillou et al. 2020, Meta-Dataset, section 3.2)."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

import fsz
from fsz_plugins.protocols.new_classes import divide_classes, require_classes
from fsz_plugins.protocols.randomness import Stream

Ways = Annotated[int, Field(ge=2, le=1_000_000)]
_STREAM = 4
_MOST_LEAVES = 392
"""Of a node that an episode may be drawn below."""


@dataclass(frozen=True)
class MetaDataset(fsz.Protocol):
    """With `within_coarse` it picks classes as the authors do on Omniglot, and with `within_node`
    as they do on ImageNet."""

    training = "usual"

    episodes: int = 600
    within_coarse: bool = False
    within_node: bool = False
    drop_small_classes: bool = False
    min_ways: Ways = 5
    max_ways: Ways = 50
    max_queries: fsz.Count = 10
    max_support: fsz.Count = 500
    max_contribution: fsz.Count = 100
    """Of one class to the support set's size."""

    def __post_init__(self) -> None:
        if not self.min_ways <= self.max_ways <= self.max_support:
            raise fsz.InputError(
                "protocol.min_ways, protocol.max_ways and protocol.max_support must not fall, and "
                f"are {self.min_ways}, {self.max_ways} and {self.max_support}."
            )
        if self.within_coarse and self.within_node:
            raise fsz.InputError("Keep one of --within-coarse and protocol.within_node.")

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        division = divide_classes(dataset, split, 2 if self.drop_small_classes else 0)
        require_classes(division.test, self.min_ways, "Meta-Dataset's episodes", self._with_so_many)
        return division

    def _with_so_many(self, classes: int) -> dict[str, object] | None:
        if classes >= self.min_ways:
            return {}
        return {"set": {"protocol.min_ways": classes}} if classes >= 2 else None

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        subset = division.test
        if single := [subset.classes[at].name for at in np.flatnonzero(subset.counts < 2)]:
            raise fsz.ImpossibleTaskError(
                f"A shot and a query need two images, and these have one: {fsz.listed(single)}.",
                [fsz.Remedy({"drop_small_classes": True})],
                otherwise="Add images.",
            )
        return VariableEpisodes(self, subset, self._families(subset), seed)

    def _families(self, subset: fsz.Subset) -> list[np.ndarray]:
        """The sets of classes that an episode may be drawn from."""
        if not (self.within_coarse or self.within_node):
            return [np.arange(len(subset.classes))]
        below: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for place, info in enumerate(subset.classes):
            path = (*info.above, info.coarse) if info.coarse else ()
            depths = range(len(path) + 1) if self.within_node else [len(path)] if path else []
            for depth in depths:
                below[path[:depth]].append(place)
        most = _MOST_LEAVES if self.within_node else math.inf
        families = [np.array(each) for each in below.values() if self.min_ways <= len(each) <= most]
        if not families:
            anywhere = {"set": {"protocol.within_node": False}} if self.within_node else {}
            raise fsz.ImpossibleTaskError(
                f"No group in the {subset.name} split of {subset.dataset.name} has "
                f"{self.min_ways} classes.",
                [fsz.Remedy({"within_coarse": None} | anywhere)],
            )
        return families


class VariableEpisodes(fsz.Tasks):
    varies, shots, queries = True, None, None

    def __init__(
        self, rules: MetaDataset, subset: fsz.Subset, families: list[np.ndarray], seed: int
    ) -> None:
        self.rules, self.families, self.seed = rules, families, seed
        self.support = self.query = subset
        self.count = rules.episodes
        self.ways = min(rules.max_ways, max(map(len, families)))
        self.images_per_task = rules.max_support + self.ways * rules.max_queries
        self.title = "Variable ways and shots" + ", within a node" * rules.within_node

    def draw(self, start: int, stop: int) -> fsz.Draw:
        assert stop == start + 1, "tasks that vary are drawn one at a time"
        stream, subset = Stream(self.seed, _STREAM, start), self.support
        classes = self._classes(stream)
        sizes = subset.counts[classes]
        queries = min(self.rules.max_queries, int(sizes.min()) // 2)
        shots = self._shots(stream, sizes, queries)

        mask = np.arange(shots.max()) < shots[:, None]
        support = np.empty(mask.shape, np.int64)
        query = np.empty((len(classes), queries), np.int64)
        for way, class_id in enumerate(classes):
            images = subset.starts[class_id] + stream.shuffled(sizes[way])
            query[way] = images[:queries]
            support[way] = np.resize(images[queries : queries + shots[way]], mask.shape[1])
        order = stream.shuffled(query.size)
        arrays = classes, support, mask, query.ravel()[order], order // queries
        return fsz.Draw(*(array[None] for array in arrays))

    def _classes(self, stream: Stream) -> np.ndarray:
        family = self.families[stream.below(len(self.families))]
        ways = min(self.rules.max_ways, len(family))
        if not self.rules.within_node:
            ways = self.rules.min_ways + stream.below(ways - self.rules.min_ways + 1)
        return family[stream.shuffled(len(family))[:ways]]

    def _shots(self, stream: Stream, sizes: np.ndarray, queries: int) -> np.ndarray:
        """The support set's size, shared out by the classes' sizes times some noise."""
        left, beta = sizes - queries, stream.uniform(1)
        contributions = np.floor(beta * np.minimum(self.rules.max_contribution, left) + 1)
        total = min(self.rules.max_support, contributions.sum())
        weights = sizes * 2 ** (2 * stream.uniform(len(sizes)) - 1)  # log-uniform in [1/2, 2)
        wanted = np.floor(weights / weights.sum() * (total - len(sizes))) + 1
        return np.minimum(wanted.astype(np.int64), left)
