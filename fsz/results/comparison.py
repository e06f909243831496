"""Arranges runs as methods by episode lists, and tests the differences between them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fsz.errors import unknown
from fsz.results.naming import Names, name_rows
from fsz.results.outline import Outline
from fsz.results.result import Result
from fsz.results.statistics import (
    ALPHA,
    Accuracies,
    Difference,
    holm,
    mean_accuracies,
    paired_difference,
    t_interval,
    welch_p,
)
from fsz.settings.request import Interval


def _grouped[K, V](values: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    groups = defaultdict(list)
    for value in values:
        groups[key(value)].append(value)
    return groups


@dataclass
class Cell:
    """One method on one list of episodes: a run for each training seed."""

    runs: list[Result]
    interval_kind: Interval = "cautious"
    best: bool = False
    """Significantly above every other cell of its column."""
    tied: bool = False
    """The highest, or not significantly below it, where there are several such."""
    versus_baseline: Difference | None = None
    """Its p is corrected by Holm's method."""

    @cached_property
    def accuracies(self) -> Accuracies:
        return mean_accuracies(self.runs)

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
        widths = [run.interval_as(self.interval_kind)[0] for run in self.runs]
        over_images = self.runs[0].unit == "images" or widths != [r.ci95 for r in self.runs]
        return max(widths) if over_images else t_interval(self.accuracies["episodes"]) or 0.0

    @property
    def interval_meaning(self) -> str:
        meanings = [run.interval_as(self.interval_kind)[1] for run in self.runs]
        return next((meaning for meaning in meanings if "Wilson" in meaning), meanings[0])

    @cached_property
    def auroc(self) -> tuple[float, float | None] | None:
        """Of open-set tasks: the mean, and its interval over episodes."""
        if self.runs[0].metric("auroc") is None:
            return None
        by_episode = np.mean([run.scores()["auroc"] for run in self.runs], 0)
        return float(by_episode.mean()), t_interval(by_episode)

    @property
    def seed_spread(self) -> float | None:
        return float(self.by_seed.std(ddof=1)) if len(self.runs) > 1 else None

    def minus(self, other: "Cell") -> Difference:
        """With several seeds on both sides, a difference must hold across seeds too."""
        paired = paired_difference(self.accuracies, other.accuracies, self.runs[0].unit)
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

    dataset: str
    title: str
    rows: list[str]
    columns: list[Column]
    baseline: str
    outdated: bool
    """Later runs had other data under the same name."""
    shared: list[str]
    """What every row of the report has, and its name leaves out."""

    def cells(self) -> list[tuple[str, Column, Cell]]:
        return [(row, c, c.cells[row]) for c in self.columns for row in self.rows if row in c.cells]


def arrange(
    results: Sequence[Result],
    baseline: str | None = None,
    outline: Outline | None = None,
    usual_baseline: str | None = None,
    interval: Interval = "cautious",
) -> list[Section]:
    """Without a `baseline` it is the outline's, or its first method, or the usual one."""
    outline = outline or Outline()
    latest = set(outline.latest)
    newest_first = sorted(results, key=lambda r: (r.run_key in latest, r.finished), reverse=True)
    names, datasets = name_rows(results), _dataset_names(newest_first)
    ages: dict[str, int] = {}
    for runs in _grouped(newest_first, lambda r: datasets[r.run_key]).values():
        ages |= _ages_of_data(runs)
    wishes = [baseline, outline.baseline, *outline.order[:1], usual_baseline]
    places = {dataset: place for place, dataset in enumerate(outline.datasets)}

    def section_of(run: Result) -> tuple[int, int, str, str, str]:
        place = places.get(run.dataset, len(places))
        return ages[run.run_key], place, datasets[run.run_key], run.split, run.protocol

    sections = [
        _section(dataset, runs, names, outline, wishes, interval, outdated=age > 0)
        for (age, _, dataset, *_), runs in sorted(_grouped(newest_first, section_of).items())
    ]
    rows = {row for section in sections for row in section.rows}
    if baseline and baseline not in rows | {result.label for result in results}:
        raise unknown("baseline", baseline, rows)
    return sections


def _dataset_names(newest_first: list[Result]) -> dict[str, str]:
    """By run key. Other data from another place is another dataset, whatever its name."""
    names = {}
    for name, runs in _grouped(newest_first, lambda r: r.dataset).items():
        first_place = {r.data_key: r.data_place for r in runs if r.data_place}
        places = list(dict.fromkeys(first_place.values()))
        for run in runs:
            place = first_place.get(run.data_key) or next(iter(places), "")
            names[run.run_key] = f"{name} #{place[:4]}" if len(places) > 1 else name
    return names


def _ages_of_data(newest_first: list[Result]) -> dict[str, int]:
    """By run key: 0 for the runs on the latest data of this name, 1 for the one before, ..."""
    key_of_episodes = {r.episodes_hash: r.data_key for r in reversed(newest_first) if r.data_key}
    hashes_of_options: dict[tuple[object, ...], list[str]] = defaultdict(list)
    versions, ages = [newest_first[0].data_key or ""], {}
    for run in newest_first:
        options = run.split, run.protocol, run.shape, run.queries, run.episodes, run.seed
        hashes = hashes_of_options[*options, run.within_coarse, run.imbalance]
        hashes.append(run.episodes_hash)
        # A run of format 1 has no key. Its data differs if the same options gave other episodes.
        guess = versions[0] if run.episodes_hash == hashes[0] else "earlier"
        version = run.data_key or key_of_episodes.get(run.episodes_hash) or guess
        if version not in versions:
            versions.append(version)
        ages[run.run_key] = versions.index(version)
    return ages


def _section(
    dataset: str,
    newest_first: list[Result],
    plain_names: Names,
    outline: Outline,
    wishes: list[str | None],
    interval: Interval,
    outdated: bool,
) -> Section:
    names = _row_names(newest_first, plain_names)
    places = {label: place for place, label in enumerate(outline.order)}
    results = sorted(
        newest_first, key=lambda r: (places.get(r.label, len(places)), names[r.run_key])
    )
    rows = list(dict.fromkeys(names[result.run_key] for result in results))
    columns = _columns(results)
    for column, runs in columns:
        for name, own in _grouped(runs, lambda r: names[r.run_key]).items():
            by_seed = {run.train_seed: run for run in reversed(own)}
            column.cells[name] = Cell([by_seed[seed] for seed in sorted(by_seed)], interval)
        column.mark_best()
    row_of = {r.label: names[r.run_key] for r in reversed(results)} | {row: row for row in rows}
    baseline = next((row_of[wish] for wish in wishes if wish in row_of), rows[0])
    tests = [
        (cell, cell.minus(column.cells[baseline]))
        for column, _ in columns
        for name, cell in column.cells.items()
        if name != baseline and baseline in column.cells
    ]
    for (cell, difference), p in zip(tests, holm([test.p for _, test in tests]), strict=True):
        cell.versus_baseline = difference._replace(p=p)
    last = newest_first[0]
    title = f"{dataset}, {last.split} {last.holds_out}"
    title += f", {last.protocol}" if last.task_title else ""
    if outdated:
        title += f" (older data, last run on {last.finished:%Y-%m-%d at %H:%M} UTC)"
    bare = [column for column, _ in columns]
    return Section(dataset, title, rows, bare, baseline, outdated, plain_names.shared)


def _row_names(newest_first: list[Result], plain: Names) -> dict[str, str]:
    """By run key. Runs of one label share a row only if nothing but their seed differs."""
    names: dict[str, str] = {}
    for label, runs in _grouped(newest_first, lambda r: plain.by_run_key[r.run_key]).items():
        variants = _grouped(runs, lambda r: (r.budget, r.image_size))
        for (budget, size), own in variants.items():
            name = f"{label} ({budget}, {size} px)" if len(variants) > 1 else label
            columns = _grouped(own, lambda r: r.episodes_hash).values()
            # Columns may have a recipe each, as under the `paper` budget. One is outdated only
            # where a newer one ran on the same episodes.
            replaced = {r.recipe_key for c in columns for r in c if r.recipe_key != c[0].recipe_key}
            for run in own:
                older = run.recipe_key in replaced
                names[run.run_key] = f"{name} (older, #{run.recipe_key[:6]})" if older else name
    return names


def _columns(results: list[Result]) -> list[tuple[Column, list[Result]]]:
    groups = _grouped(results, lambda r: r.episodes_hash).values()
    ordered = sorted(
        groups, key=lambda g: (g[0].ways or 0, g[0].shots or 0, -g[0].episodes, g[0].episodes_hash)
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
        if len(twins) > 1:
            for column in twins:
                column.title += f", episodes {column.example.episodes_hash[:6]}"
    return columns
