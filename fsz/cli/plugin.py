"""`fsz plugin new` and `fsz plugin check`."""

from typing import Annotated, Any

import typer

from fsz.cli.options import for_api, with_run_options
from fsz.cli.output import line
from fsz.errors import InputError, unknown
from fsz.registry import Registry

app = typer.Typer(help="Write and check plugins.", no_args_is_help=True)

# A part is checked in the plainest method that can hold it.
_HOST = "protonet"
_SLOTS = {
    "backbones": "backbone",
    "prototypes": "prototypes",
    "heads": "head",
    "adapters": "adapter",
    "transforms": "transforms",
    "wrappers": "wrappers",
}


@app.command()
def new(name: Annotated[str, typer.Argument(help="The method's name, and its folder's.")]) -> None:
    """Write an installable plugin package in ./NAME."""
    from fsz.scaffold import new_plugin

    line(f"Wrote {new_plugin(name)}. Next:")
    line(f"  pip install -e ./{name}\n  fsz plugin check {name}\n  fsz run --method {name}")


@app.command()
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
    """By title, each method to check and its overrides."""
    if name and any(name == m or name.startswith(m + "+") for m in registry.names("methods")):
        return {name: (name, {})}
    subjects: dict[str, tuple[str, dict[str, Any]]] = {}
    for kind in ("methods", *_SLOTS):
        for offer in registry.listing(kind):
            family = offer.name.endswith("/*")
            asked = name == offer.name or (family and (name or "").startswith(offer.name[:-1]))
            if kind == "methods" and offer.plugin in plugins:
                subjects[offer.name] = offer.name, {}
            elif asked or (offer.plugin in plugins and not family):
                part = name if asked else offer.name
                subjects[f"{kind}: {part}"] = _HOST, {_SLOTS[kind]: part}
    return subjects
