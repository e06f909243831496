"""All classes at K shots against one test split, over several draws of the shots.

It is the protocol of CoOp (Zhou et al. 2022) and of most vision-language papers since.
"""

from dataclasses import dataclass

import numpy as np

import fsz
from fsz_plugins.protocols.randomness import Stream
from fsz_plugins.protocols.supervised import divide_images, ways_of_queries

_STREAM = 5


@dataclass(frozen=True)
class AllClasses(fsz.Protocol):
    holds_out = "images"
    training = "none"

    shots: int = 5
    episodes: int = 5

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        has_val = dataset.image_splits is not None and "val" in dataset.image_splits
        return divide_images(dataset, split, shots=None, validation=has_val or split == "val")

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        return SupportDraws(division.train, division.test, self.shots, self.episodes, seed)


class SupportDraws(fsz.Tasks):
    """A draw's shots are among those that it has at any larger K."""

    queries = None

    def __init__(
        self, pool: fsz.Subset, query: fsz.Subset, shots: int, count: int, seed: int
    ) -> None:
        self.support, self.query, self.count, self.seed = pool, query, count, seed
        self.ways, self.shots = len(pool.classes), shots
        self.mask = np.arange(min(shots, pool.counts.max())) < pool.counts[:, None]
        self.images_per_task = self.mask.size + len(query)
        self.title = f"All classes, {shots}-shot"
        if short := [pool.classes[at].name for at in np.flatnonzero(pool.counts < shots)]:
            self.note = f"These classes give all their images, fewer than {shots}: "
            self.note += f"{fsz.listed(short, 4)}."

    def draw(self, start: int, stop: int) -> fsz.Draw:
        streams = [Stream(self.seed, _STREAM, number) for number in range(start, stop)]
        support = np.stack([self._shots(stream) for stream in streams])
        query = np.stack([stream.shuffled(len(self.query)) for stream in streams])
        return fsz.Draw(
            classes=np.tile(np.arange(self.ways), (len(streams), 1)),
            support=support,
            mask=np.tile(self.mask, (len(streams), 1, 1)),
            query=query,
            labels=ways_of_queries(self.support, self.query)[query],
        )

    def _shots(self, stream: Stream) -> np.ndarray:
        pool = self.support
        shuffled_by_class = np.lexsort((stream.shuffled(len(pool)), pool.labels))
        return shuffled_by_class[pool.starts[:, None] + np.arange(self.mask.shape[1]) * self.mask]
