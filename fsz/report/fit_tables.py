"""An assessment's tables as text, for the terminal and for its page."""

from typing import NamedTuple

from fsz.results.assessment import Assessment


class TextTable(NamedTuple):
    title: str
    header: tuple[str, ...]
    rows: list[tuple[str, ...]]


def _percent(value: float | None) -> str:
    return "–" if value is None else f"{value:.1f}%"


def _of(found: Assessment) -> str:
    return "on the test photos" if found.details_from == "test" else "on held-out support photos"


def class_table(found: Assessment) -> TextTable:
    scores = sorted(found.per_class, key=lambda each: (each.accuracy is None, each.accuracy or 0))
    return TextTable(
        f"Each class {_of(found)}, the worst first",
        ("Class", "Photos", "Asked", "Accuracy"),
        [(s.name, str(s.photos), str(s.asked), _percent(s.accuracy)) for s in scores],
    )


def confusion_table(found: Assessment) -> TextTable:
    return TextTable(
        f"Confusions {_of(found)}",
        ("Class", "Taken for", "Times"),
        [(each.true, each.predicted, str(each.count)) for each in found.confusions],
    )


def coverage_table(found: Assessment) -> TextTable:
    return TextTable(
        f"If only the surer answers count, {_of(found)}",
        ("Probability from", "Answered", "Accuracy"),
        [
            (f"{c.probability:.0%}", _percent(c.coverage), _percent(c.accuracy))
            for c in found.coverage
        ],
    )


def fallback_table(found: Assessment) -> TextTable:
    depth = len(found.levels.accuracies) if found.levels else 0
    levels = (f"Level {level}" for level in range(depth, 0, -1))
    return TextTable(
        f"What `fsz predict --confidence` answers {_of(found)}. Level 1 is the top",
        ("Confidence", "Class", *levels, "Accuracy"),
        [
            (f"{each.confidence:.0%}", *map(_percent, [*each.shares[::-1], each.accuracy]))
            for each in found.fallbacks
        ],
    )
