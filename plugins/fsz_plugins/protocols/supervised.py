"""One task over all classes, tested on images that training never saw."""

from dataclasses import dataclass

import numpy as np

import fsz


def divide_images(
    dataset: fsz.Dataset, split: str, shots: int | None, validation: bool
) -> fsz.Division:
    if split == "all":
        cause = "This protocol holds out images, so it evaluates on --split test or val."
        raise fsz.InputError(cause, [fsz.Remedy({"split": None})])
    subsets = dataset.split_images(shots, validation)
    if not len(subsets[split]):
        raise fsz.InputError(f"{dataset.name} leaves no {split} image. Add images.")
    return fsz.Division(subsets["train"], subsets["val"], subsets[split])


def ways_of_queries(support: fsz.Subset, query: fsz.Subset) -> np.ndarray:
    return np.searchsorted(support.class_ids, query.class_ids)[query.labels]


class OneTask(fsz.Tasks):
    """Every image of `support` teaches, and every image of `query` is asked."""

    count, queries = 1, None

    def __init__(self, support: fsz.Subset, query: fsz.Subset, shots: int | None) -> None:
        self.support, self.query = support, query
        self.ways, self.shots = len(support.classes), shots
        self.images_per_task = len(support) + len(query)

    def draw(self, start: int, stop: int) -> fsz.Draw:
        shots, mask = self.support.padded()
        if self.shots == 0:
            shots, mask = shots[:, :0], mask[:, :0]
        return fsz.Draw(
            classes=np.arange(self.ways)[None],
            support=shots[None],
            mask=mask[None],
            query=np.arange(len(self.query))[None],
            labels=ways_of_queries(self.support, self.query)[None],
        )


@dataclass(frozen=True)
class Supervised(fsz.Protocol):
    holds_out = "images"
    unit = "images"

    shots: int | None = None

    def divide(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        return divide_images(dataset, split, self.shots, validation=True)

    def divide_without_training(self, dataset: fsz.Dataset, split: str) -> fsz.Division:
        return divide_images(dataset, split, self.shots, validation=split == "val")

    def tasks(self, division: fsz.Division, seed: int) -> fsz.Tasks:
        return OneTask(division.train, division.test, self.shots)

    def validation(
        self, division: fsz.Division, ways: int, shots: int, count: int
    ) -> fsz.Tasks | None:
        return OneTask(division.train, division.val, self.shots) if len(division.val) else None
