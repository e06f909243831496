"""`fsz data info`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

import fsz
from fsz import progress
from fsz.cli.options import Command, Overwrite, for_api, with_run_options
from fsz.cli.output import AsJson, console, line, print_json, stdout_kept_clean, table
from fsz.errors import listed

app = typer.Typer(help="Inspect datasets.", no_args_is_help=True)
_FAMILIES_SHOWN = 20


@app.command(cls=Command)
@with_run_options("data_dir", "classes", "image_size", "set", "plugins")
def info(
    name: Annotated[str, typer.Argument(help="A dataset's name, or a folder, archive or table.")],
    contact_sheet: Annotated[
        Path | None, typer.Option(help="Write sample images to this PNG.")
    ] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Show a dataset's classes, hierarchy, counts, largest episodes and problems."""
    with stdout_kept_clean(), progress.showing():
        found = fsz.data_info(name, contact_sheet, overwrite, **for_api(options))
    if as_json:
        print_json(found)
        return
    line(f"{found['name']}: {found['images']:,} images, read at {found['image_size']} px", "bold")
    rows = [
        (
            *(split, of["classes"], of["coarse_classes"], f"{of['images']:,}"),
            f"{of['largest_ways']} ways, {of['largest_shots_plus_queries']} shots + queries",
        )
        for split, of in found["splits"].items()
    ]
    console.print(table(("Split", "Classes", "Coarse", "Images", "Largest episode"), rows))
    line("")
    families = defaultdict(list)
    for each in found["classes"]:
        families[each["coarse"] or "Classes"].append(f"{each['name']} ({each['images']})")
    for coarse, members in list(families.items())[:_FAMILIES_SHOWN]:
        line(f"{coarse}: {listed(members, max(2, 30 // len(families)))}")
    if len(families) > _FAMILIES_SHOWN:
        line(f"and {len(families) - _FAMILIES_SHOWN} more coarse classes; --json lists all.")
    for note in found["notes"]:
        line(note)
    for problem in found["problems"]:
        line(problem, "yellow")
    if not found["problems"]:
        line("No problems found.")
