"""Compares predictions with the query labels, and keeps the counts that metrics are made of."""

from typing import Self

import numpy as np
import xxhash

from fsz.data.dataset import Subset
from fsz.data.protocol import UNKNOWN, Draw, Tasks
from fsz.evaluate.decision import require_finite
from fsz.evaluate.detection import detection_figures
from fsz.evaluate.levels import levels_of
from fsz.results.result import Levels
from fsz.results.statistics import image_accuracies

CALIBRATION_BINS = 15


def overconfidence_by_bin(confidence: np.ndarray, right: np.ndarray) -> np.ndarray:
    """For each bin of confidence, the summed confidence minus the right answers."""
    bins = (confidence * CALIBRATION_BINS).astype(np.int64)
    sums = np.bincount(bins, confidence - right, CALIBRATION_BINS + 1)
    sums[-2] += sums[-1]  # a probability of exactly 1
    return sums[:-1]


def calibration_error(overconfidence: np.ndarray, count: int) -> float:
    return float(100 * abs(overconfidence).sum() / count)


class TasksHash:
    """Identifies a list of tasks. Results can be paired if theirs are equal."""

    def __init__(self, support: Subset, query: Subset) -> None:
        self.hasher = xxhash.xxh3_128((support.digest + query.digest).encode())

    @classmethod
    def of(cls, tasks: Tasks) -> Self:
        found = cls(tasks.support, tasks.query)
        for number in range(tasks.count):
            found.add(tasks.draw(number, number + 1))
        return found

    def add(self, draw: Draw) -> None:
        support = draw.support.reshape(len(draw.query), draw.support[0].size)
        self.hasher.update(np.hstack([support, draw.query]).data)

    def __str__(self) -> str:
        return self.hasher.hexdigest()


class Scores:
    """Besides one number for each episode, its memory does not follow their count."""

    def __init__(self, support: Subset, query: Subset) -> None:
        self.support, self.query = support, query
        self.coarse = support.coarse_ids(())
        self.hash = TasksHash(support, query)
        self.blocks: list[np.ndarray] = []
        self.sizes: set[int] = set()
        self.detections: list[dict[str, np.ndarray]] = []
        self.asked = np.zeros(len(query), np.int64)
        self.missed = np.zeros(len(query), np.int64)
        self.shown = np.zeros(len(support), bool)
        self.coarse_mistakes = 0
        self.overconfidence = np.zeros(CALIBRATION_BINS)
        self.pairs = self.pair_counts = np.zeros(0, np.int64)

    def add(
        self,
        draw: Draw,
        predicted: np.ndarray,
        confidence: np.ndarray,
        strangeness: np.ndarray | None = None,
    ) -> None:
        """`predicted` ways, their probabilities, and an open-set task's score: each `[E, Q]`."""
        require_finite(confidence)
        self.hash.add(draw)
        right = predicted == draw.labels
        known = draw.labels != UNKNOWN
        sizes = np.count_nonzero(known, axis=1)
        self.sizes.update(sizes.tolist())
        self.blocks.append(100 * np.count_nonzero(right, axis=1) / sizes)
        self.shown[draw.support] = True
        counted: slice | np.ndarray = slice(None)  # a mask would copy, and most tasks need none
        if strangeness is not None:
            self.detections.append(detection_figures(strangeness, ~known))
            counted = known.ravel()
        self.asked += np.bincount(draw.query.ravel()[counted], minlength=len(self.asked))
        self.overconfidence += overconfidence_by_bin(
            confidence.ravel()[counted], right.ravel()[counted]
        )

        wrong = np.flatnonzero(known & ~right)
        self.missed += np.bincount(draw.query.take(wrong), minlength=len(self.missed))
        first_way = wrong // right.shape[1] * draw.classes.shape[1]
        true = draw.classes.take(first_way + draw.labels.take(wrong))
        taken = draw.classes.take(first_way + predicted.take(wrong))
        self.coarse_mistakes += int(np.count_nonzero(self.coarse[true] != self.coarse[taken]))
        pairs, counts = np.unique(true * len(self.coarse) + taken, return_counts=True)
        if len(self.pairs):
            pairs, places = np.unique(np.hstack([self.pairs, pairs]), return_inverse=True)
            counts = np.bincount(places, np.hstack([self.pair_counts, counts])).astype(np.int64)
        self.pairs, self.pair_counts = pairs, counts

    @property
    def episode_scores(self) -> np.ndarray:
        return np.concatenate(self.blocks)

    @property
    def image_scores(self) -> np.ndarray:
        return image_accuracies(self.asked, self.missed)

    @property
    def accuracy(self) -> float:
        """Each episode counts alike, however many queries it has."""
        if len(self.sizes) > 1:
            return float(self.episode_scores.mean())
        return float(100 - 100 * self.missed.sum() / self.asked.sum())  # with no rounding errors

    @property
    def detection(self) -> dict[str, np.ndarray]:
        """Each open-set figure, for each episode."""
        names = self.detections[0] if self.detections else ()
        return {name: np.concatenate([each[name] for each in self.detections]) for name in names}

    def mean_detection(self, name: str) -> float | None:
        return float(self.detection[name].mean()) if self.detections else None

    @property
    def calibration_error(self) -> float:
        return calibration_error(self.overconfidence, int(self.asked.sum()))

    @property
    def distinct_queries(self) -> int:
        """An image and its rotations count once."""
        return len(np.unique(self.query.contents[self.asked > 0]))

    @property
    def distinct_images(self) -> int:
        return len(
            np.union1d(self.query.contents[self.asked > 0], self.support.contents[self.shown])
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """What a run stores."""
        counts = {"asked": self.asked.astype(np.int32), "missed": self.missed.astype(np.int32)}
        return {"episodes": self.episode_scores, **counts, **self.detection}

    def levels(self) -> Levels | None:
        true, taken = np.divmod(self.pairs, len(self.coarse))
        asked = int(self.asked.sum())
        return levels_of(self.support.taxonomy, true, taken, self.pair_counts, asked)

    def confusions(self, most: int) -> list[tuple[int, int, int]]:
        """The commonest (true class, predicted class, count)."""
        order = np.argsort(-self.pair_counts, kind="stable")[:most]
        true, taken = np.divmod(self.pairs[order], len(self.coarse))
        return list(
            zip(true.tolist(), taken.tolist(), self.pair_counts[order].tolist(), strict=True)
        )
