"""From a search's choice of values to a run's options, and to a row of `registry.toml`."""

from dataclasses import replace
from typing import Any

from fsz.errors import InputError
from fsz.model.loading import ModelLoader
from fsz.model.recipe import INHERITED, split_method
from fsz.plugins.registry import Registry
from fsz.search.proposals import Choice
from fsz.settings.options import as_json, has_json_form
from fsz.settings.records import NOT_PARTS, Settings
from fsz.settings.request import RunOptions
from fsz.settings.space import OF_THE_RUN, Range, Space, ends_of
from fsz.settings.tables import Table, as_table, dotted, nested, overlay


def with_choice(cell: RunOptions, choice: Choice) -> RunOptions:
    own = {key: value for key, value in choice.items() if key in OF_THE_RUN}
    keys = {key: value for key, value in choice.items() if key not in OF_THE_RUN}
    changes = overlay(nested(cell.set or {}), nested(keys))
    return RunOptions.parse(vars(cell) | own | {"set": changes, "label": None})


def checked_space(space: Space, cell: RunOptions, registry: Registry) -> Space:
    """Refuses a value that its option cannot take. For a float, `1..10` has floats."""
    fixed = dotted(cell.overrides) | {n: getattr(cell, n) for n in OF_THE_RUN}
    if twice := [key for key in space if fixed.get(key) is not None]:
        raise InputError(f"{twice[0]} is searched, and has a fixed value too. Keep one of the two.")
    if any(value is None or not has_json_form(value) for value in dotted(cell.overrides).values()):
        raise InputError(
            "A registry row cannot hold a Python object. Name the part in a plugin file, and pass "
            "that as plugins=[...]."
        )
    first = {key: ends_of(values)[0] for key, values in space.items()}
    settled = dict(space)
    for key, values in space.items():
        for value in ends_of(values):
            config = _config(with_choice(cell, first | {key: value}), registry)
        if isinstance(values, Range) and isinstance(config.get(key), float):
            settled[key] = replace(values, low=float(values.low), high=float(values.high))
    return settled


def defaults_within(space: Space, cell: RunOptions, registry: Registry) -> Choice | None:
    """The method's own values, if the space has them all."""
    try:
        config = _config(cell, registry)
    except InputError:  # only the search makes it a method
        return None
    found = {}
    for key, values in space.items():
        own = config.get(key)
        if isinstance(values, Range):
            if isinstance(own, int | float) and values.low <= own <= values.high:
                found[key] = own if values.whole else float(own)
        elif own in values:
            found[key] = values[values.index(own)]
    return found if found.keys() == space.keys() else None


def _settings(options: RunOptions, registry: Registry) -> Settings:
    """On any machine, also where only Ray's workers have the run's device."""
    return ModelLoader.of(replace(options, device="cpu"), registry).settings


def _config(options: RunOptions, registry: Registry) -> Table:
    return _settings(options, registry).stored().config()


def row_of(options: RunOptions, registry: Registry) -> Table:
    """A row that is, with no option, the method that these options make."""
    base, *added = split_method(registry, options.method or "")
    settings = _settings(options, registry)
    changes = {key: value for key, value in options.overrides.items() if key not in NOT_PARTS}
    if added and "wrappers" not in changes:
        switched_off = [key for key, value in changes.items() if value is False]
        changes["wrappers"] = [*(wrapper.name for wrapper in settings.wrappers), *switched_off]
    for stage in settings.stages if options.steps is not None else ():
        changes[stage] = {"steps": options.steps} | as_table(changes.get(stage))
    if options.image_size:
        changes["image_size"] = options.image_size
    varies_by_dataset = "on" in registry.find("methods", base).target
    return as_json({"extends": base} | ({"on": INHERITED} if varies_by_dataset else {}) | changes)


def without_the_method(cell: RunOptions, name: str) -> RunOptions:
    """The same run, of the row `name`."""
    kept = {key: value for key, value in nested(cell.set or {}).items() if key in NOT_PARTS}
    unset: dict[str, Any] = dict.fromkeys(("backbone", "prototypes", "head", "steps"))
    return replace(cell, method=name, label=name, set=kept, **unset)
