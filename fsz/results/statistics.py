"""Intervals, paired tests and Holm's correction."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from fsz.errors import InputError
from fsz.results.result import Result

ALPHA = 0.05


class Difference(NamedTuple):
    mean: float
    ci95: float
    p: float


def t_interval(values: np.ndarray) -> float | None:
    """Half the 95% Student-t interval of the mean. None for a single value."""
    if len(values) < 2:
        return None
    return float(stdtrit(len(values) - 1, 1 - ALPHA / 2) * _standard_error(values))


def _standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1) / math.sqrt(len(values)))


def wilson_interval(accuracy: float, count: int) -> float:
    """The longer arm of the 95% Wilson interval, in percent. It is not zero at 100%."""
    p, k = accuracy / 100, ndtri(1 - ALPHA / 2) ** 2 / count
    centre, half = (p + k / 2) / (1 + k), math.sqrt(k * p * (1 - p) + k * k / 4) / (1 + k)
    return float(100 * (half + abs(centre - p)))


def paired_test(first: np.ndarray, second: np.ndarray) -> Difference:
    """The two-sided paired t-test of `first - second`."""
    differences = first - second
    mean, interval = float(differences.mean()), t_interval(differences)
    if interval is None:
        return Difference(mean, 100.0, 1.0)
    if not interval:
        return Difference(mean, 0.0, float(mean == 0))
    t = abs(mean) / _standard_error(differences)
    return Difference(mean, interval, float(2 * stdtr(len(differences) - 1, -t)))


def welch_p(first: np.ndarray, second: np.ndarray) -> float:
    """Welch's two-sided t-test. 0 where either side has no spread to test against."""
    if min(len(first), len(second)) < 2:
        return 0.0
    a, b = _standard_error(first) ** 2, _standard_error(second) ** 2
    if not a + b:
        return 0.0
    freedom = (a + b) ** 2 / (a * a / (len(first) - 1) + b * b / (len(second) - 1))
    return float(2 * stdtr(freedom, -abs(first.mean() - second.mean()) / math.sqrt(a + b)))


def holm(p_values: Sequence[float], tests: int | None = None) -> list[float]:
    """Adjusted p-values. `tests` is the family's size, if it has members besides these."""
    order = np.argsort(p_values)
    factors = (tests or len(order)) - np.arange(len(order))
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * factors)
    return adjusted.clip(max=1).tolist()


class Scores:
    """The scores of runs on the same episodes, averaged over those runs."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.first = results[0]
        for result in results:
            self._require_same_episodes(result)
        stored = [result.scores() for result in results]
        self.episodes = np.mean([scores["episodes"] for scores in stored], 0)
        self.images = None
        if self.first.small or self.first.protocol == "supervised":
            asked = stored[0]["asked"]
            missed = np.mean([scores["missed"] for scores in stored], 0)
            self.images = 100 - 100 * missed[asked > 0] / asked[asked > 0]

    def _require_same_episodes(self, other: Result) -> None:
        if other.episodes_hash != self.first.episodes_hash:
            raise InputError(
                f"{self.first.label} and {other.label} ran on different episodes, and cannot be "
                "paired. Give both the same dataset, shape, --episodes and --seed."
            )

    def minus(self, other: "Scores") -> Difference:
        """Paired over episodes, or over images, or on a small dataset by the weaker of the two."""
        self._require_same_episodes(other.first)
        by_episode = paired_test(self.episodes, other.episodes)
        if self.images is None or other.images is None:
            return by_episode
        by_image = paired_test(self.images, other.images)
        if self.first.protocol == "supervised":
            return by_image
        return Difference(by_episode.mean, *map(max, by_episode[1:], by_image[1:]))


def difference(first: Result, second: Result) -> Difference:
    """`first` minus `second` in points of accuracy, paired."""
    return Scores([first]).minus(Scores([second]))
