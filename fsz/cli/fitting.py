"""`fsz fit`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fsz
from fsz.cli.options import Overwrite, for_api, with_run_options
from fsz.cli.output import AsJson, console, line, print_json, stdout_kept_clean, table
from fsz.errors import InputError
from fsz.settings.request import MODEL_OPTIONS

if TYPE_CHECKING:
    from fsz.results.assessment import Assessment

_MOST_ROWS = 15


@with_run_options(*MODEL_OPTIONS)
def fit(
    support: Annotated[
        Path | None, typer.Argument(help="Labelled photos: a folder, an archive or a table.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The directory to save the classifier in.")
    ] = None,
    test: Annotated[
        Path | None, typer.Option(help="Other labelled photos, to score it on.")
    ] = None,
    model: Annotated[
        Path | None, typer.Option(help="A saved classifier to add the photos to, or to test.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(help="A class or a photo to take from --model. Repeatable.")
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a page that shows the photos.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Make a classifier from a few photos of each class, and say how good it is."""
    if not (out or model):
        raise InputError("Name a directory for the classifier, as in `fsz fit photos --out model`.")
    fsz.tune_allocator()
    with stdout_kept_clean():
        found = fsz.fit(
            support,
            out,
            test=test,
            model=model,
            remove=remove or (),
            html=html,
            overwrite=overwrite,
            progress=True,
            **for_api(options),
        )
    if as_json:
        print_json(found.model_dump(mode="json"))
        return
    _print_tables(found)
    for sentence in found.summary():
        line(sentence, "bold" if sentence.startswith(("Accuracy", "Estimate")) else None)
    if html:
        line(f"Wrote {html}, which holds small copies of your photos.", "dim")
    if found.model:
        line(f"Saved. Next: fsz predict --model {shlex.quote(str(found.model))} IMAGES", "dim")


def _print_tables(found: "Assessment") -> None:
    from fsz.report.fit_tables import class_table, confusion_table, coverage_table, fallback_table

    for make in (class_table, confusion_table, coverage_table, fallback_table):
        title, header, rows = make(found)
        if rows:
            line(title, "bold")
            console.print(table(header, rows[:_MOST_ROWS]))
            _end_a_list(len(rows))
    if found.suspects:
        line(found.suspects_title, "bold")
        for suspect in found.suspects[:_MOST_ROWS]:  # not a table, which would break the paths
            line(f"{suspect.path} {suspect.verdict}")
        _end_a_list(len(found.suspects))


def _end_a_list(length: int) -> None:
    if length > _MOST_ROWS:
        line(f"… and {length - _MOST_ROWS:,} more, which --json and --html give.", "dim")
    line("")
