"""`fsz list`."""

from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fsz.cli.options import with_run_options
from fsz.cli.output import AsJson, console, errors, line, print_json, stdout_kept_clean, table
from fsz.errors import InputError, unknown
from fsz.plugins.hookspecs import KINDS, Entry
from fsz.plugins.registry import LISTS, Plugin, Registry
from fsz.progress import plain

_CHOICES = (*LISTS, "plugins")


@with_run_options("plugins")
def list_entries(
    kind: Annotated[str, typer.Argument(help=f"One of: {', '.join(_CHOICES)}.")] = "methods",
    as_json: AsJson = False,
    **options: list[Path] | None,
) -> None:
    """List methods, parts, datasets or plugins."""
    if kind not in _CHOICES:
        raise unknown("list", kind, _CHOICES)
    with stdout_kept_clean():
        registry = Registry(options["plugins"] or ())
        if kind == "plugins":
            rows = [_describe(plugin, registry) for plugin in registry.plugins]
        elif kind == "methods":
            rows = [_with_figures(entry) for entry in registry.listing(kind)]
        else:
            rows = [_row(entry) for entry in registry.listing(kind)]
    if as_json:
        print_json(rows)
    elif kind == "plugins":
        cells = ((r["name"], r["version"], r["summary"], "\n".join(r["errors"])) for r in rows)
        console.print(table(("Plugin", "Version", "Offers", "Errors"), cells))
    elif kind == "methods":
        _print_methods(rows)
    else:
        console.print(table(("Name", "Summary", "Plugin"), (list(row.values()) for row in rows)))
    if kind != "plugins":
        broken = [f"{p.name} is broken: {error}" for p in registry.plugins for error in p.errors]
        for problem in (*broken, *registry.conflicts().values()):
            errors.print(plain(problem), style="yellow", soft_wrap=True)


def _row(entry: Entry) -> dict[str, Any]:
    return {"name": entry.name, "summary": entry.summary, "plugin": entry.plugin}


def _with_figures(method: Entry) -> dict[str, Any]:
    measured = method.target.get("measured")
    tables = measured.items() if isinstance(measured, dict) else ()
    figures = {name: each for name, each in tables if isinstance(each, dict)}
    return _row(method) | {"measured": figures}


def _print_methods(rows: list[dict[str, Any]]) -> None:
    shapes: dict[str, dict[str, Any]] = defaultdict(dict)
    for row in rows:
        for dataset, figures in row["measured"].items():
            shapes[dataset] |= figures

    def cell(row: dict[str, Any], dataset: str) -> str:
        figures = row["measured"].get(dataset)
        return " / ".join(str(figures.get(s, "–")) for s in shapes[dataset]) if figures else ""

    titles = [f"{dataset}\n{' / '.join(shapes[dataset])}" for dataset in shapes]
    cells = ([r["name"], r["summary"], *(cell(r, d) for d in shapes), r["plugin"]] for r in rows)
    console.print(table(("Name", "Summary", *titles, "Plugin"), cells))
    if shapes:
        line("Test accuracy in percent, on the default budget. 5w1s is 5 ways and 1 shot.", "dim")


def _describe(plugin: Plugin, registry: Registry) -> dict[str, Any]:
    """This imports the plugin's parts, to find those that cannot load."""
    parts = {
        kind: [e.name for e in registry.listing(kind) if e.plugin == plugin.name] for kind in LISTS
    }
    parts = {kind: names for kind, names in parts.items() if names}
    problems = list(plugin.errors)
    for kind, names in parts.items():
        for name in names:
            try:
                registry.load(kind, name) if kind in KINDS else registry.find(kind, name)
            except InputError as error:
                problems.append(str(error))
    return {
        "name": plugin.name,
        "summary": "\n".join(f"{kind}: {', '.join(names)}" for kind, names in parts.items()),
        "plugin": plugin.name,
        "version": plugin.version,
        "parts": parts,
        "errors": problems,
    }
