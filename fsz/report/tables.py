"""A section's tables as plain text cells, which every format then renders."""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from fsz.results.comparison import Cell, Column, Section
from fsz.results.metrics import METRICS
from fsz.results.naming import without
from fsz.results.result import Levels, Result
from fsz.results.statistics import ALPHA

ABSENT = "N/A"
TIE = "†"


class Text(NamedTuple):
    main: str
    below: str = ""
    bold: bool = False


class Table(NamedTuple):
    title: str
    caption: str
    header: list[str]
    rows: list[list[Text]]
    """The first cell names the row, and the others hold figures."""
    groups: Sequence[str] = ()
    """If any, a title above each of `header`. Equal neighbours share theirs."""
    detail: bool = False
    """Few readers want it, so the terminal leaves it out and a page folds it."""

    @property
    def flat_header(self) -> list[str]:
        pairs = zip(self.groups or [""] * len(self.header), self.header, strict=True)
        return [", ".join(filter(None, pair)) for pair in pairs]

    @property
    def spans(self) -> list[tuple[str, int]]:
        return [(title, len(list(same))) for title, same in groupby(self.groups)]


def distinct(values: Iterable[str]) -> str:
    return " or ".join(dict.fromkeys(values))


def setting(run: Result) -> str:
    """Whatever could make a comparison with this run unfair."""
    steps = " + ".join(f"{stage.steps:,}" for stage in run.stages)
    without_steps = "no steps" if run.trained_on else "no training"
    facts = (
        f"{run.settings.backbone.name}{f' at {run.image_size} px' if run.image_size else ''}",
        run.pretraining and f"pretrained on {run.pretraining}",
        run.trained_on and f"trained on {run.trained_on}",
        f"{run.budget}, {steps} steps" if steps else without_steps,
        f"best of {run.tried} settings on {' and '.join(run.tuned.datasets)}" if run.tuned else "",
        run.marks,
    )
    return ", ".join(filter(None, facts))


def _unlike_the_published(runs: list[Result]) -> str:
    found = (each for run in runs if run.published for each in run.published.differences)
    differences = ", ".join(dict.fromkeys(found))
    return differences and f". Unlike the published one, it has {differences}"


def _by_row(section: Section, text: Callable[[Cell], Text], rows: list[str]) -> list[list[Text]]:
    return [
        [
            Text(row),
            *(text(c.cells[row]) if row in c.cells else Text(ABSENT) for c in section.columns),
        ]
        for row in rows
    ]


def accuracy_text(cell: Cell) -> Text:
    return Text(f"{cell.accuracy:.2f} ± {cell.interval:.2f}{TIE * cell.tied}", bold=cell.best)


def auroc_text(cell: Cell) -> Text:
    mean, interval = cell.auroc or (None, None)
    return Text(ABSENT if mean is None else f"{mean:.2f}{f' ± {interval:.2f}' if interval else ''}")


def interval_meanings(cells: Iterable[Cell]) -> str:
    meanings = sorted({cell.interval_meaning for cell in cells})
    mixed = len(meanings) > 1 and "Wilson" in meanings[-1]
    return " or a ".join(meanings) + ", where those are few and it is wider" * mixed


def what_all_share(section: Section) -> str:
    return f" Every row has {', '.join(section.shared)}." if section.shared else ""


def accuracy_table(section: Section) -> Table:
    def text(cell: Cell) -> Text:
        spread, published = cell.seed_spread, cell.runs[0].published
        below = [] if spread is None else [f"sd {spread:.2f} over {len(cell.runs)} seeds"]
        below += [f"published {published.accuracy:.2f}"] if published else []
        return accuracy_text(cell)._replace(below="; ".join(below))

    rows = _by_row(section, text, section.rows)
    for name, row in zip(section.rows, rows, strict=True):
        own = [column.cells[name].runs[0] for column in section.columns if name in column.cells]
        row[0] = Text(name, distinct(map(setting, own)) + _unlike_the_published(own))
    runs = [run for *_, cell in section.cells() for run in cell.runs]
    sources = distinct(run.published.source for run in runs if run.published)
    meanings = interval_meanings(cell for *_, cell in section.cells())
    caption = (
        f"Accuracy in percent. ± is a {meanings}; it does not "
        "cover retraining, which sd, the standard deviation over training seeds, does. Bold is "
        f"significantly above the rest of its column. {TIE} marks a tie for the top."
        + (f" Published figures: {sources}." if sources else "")
        + what_all_share(section)
    )
    return Table("Accuracy", caption, ["Method", *(c.title for c in section.columns)], rows)


def auroc_table(section: Section) -> Table | None:
    if not any(cell.auroc for *_, cell in section.cells()):
        return None
    caption = (
        "The chance, in percent, that a query of an unknown class seems stranger than a known one. "
        "± is a 95% Student-t interval over episodes. Accuracy counts only the known queries."
    )
    header = ["Method", *(column.title for column in section.columns)]
    return Table("AUROC", caption, header, _by_row(section, auroc_text, section.rows))


def _p_text(p: float) -> str:
    return "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def difference_table(section: Section) -> Table | None:
    def text(cell: Cell) -> Text:
        if not (found := cell.versus_baseline):
            return Text(ABSENT)
        return Text(f"{found.mean:+.2f} ± {found.ci95:.2f}", _p_text(found.p), found.p < ALPHA)

    paired = {row for row, _, cell in section.cells() if cell.versus_baseline}
    if not paired:
        return None
    caption = (
        f"Points of accuracy above {section.baseline}, paired on the same episodes or images, with "
        "95% intervals. p is corrected by Holm's method over this table, and bold marks p < 0.05. "
        "With several training seeds a difference must hold across them too; with one, it "
        "describes these trained models only."
    )
    rows = _by_row(section, text, [row for row in section.rows if row in paired])
    return Table(
        "Paired differences", caption, ["Method", *(c.title for c in section.columns)], rows
    )


class Measure(NamedTuple):
    name: str
    title: str
    style: str
    of: Callable[[Result], float | None]


MEASURES = (
    *(Measure(m.name, m.title, f".{m.digits}f", methodcaller("metric", m.name)) for m in METRICS),
    Measure("parameters", "Parameters", ",.0f", lambda run: run.parameters),
    Measure("train_seconds", "Training (s)", ",.0f", lambda run: run.seconds.train),
    Measure("eval_seconds", "Evaluation (s)", ",.1f", lambda run: run.seconds.eval),
)


def measures_table(section: Section) -> Table:
    runs = [cell.runs[0] for *_, cell in section.cells()]
    measures = [m for m in MEASURES if any(m.of(run) is not None for run in runs)]
    metrics = [metric for metric in METRICS if metric.name in {m.name for m in measures}]
    rows = []
    for row, column, cell in section.cells():
        values = ((cell.mean(measure.of), measure.style) for measure in measures)
        figures = [
            Text(ABSENT if value is None else format(value, style)) for value, style in values
        ]
        rows.append([Text(row, f"{column.title}, {cell.runs[0].device}"), *figures])
    caption = (
        f"In percent: {'; '.join(metric.meaning for metric in metrics)}. Evaluations that follow "
        "another of the same model reuse its features."
    )
    header = ["Method", *(measure.title for measure in measures)]
    return Table("More than accuracy", caption, header, rows, detail=True)


def levels_table(section: Section) -> Table | None:
    """Only for a taxonomy of several levels, since the measures hold all about a single one."""
    rows = []
    for row, column, cell in section.cells():
        if levels := _mean_levels(cell):
            figures = [Text(levels.accuracy_text), Text(levels.height_text or ABSENT)]
            rows.append([Text(row, column.title), *figures])
    caption = (
        "In percent: the accuracy at each level above the classes, from the top; and the mistakes "
        "whose class meets the true one 1, 2, … steps above it."
    )
    header = ["Method", "Accuracy by level", "Mistakes by height"]
    return Table("Levels of the taxonomy", caption, header, rows, detail=True) if rows else None


def _mean_levels(cell: Cell) -> Levels | None:
    found = [run.levels for run in cell.runs if run.levels and len(run.levels.accuracies) > 1]
    if len(found) < len(cell.runs):
        return None
    heights = [levels.mistake_heights for levels in found if levels.mistake_heights]
    return Levels(
        accuracies=np.mean([levels.accuracies for levels in found], 0).tolist(),
        mistake_heights=np.mean(heights, 0).tolist() if heights else [],
    )


def tables_of(section: Section) -> list[Table]:
    makers = (accuracy_table, auroc_table, difference_table, measures_table, levels_table)
    return [table for make in makers if (table := make(section))]


def notes_of(section: Section) -> list[str]:
    return list(dict.fromkeys(note for *_, cell in section.cells() for note in cell.runs[0].notes))


def record(section: Section, row: str, column: Column, cell: Cell) -> dict[str, Any]:
    """Everything about a cell, unrounded, for CSV and JSON."""
    run, found = cell.runs[0], cell.versus_baseline
    same = (
        "dataset",
        "trained_on",
        "split",
        "protocol",
        "ways",
        "shots",
        "queries",
        "episodes",
        "seed",
    )
    return {
        "label": run.label + row.removeprefix(without(run.label, section.shared)),
        "method": run.method,
        **{name: getattr(run, name) for name in same},
        "accuracy": cell.accuracy,
        "interval": cell.interval,
        "interval_is": cell.interval_meaning,
        "tried": run.tried,
        "train_seeds": len(cell.runs),
        "seed_sd": cell.seed_spread,
        "best": cell.best,
        "tied": cell.tied,
        "difference": found and found.mean,
        "difference_ci95": found and found.ci95,
        "p_holm": found and found.p,
        "published": run.published and run.published.accuracy,
        "unlike_published": run.published and ", ".join(run.published.differences),
        **{measure.name: cell.mean(measure.of) for measure in MEASURES},
        "backbone": run.settings.backbone.name,
        "image_size": run.image_size,
        "pretraining": run.pretraining,
        "budget": run.budget,
        "steps": sum(stage.steps for stage in run.stages),
        "transductive": run.transductive,
        "class_names": run.class_names,
        "episodes_hash": column.example.episodes_hash,
        "baseline": section.baseline,
        "older_data": section.outdated,
    }
