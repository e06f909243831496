"""Arranges runs as methods by episode lists, and tests the differences between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np

from fsz.errors import unknown
from fsz.results.result import Result
from fsz.results.statistics import ALPHA, Difference, Scores, holm, t_interval, welch_p
from fsz.results.store import Outline

K = TypeVar("K")
V = TypeVar("V")


def _grouped(values: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups


@dataclass
class Cell:
    """One method on one list of episodes: a run for each training seed."""

    runs: list[Result]
    best: bool = False
    """Significantly above every other cell of its column."""
    tied: bool = False
    """The highest, or not significantly below it, where there are several such."""
    versus_baseline: Difference | None = None
    """Its p is corrected by Holm's method."""

    @cached_property
    def scores(self) -> Scores:
        return Scores(self.runs)

    def mean(self, value: Callable[[Result], float | None]) -> float | None:
        values = [found for run in self.runs if (found := value(run)) is not None]
        return float(np.mean(values)) if values else None

    @cached_property
    def by_seed(self) -> np.ndarray:
        return np.array([run.accuracy for run in self.runs])

    @property
    def accuracy(self) -> float:
        return float(self.by_seed.mean())

    @property
    def interval(self) -> float:
        """Over episodes, of the mean over seeds. A run's own where that is over images."""
        widths = [run.interval[0] for run in self.runs]
        over_images = self.runs[0].protocol == "supervised" or widths != [r.ci95 for r in self.runs]
        return max(widths) if over_images else t_interval(self.scores.episodes) or 0.0

    @property
    def seed_spread(self) -> float | None:
        return float(self.by_seed.std(ddof=1)) if len(self.runs) > 1 else None

    def minus(self, other: "Cell") -> Difference:
        """With several seeds on both sides, a difference must hold across seeds too."""
        paired = self.scores.minus(other.scores)
        return paired._replace(p=max(paired.p, welch_p(self.by_seed, other.by_seed)))


@dataclass
class Column:
    """The cells, by row name, that ran on one list of episodes."""

    title: str
    example: Result
    cells: dict[str, Cell] = field(default_factory=dict)

    def mark_best(self) -> None:
        top, *others = sorted(self.cells.values(), key=lambda cell: -cell.accuracy)
        # The top was picked by looking, so every pair counts as tested.
        pairs = len(self.cells) * len(others) // 2
        adjusted = holm([top.minus(other).p for other in others], pairs)
        for other, p in zip(others, adjusted, strict=True):
            other.tied = p >= ALPHA
        top.tied = any(other.tied for other in others)
        top.best = bool(others) and not top.tied


@dataclass
class Section:
    """The runs on one split of one dataset."""

    title: str
    rows: list[str]
    columns: list[Column]
    baseline: str

    def cells(self) -> list[tuple[str, Column, Cell]]:
        return [(row, c, c.cells[row]) for c in self.columns for row in self.rows if row in c.cells]


def arrange(
    results: Sequence[Result], baseline: str | None = None, outline: Outline | None = None
) -> list[Section]:
    """The default baseline is the outline's, or its first method, or protonet."""
    outline = outline or Outline()
    groups = _grouped(results, lambda r: (r.dataset, r.split, r.protocol))
    sections = [_section(runs, baseline, outline) for _, runs in sorted(groups.items())]
    if baseline and not any(section.baseline == baseline for section in sections):
        raise unknown("baseline", baseline, {row for section in sections for row in section.rows})
    return sections


def _section(results: list[Result], baseline: str | None, outline: Outline) -> Section:
    places = {label: place for place, label in enumerate(outline.order)}
    results = sorted(results, key=lambda r: (places.get(r.label, len(places)), r.label, r.budget))
    names = _row_names(results)
    rows = list(dict.fromkeys(names[result.run_key] for result in results))
    columns = _columns(results)
    for column, runs in columns:
        for name, own in _grouped(runs, lambda r: names[r.run_key]).items():
            by_seed = {run.train_seed: run for run in own}
            column.cells[name] = Cell([by_seed[seed] for seed in sorted(by_seed)])
        column.mark_best()
    wishes = (baseline, outline.baseline, *outline.order[:1], "protonet", rows[0])
    baseline = next(row for row in wishes if row in rows)
    tests = [
        (cell, cell.minus(column.cells[baseline]))
        for column, _ in columns
        for name, cell in column.cells.items()
        if name != baseline and baseline in column.cells
    ]
    for (cell, difference), p in zip(tests, holm([test.p for _, test in tests]), strict=True):
        cell.versus_baseline = difference._replace(p=p)
    first = results[0]
    kind = "images" if first.protocol == "supervised" else "classes"
    return Section(
        f"{first.dataset}, {first.split} {kind}", rows, [c for c, _ in columns], baseline
    )


def _row_names(results: list[Result]) -> dict[str, str]:
    """By run key. Runs of one label share a row only if nothing but their seed differs."""
    names: dict[str, str] = {}
    for label, runs in _grouped(results, lambda r: r.label).items():
        variants = _grouped(runs, lambda r: (r.budget, r.image_size))
        for (budget, size), own in variants.items():
            name = f"{label} ({budget}, {size} px)" if len(variants) > 1 else label
            columns = _grouped(own, lambda r: r.episodes_hash).values()
            mixed = any(len({run.recipe_key for run in column}) > 1 for column in columns)
            names |= {r.run_key: f"{name} #{r.recipe_key[:6]}" if mixed else name for r in own}
    return names


def _columns(results: list[Result]) -> list[tuple[Column, list[Result]]]:
    groups = _grouped(results, lambda r: r.episodes_hash).values()
    ordered = sorted(
        groups, key=lambda g: (g[0].ways, g[0].shots or 0, -g[0].episodes, g[0].episodes_hash)
    )
    by_shape = _grouped((runs[0] for runs in ordered), lambda r: r.shape)
    facets: list[Callable[[Result], str]] = [
        lambda r: f"{r.episodes} episodes",
        lambda r: f"{r.queries} queries",
        lambda r: f"seed {r.seed}",
    ]
    telling = {s: [f for f in facets if len(set(map(f, rs))) > 1] for s, rs in by_shape.items()}
    columns = []
    for runs in ordered:
        first = runs[0]
        parts = [first.shape, *(facet(first) for facet in telling[first.shape])]
        parts += ["within a coarse class"] * first.within_coarse
        parts += [f"imbalance {first.imbalance:g}"] if first.imbalance else []
        columns.append((Column(", ".join(parts), first), runs))
    for twins in _grouped((column for column, _ in columns), lambda c: c.title).values():
        for column in twins if len(twins) > 1 else ():
            column.title += f", episodes {column.example.episodes_hash[:6]}"
    return columns
