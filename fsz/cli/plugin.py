"""`fsz plugin new` and `fsz plugin check`."""

from typing import Annotated, Any

import typer

from fsz.cli.options import Command, for_api, with_run_options
from fsz.cli.output import line
from fsz.errors import InputError, unknown
from fsz.plugins.registry import Registry

app = typer.Typer(help="Write and check plugins.", no_args_is_help=True)

_SLOTS = {
    "backbones": "backbone",
    "prototypes": "prototypes",
    "heads": "head",
    "adapters": "adapter",
    "transforms": "transforms",
    "wrappers": "wrappers",
}


@app.command(cls=Command)
def new(name: Annotated[str, typer.Argument(help="The method's name, and its folder's.")]) -> None:
    """Write an installable plugin package in ./NAME."""
    from fsz.plugins.scaffold import new_plugin

    line(f"Wrote {new_plugin(name)}. Next:")
    line(f"  pip install -e ./{name}\n  fsz plugin check {name}\n  fsz run --method {name}")


@app.command(cls=Command)
@with_run_options("plugins", "set", "image_size")
def check(
    name: Annotated[
        str | None,
        typer.Argument(help="A method, a part or a plugin. Default: each --plugin file, or all."),
    ] = None,
    **options: Any,
) -> None:
    """Run the conformance checks. The exit status is 1 if any fails."""
    from fsz import testing

    options = for_api(options)
    registry = Registry(options.get("plugins", ()))
    files = {path.name for path in options.get("plugins", ())}
    plugins = [
        p
        for p in registry.plugins
        if (p.name in (name, f"fsz-{name}") if name else p.name in files or not files)
    ]
    problems = [f"{plugin.name}: {error}" for plugin in plugins for error in plugin.errors]
    subjects = _subjects(registry, name, {plugin.name for plugin in plugins})
    if not (subjects or problems):
        known = [*registry.names("methods"), *(n for kind in _SLOTS for n in registry.names(kind))]
        raise (
            unknown("method or part", name, known)
            if name
            else InputError("There is nothing to check.")
        )
    for problem in problems:
        line(f"FAIL {problem}", "red")
    for title, (method, parts) in subjects.items():
        try:
            found = testing.failures(method, **options | {"set": parts | options.get("set", {})})
        except InputError as error:
            found = {"building": str(error)}
        line(f"{'FAIL' if found else 'ok  '} {title}", "red" if found else "green")
        for check_name, advice in found.items():
            line(f"     {check_name}: {advice}")
        problems += found
    if problems:
        raise typer.Exit(1)


def _subjects(
    registry: Registry, name: str | None, plugins: set[str]
) -> dict[str, tuple[str, dict[str, Any]]]:
    """By title, each method to check and its overrides. A part is checked in the default one."""
    if name and any(name == m or name.startswith(m + "+") for m in registry.names("methods")):
        return {name: (name, {})}
    subjects: dict[str, tuple[str, dict[str, Any]]] = {}
    for kind in ("methods", *_SLOTS):
        for entry in registry.listing(kind):
            family = entry.name.endswith("/*")
            asked = name == entry.name or (family and (name or "").startswith(entry.name[:-1]))
            if kind == "methods" and entry.plugin in plugins:
                subjects[entry.name] = entry.name, {}
            elif asked or (entry.plugin in plugins and not family):
                part = name if asked else entry.name
                subjects[f"{kind}: {part}"] = registry.default("method"), {_SLOTS[kind]: part}
    return subjects
