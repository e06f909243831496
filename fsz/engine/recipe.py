"""From a registry row, a budget and overrides to a recipe in which every option has its value."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from fsz.errors import InputError, unknown
from fsz.options import checked, resolve_options
from fsz.provenance import source_digest
from fsz.registry import Registry
from fsz.request import RunOptions

Settings = dict[str, Any]
"""Values by dotted key: `head` is the head's name, and `head.top_k` one of its options."""

_SINGLE = {
    "backbone": "backbones",
    "prototypes": "prototypes",
    "head": "heads",
    "adapter": "adapters",
}
_LISTS = ("transforms", "wrappers", "stages")
_DEFAULTS: Settings = {"backbone": "conv4", "prototypes": "mean"}
_NOT_SETTINGS = ("summary", "citation", "published", "extends", "quick", "paper", "supervised")
_OBJECT = "object:"


@dataclass(frozen=True)
class Choice:
    """A part and its options. `key` is the prefix that addresses them."""

    key: str
    name: str
    target: Any
    options: dict[str, Any]

    @property
    def registered(self) -> bool:
        """False for an object that a Python caller passed, whose code cannot be identified."""
        return not self.name.startswith(_OBJECT)


@dataclass(frozen=True)
class Stage:
    learner: Choice
    head: Choice | None
    """Trained in place of the method's own."""


@dataclass(frozen=True)
class Recipe:
    method: str
    backbone: Choice
    head: Choice
    prototypes: Choice | None = None
    adapter: Choice | None = None
    transforms: tuple[Choice, ...] = ()
    wrappers: tuple[Choice, ...] = ()
    stages: tuple[Stage, ...] = ()
    dataset_options: dict[str, Any] = field(default_factory=dict)

    @property
    def parts(self) -> list[Choice]:
        single = (self.backbone, self.prototypes, self.head, self.adapter)
        return [*filter(None, single), *self.transforms, *self.wrappers]

    def of_stage(self, stage: Stage) -> "Recipe":
        """What one stage trains. Methods that agree on it share the trained weights."""
        if stage.head is None:
            return replace(self, stages=(stage,))
        return Recipe(
            self.method, self.backbone, stage.head, None, None, (), self.wrappers, (stage,)
        )

    def settings(self) -> Settings:
        learners = [stage.learner for stage in self.stages]
        settings: Settings = {"prototypes": "none"}
        for choice in (*self.parts, *learners):
            if choice not in (*self.transforms, *self.wrappers):
                settings[choice.key] = choice.name
            settings |= {f"{choice.key}.{name}": value for name, value in choice.options.items()}
        for name, choices in zip(_LISTS, (self.transforms, self.wrappers, learners), strict=True):
            settings[name] = [choice.key for choice in choices]
        return settings

    def identity(self) -> Any:
        """The options and the code of every part. None if some code cannot be identified."""
        stages = [choice for stage in self.stages for choice in (stage.learner, stage.head)]
        return identity([*self.parts, *filter(None, stages)])


def identity(choices: list[Choice]) -> Any:
    if not all(choice.registered for choice in choices):
        return None
    code = source_digest(choice.target for choice in choices)
    return [(choice.name, choice.options) for choice in choices], code


def method_row(registry: Registry, method: str) -> Mapping[str, Any]:
    """A method's own row. Empty for `NAME+WRAPPER`."""
    return registry.find("methods", method).target if method in registry.offers["methods"] else {}


def resolve_method(registry: Registry, options: RunOptions, ways: int, shots: int) -> Recipe:
    method = options.method or ""
    # A name may end in plus signs of its own, as baseline++ does.
    base, *added = [method] if method_row(registry, method) else re.split(r"\+(?=\w)", method)
    settings = dict(_DEFAULTS)
    for row in _lineage(registry, base):
        for layer in _layers(base, row, options):
            settings = _overlay(settings, layer)
    evaluated = {"$ways": ways, "$shots": shots}
    settings = {k: evaluated.get(v, v) if isinstance(v, str) else v for k, v in settings.items()}
    for wrapper in added:
        if wrapper in _names(settings, "wrappers"):
            raise InputError(f"{base} already has the wrapper '{wrapper}'. Leave out +{wrapper}.")
        settings["wrappers"] = [*_names(settings, "wrappers"), wrapper]
    return resolve_settings(registry, method, settings, options.overrides, options.steps)


def _lineage(registry: Registry, method: str) -> list[Mapping[str, Any]]:
    """The rows from the first ancestor down."""
    rows = [registry.find("methods", method).target]
    while parent := rows[0].get("extends"):
        row = registry.find("methods", str(parent)).target
        if any(row is other for other in rows):
            raise InputError(f"The method '{parent}' extends itself. Correct its registry.toml.")
        rows.insert(0, row)
    return rows


def _layers(method: str, row: Mapping[str, Any], options: RunOptions) -> Iterator[Settings]:
    def table(parent: Mapping[str, Any], name: str) -> Settings:
        return checked(f"methods.{method}.{name}", parent.get(name, {}), Settings)

    tables = [row, table(row, options.budget)]
    if options.protocol == "supervised":
        tables += [table(row, "supervised"), table(table(row, "supervised"), options.budget)]
    return ({k: v for k, v in each.items() if k not in _NOT_SETTINGS} for each in tables)


def flatten(table: Mapping[str, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in table.items():
        if isinstance(value, Mapping):
            settings |= flatten(value, f"{prefix}{key}.")
        else:
            settings[f"{prefix}{key}".removesuffix(".name")] = value
    return settings


def _overlay(settings: Settings, table: Mapping[str, Any]) -> Settings:
    """A part that is replaced takes its options with it."""
    layer = flatten(table)
    gone = {key for key, value in layer.items() if key in settings and settings[key] != value}
    for name in gone.intersection(_LISTS):
        gone |= set(_names(settings, name)) - set(_names(layer, name))
    return {k: v for k, v in settings.items() if k.partition(".")[0] not in gone} | layer


def _names(settings: Settings, key: str) -> list[str]:
    value = settings.get(key, [])
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip() not in ("", "none")]
    return checked(key, value, list[str])


def resolve_settings(
    registry: Registry,
    method: str,
    settings: Settings,
    overrides: Mapping[str, Any],
    steps: int | None = None,
) -> Recipe:
    if steps is not None:
        stages = _names(_overlay(settings, overrides), "stages")
        settings = settings | {f"{stage}.steps": steps for stage in stages}
    settings = _overlay(settings, overrides)
    lists = {name: _names(settings, name) for name in _LISTS}
    prefixes = [*_SINGLE, *(name for names in lists.values() for name in names), "dataset"]
    for key in settings:
        prefix, _, option = key.partition(".")
        # A row may hold options for a wrapper that only NAME+WRAPPER adds.
        dormant = prefix in registry.offers["wrappers"] and key not in flatten(overrides)
        absent = prefix in _SINGLE and option and settings.get(prefix, "none") == "none"
        if not (prefix in prefixes or key in _LISTS or dormant) or absent:
            known = [f"{each}.{option}" if option else each for each in prefixes if each != prefix]
            raise unknown("option", key, known if option else [*known, *_LISTS])
    for name in (*lists["transforms"], *lists["wrappers"]):
        if settings.get(name, True) not in (True, False):
            raise InputError(f"{name} is true or false. Its options are named {name}.OPTION.")

    def single(key: str) -> Choice | None:
        part = settings.get(key, "none")
        return None if part == "none" else _choose(registry, _SINGLE[key], key, part, settings)

    def several(kind: str) -> tuple[Choice, ...]:
        kept = (name for name in lists[kind] if settings.get(name, True))
        return tuple(_choose(registry, kind, name, name, settings) for name in kept)

    def stage(name: str) -> Stage:
        if name not in settings:
            raise InputError(f"The stage '{name}' has no learner. Set {name} to a learner's name.")
        learner = _choose(registry, "learners", name, settings[name], settings)
        own_head = learner.options.get("head")
        return Stage(learner, own_head and _choose(registry, "heads", "head", own_head, {}))

    backbone, head = single("backbone"), single("head")
    if not (backbone and head):
        raise InputError(f"The method '{method}' needs a backbone and a head. Name both.")
    return Recipe(
        *(method, backbone, head, single("prototypes"), single("adapter")),
        transforms=several("transforms"),
        wrappers=several("wrappers"),
        stages=tuple(map(stage, lists["stages"])),
        dataset_options=_below(settings, "dataset"),
    )


def _below(settings: Settings, prefix: str) -> Settings:
    return {k[len(prefix) + 1 :]: v for k, v in settings.items() if k.startswith(prefix + ".")}


def _choose(registry: Registry, kind: str, key: str, part: Any, settings: Settings) -> Choice:
    given = _below(settings, key)
    if isinstance(part, nn.Module):
        if given:
            raise InputError(f"The {key} is an object already built, and takes no options.")
        return Choice(key, _OBJECT + type(part).__name__, part, {})
    if isinstance(part, type):
        return Choice(key, _OBJECT + part.__name__, part, resolve_options(part, given, key))
    name = checked(key, part, str)
    if name.startswith(_OBJECT):
        raise InputError(f"This model's {key} was passed from Python. Pass it again as {key}=.")
    target = registry.load(kind, name)
    if "/" in name:
        given["variant"] = name.partition("/")[2]
    return Choice(key, name, target, resolve_options(target, given, key))
