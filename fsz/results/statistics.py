"""Intervals, paired tests and Holm's correction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from fsz.errors import InputError
from fsz.results.result import Result

ALPHA = 0.05
Accuracies = dict[str, np.ndarray]
"""Of each of the `episodes`, and perhaps of each of the `images`."""


class Difference(NamedTuple):
    mean: float
    ci95: float
    p: float


def t_interval(values: np.ndarray) -> float | None:
    """Half the 95% Student-t interval of the mean. None for a single value."""
    if len(values) < 2:
        return None
    return float(stats.t.ppf(1 - ALPHA / 2, len(values) - 1) * stats.sem(values))


def wilson_interval(accuracy: float, count: int) -> float:
    """The longer arm of the 95% Wilson interval, in percent. It is not zero at 100%."""
    right = round(accuracy / 100 * count)
    low, high = stats.binomtest(right, count).proportion_ci(1 - ALPHA, "wilson")
    return float(100 * max(right / count - low, high - right / count))


def paired_test(first: np.ndarray, second: np.ndarray) -> Difference:
    """The two-sided paired t-test of `first - second`."""
    differences = first - second
    mean = float(differences.mean())
    if len(differences) < 2:
        return Difference(mean, 100.0, 1.0)
    if np.ptp(differences) < 1e-9:
        return Difference(mean, 0.0, float(abs(mean) < 1e-9))
    test = stats.ttest_rel(first, second)
    return Difference(
        mean, float(test.confidence_interval(1 - ALPHA).high - mean), float(test.pvalue)
    )


def welch_p(first: np.ndarray, second: np.ndarray) -> float:
    """Welch's two-sided t-test. 0 where there is no spread to test against."""
    if min(len(first), len(second)) < 2 or not (np.ptp(first) or np.ptp(second)):
        return 0.0
    ours, theirs = ((side.mean(), side.std(ddof=1), len(side)) for side in (first, second))
    return float(stats.ttest_ind_from_stats(*ours, *theirs, equal_var=False).pvalue)


def holm(p_values: Sequence[float], tests: int | None = None) -> list[float]:
    """Adjusted p-values. `tests` is the family's size, if it has members besides these."""
    order = np.argsort(p_values)
    factors = (tests or len(order)) - np.arange(len(order))
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.array(p_values)[order] * factors)
    return adjusted.clip(max=1).tolist()


def image_accuracies(asked: np.ndarray, missed: np.ndarray) -> np.ndarray:
    """Of the images that were asked at all."""
    return 100 - 100 * missed[asked > 0] / asked[asked > 0]


def mean_accuracies(results: Sequence[Result]) -> Accuracies:
    """Averaged over runs on the same episodes. Images count where there are few, or as the unit."""
    stored = [result.scores() for result in results]
    found = {"episodes": np.mean([scores["episodes"] for scores in stored], 0)}
    if results[0].small or results[0].unit == "images":
        missed = np.mean([scores["missed"] for scores in stored], 0)
        found["images"] = image_accuracies(stored[0]["asked"], missed)
    return found


def paired_difference(first: Accuracies, second: Accuracies, unit: str) -> Difference:
    """Paired over the unit. On a small dataset it must hold over images too."""
    over_units = paired_test(first[unit], second[unit])
    if unit == "images" or "images" not in first:
        return over_units
    over_images = paired_test(first["images"], second["images"])
    return Difference(
        mean=over_units.mean,
        ci95=max(over_units.ci95, over_images.ci95),
        p=max(over_units.p, over_images.p),
    )


def difference(first: Result, second: Result) -> Difference:
    """`first` minus `second` in points of accuracy, paired."""
    if first.episodes_hash != second.episodes_hash:
        raise InputError(
            f"{first.label} and {second.label} ran on different episodes, and cannot be paired. "
            "Give both the same dataset, shape, --episodes and --seed."
        )
    return paired_difference(mean_accuracies([first]), mean_accuracies([second]), first.unit)
