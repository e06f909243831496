"""Every metric besides accuracy. A row here reaches `result.json`, reports and data frames."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fsz.evaluate.scores import Scores


class Metric(NamedTuple):
    name: str
    title: str
    meaning: str
    digits: int
    measure: Callable[["Scores"], float | None]
    """In percent. None where it does not apply."""


def _coarse_accuracy(scores: "Scores") -> float | None:
    if not scores.query.coarse_names:
        return None
    return float(100 - 100 * scores.coarse_mistakes / scores.asked.sum())


def _mistakes_within_coarse(scores: "Scores") -> float | None:
    mistakes = scores.missed.sum()
    if not (scores.query.coarse_names and mistakes):
        return None
    return float(100 - 100 * scores.coarse_mistakes / mistakes)


METRICS = (
    Metric(
        name="coarse_accuracy",
        title="Coarse accuracy",
        meaning="the share of queries put in the right coarse class",
        digits=2,
        measure=_coarse_accuracy,
    ),
    Metric(
        name="mistakes_within_coarse",
        title="Mistakes within coarse",
        meaning="the share of mistakes that stay in the right coarse class",
        digits=1,
        measure=_mistakes_within_coarse,
    ),
    Metric(
        name="calibration_error",
        title="Calibration error",
        meaning="the expected calibration error over 15 bins",
        digits=2,
        measure=lambda scores: scores.calibration_error,
    ),
    Metric(
        name="auroc",
        title="AUROC",
        meaning="the chance that an unknown query seems stranger than a known one",
        digits=2,
        measure=lambda scores: scores.mean_detection("auroc"),
    ),
    Metric(
        name="aupr",
        title="AUPR",
        meaning="the average precision in finding unknown queries",
        digits=2,
        measure=lambda scores: scores.mean_detection("aupr"),
    ),
    Metric(
        name="precision_at_90",
        title="Precision at 90%",
        meaning="the precision once 90% of the unknown queries are found",
        digits=2,
        measure=lambda scores: scores.mean_detection("precision_at_90"),
    ),
)
