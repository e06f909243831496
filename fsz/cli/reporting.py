"""`fsz report`."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

import fsz
from fsz.cli.options import Baseline, IntervalOption, Overwrite, Title, for_api, with_run_options
from fsz.cli.output import line
from fsz.errors import InputError


@with_run_options("plugins", "thumbnails")
def report(
    runs: Annotated[list[Path], typer.Argument(help="Directories with runs anywhere below them.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .html, .md, .tex or .csv file.")
    ],
    table: Annotated[
        bool, typer.Option("--table", help="Only the table of methods by datasets, to paste.")
    ] = False,
    interval: IntervalOption = "cautious",
    latex: Annotated[
        list[str] | None,
        typer.Option(help="NAME=LATEX: write a row's or a dataset's name so. Repeatable."),
    ] = None,
    baseline: Baseline = None,
    title: Title = None,
    overwrite: Overwrite = False,
    **options: Any,
) -> None:
    """Build a report from stored runs, with no training and no data."""
    path = fsz.write_report(
        runs,
        output,
        table=table,
        interval=interval,
        latex=dict(map(_name_and_latex, latex or ())),
        baseline=baseline,
        title=title,
        overwrite=overwrite,
        **for_api(options),
    )
    line(f"Wrote {path}")


def _name_and_latex(text: str) -> tuple[str, str]:
    """A name has equals signs of its own between brackets."""
    if not (found := re.fullmatch(r"((?:\[.*?\](?=[ =])|[^=])+)=(.*)", text, re.DOTALL)):
        raise InputError(
            f"--latex takes NAME=LATEX, such as 'mine=\\textsc{{Mine}}', not '{text}'."
        )
    return found[1].strip(), found[2].strip()
