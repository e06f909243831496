"""Prints the cells of a comparison, for `fsz compare` and `fsz tune`."""

from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich.table import Table
from rich.text import Text

from fsz.cli.output import (
    console,
    errors,
    line,
    table,
)
from fsz.errors import FszError
from fsz.progress import plain
from fsz.settings.request import Interval

if TYPE_CHECKING:
    from fsz.api.comparing import Comparison, Job
    from fsz.report.tables import Table as ReportTable
    from fsz.report.tables import Text as ReportText


def end_with_problems(comparison: "Comparison") -> None:
    for reason in dict.fromkeys(filter(None, (job.impossible for job in comparison.jobs))):
        errors.print(plain(f"N/A: {reason}"), style="dim", soft_wrap=True)
    for job in comparison.failures:
        errors.print(
            plain(f"Failed: {job.label}, {_shape(job)}: {_cause(job)}"), style="red", soft_wrap=True
        )
    if comparison.failures:
        raise typer.Exit(1)


def _shape(job: "Job") -> str:
    sides = ((job.options.ways, "way"), (job.options.shots, "shot"))
    shape = (
        " ".join(f"{count}-{unit}" for count, unit in sides if count is not None)
        or "default episodes"
    )
    dataset, imbalance = job.options.dataset, job.options.imbalance
    if name := job.options.dataset_name or (dataset and Path(dataset).name):
        shape = f"{name}, {shape}"
    return f"{shape}, imbalance {imbalance:g}" if imbalance else shape


def _cause(job: "Job") -> str:
    return str(job.error) if isinstance(job.error, FszError) else repr(job.error)


def job_as_json(job: "Job") -> dict[str, Any]:
    if job.result:
        return {"status": "done", **job.result.model_dump(mode="json")}
    names = ("label", "ways", "shots", "imbalance", "train_seed")
    cell = {name: getattr(job.options, name) for name in names}
    cell["dataset"] = job.options.dataset and str(job.options.dataset)
    return {
        "status": "failed" if job.error else "N/A",
        **cell,
        "reason": job.impossible or _cause(job),
    }


def cells_so_far(comparison: "Comparison") -> Table:
    cells: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for job in comparison.jobs:
        text = "failed" if job.error else "N/A" if job.impossible else "…"
        if job.result:
            marked = job.result.marks and f" ({job.result.marks})"
            text = f"{job.result.accuracy:.2f} ± {job.result.interval[0]:.2f}{marked}"
        source = job.options.train_dataset
        cells[f"{job.label} (trained on {source})" if source else job.label][_shape(job)].append(
            text
        )
    shapes = dict.fromkeys(map(_shape, comparison.jobs))
    rows = ([label, *("\n".join(row[shape]) for shape in shapes)] for label, row in cells.items())
    return table(["Method", *shapes], rows)


def print_tables(comparison: "Comparison", interval: Interval) -> None:
    from fsz.report.contents import Contents
    from fsz.report.tables import notes_of, tables_of
    from fsz.results.comparison import arrange

    if len(comparison.results) < len(comparison.jobs):
        console.print(cells_so_far(comparison))
    if not comparison.results:
        return
    sections = arrange(comparison.results, outline=comparison.outline, interval=interval)
    for section in sections:
        for found in tables_of(section):
            if not found.detail:
                _print_table(f"{found.title} on {section.title}", found)
        for note in notes_of(section):
            line(note)
    # Last, since the end is what a terminal shows.
    if len(sections) > 1 and (opening := Contents("", sections, {}).opening):
        _print_table(opening.title, opening)


def _print_table(title: str, found: "ReportTable") -> None:
    def cell(text: "ReportText") -> Text:
        below = plain(text.below and f"\n{text.below}")
        return Text.assemble((plain(text.main), "bold" * text.bold), (below, "dim"))

    line(f"\n{title}", "bold")
    built = table(found.flat_header, ([cell(text) for text in row] for row in found.rows))
    longest_word = max(len(word) for row in found.rows for word in [*row[0].main.split(), ""])
    # The terminal's width is otherwise shared evenly, which breaks names inside their words.
    if len(found.header) > 4 and console.width >= longest_word + 9 * (len(found.header) - 1):
        built.columns[0].width = max(longest_word, len(found.header[0]))
    console.print(built)
    console.print(plain(found.caption), style="dim")
