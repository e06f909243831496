"""From a registry row, a budget and overrides to settings in which every option has its value."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from fsz.errors import InputError, flag, unknown
from fsz.model.parts import Part
from fsz.plugins.registry import Registry
from fsz.results.result import Tuned
from fsz.settings.options import checked, refuse_lost_object, resolve_options
from fsz.settings.records import NOT_PARTS, PartSettings, Settings, StageSettings
from fsz.settings.request import DEFAULT_SHOTS, DEFAULT_WAYS, RunOptions
from fsz.settings.tables import Table, as_table, dotted, name_of, nested, overlay

_KIND_OF_SINGLE = {
    "backbone": "backbones",
    "prototypes": "prototypes",
    "head": "heads",
    "adapter": "adapters",
}
_LISTS = ("transforms", "wrappers", "stages")
_ABOUT_THE_ROW = ("summary", "citation", "published", "measured", "search", "extends")
_NOT_SETTINGS = (*_ABOUT_THE_ROW, "quick", "paper", "on")
INHERITED = "inherited"
"""As a row's `on`: it starts from what its parent is on each dataset."""
_SCHEDULE_OF, _IMAGE_SIZE = "schedule_of", "image_size"


def method_settings(
    registry: Registry, options: RunOptions, added: Table | None = None
) -> Settings:
    """Lay over each other: the defaults, each row of the method's lineage, and the overrides.

    `added` is a wrapper with its options, for a method that has neither it nor an adapter.
    """
    base, *added_wrappers = split_method(registry, options.method or "")
    table = _filled_in(method_table(registry, base, options), options)
    table = {key: value for key, value in table.items() if key not in (_SCHEDULE_OF, _IMAGE_SIZE)}
    for wrapper in added_wrappers:
        if wrapper in names_in(table, "wrappers"):
            raise InputError(f"{base} already has the wrapper '{wrapper}'. Leave out +{wrapper}.")
        table["wrappers"] = [*names_in(table, "wrappers"), wrapper]

    overrides = options.overrides
    table = _laid_over(_with_wrapper(table, added), overrides)
    if options.steps is not None:
        for stage in names_in(table, "stages"):
            if stage in table and "steps" not in as_table(overrides.get(stage)):
                table = overlay(table, {stage: {"steps": options.steps}})
    return _Resolver(registry, table, overrides).settings()


def schedule_of(registry: Registry, options: RunOptions) -> str | None:
    """Whose training schedule the method's rows name under these options."""
    base = split_method(registry, options.method or "")[0]
    return method_table(registry, base, options).get(_SCHEDULE_OF)


def image_size_of(registry: Registry, options: RunOptions) -> int | None:
    """The size that the method's rows ask for, if any."""
    base = split_method(registry, options.method or "")[0]
    size = method_table(registry, base, options).get(_IMAGE_SIZE)
    return RunOptions.parse({"image_size": size}).image_size


def tuning_of(registry: Registry, method: str) -> Tuned | None:
    """The searches that chose the options of a method, and of those that it extends."""
    rows = _lineage(registry, split_method(registry, method)[0])
    tables = [row["search"] for row in rows if "search" in row]
    searches = checked(f"methods.{method}.search", tables, list[Tuned])
    return Tuned.joined(searches) if searches else None


def method_table(registry: Registry, method: str, options: RunOptions) -> Table:
    table = {key: registry.default(key) for key in ("backbone", "prototypes")}
    for layer in _all_layers(registry, method, options):
        table = _laid_over(table, layer)
        if _SCHEDULE_OF not in layer and layer.keys() & {"stages", *names_in(table, "stages")}:
            table.pop(_SCHEDULE_OF, None)  # the schedule is no longer the one that was named
    return table


def _all_layers(registry: Registry, method: str, options: RunOptions) -> list[Table]:
    rows = _lineage(registry, method)
    if len(rows) > 1 and rows[-1].get("on") == INHERITED:
        inherited = _all_layers(registry, rows[-1]["extends"], options)
        return inherited + _layers(registry, method, rows[-1], options)
    layers = [layer for row in rows for layer in _layers(registry, method, row, options)]
    return [*layers, _for_the_dataset(registry, method, options)]


def restored_settings(
    registry: Registry, stored: Settings, overrides: Table, added: Table | None = None
) -> Settings:
    """A checkpoint's parts, without the stages: their learners need not be installed."""
    table = stored.model_copy(update={"stages": {}}).table()
    table = _laid_over(_with_wrapper(table, added), overrides)
    settings = _Resolver(registry, table, overrides, stored).settings()
    return settings.model_copy(update={"precision": stored.precision})


def _with_wrapper(table: Table, wrapper: Table | None) -> Table:
    names = names_in(table, "wrappers")
    adapts = as_table(table.get("adapter")).get("name", "none") != "none"
    if not wrapper or adapts or wrapper["name"] in names:
        return table
    options = {key: value for key, value in wrapper.items() if key != "name"}
    return table | {"wrappers": [*names, wrapper["name"]], wrapper["name"]: options}


def split_method(registry: Registry, method: str) -> list[str]:
    """`NAME+WRAPPER` in pieces. A name may end in plus signs of its own."""
    return [method] if method in registry.names("methods") else re.split(r"\+(?=\w)", method)


def _lineage(registry: Registry, method: str) -> list[Table]:
    """The rows from the first ancestor down."""
    rows = [registry.find("methods", method).target]
    while parent := rows[0].get("extends"):
        row = registry.find("methods", str(parent)).target
        if any(row is other for other in rows):
            raise InputError(f"The method '{parent}' extends itself. Correct its registry.toml.")
        rows.insert(0, row)
    return rows


def _layers(registry: Registry, method: str, row: Table, options: RunOptions) -> list[Table]:
    """The row, its table for the budget, its table for the protocol, and that one's budget."""

    def below(parent: Table, name: str) -> Table:
        return checked(f"methods.{method}.{name}", parent.get(name, {}), Table)

    protocol = registry.default("protocol")
    if options.protocol and not options.crosses_domains:
        protocol = options.protocol
    stages = names_in(row, "stages")  # a stage may bear a protocol's name
    protocols = [name for name in registry.names("protocols") if name not in stages]
    layers = [row, below(row, options.budget)]
    if protocol in protocols:
        layers += [below(row, protocol), below(below(row, protocol), options.budget)]
    skipped = (*_NOT_SETTINGS, *protocols)
    return [nested({k: v for k, v in layer.items() if k not in skipped}) for layer in layers]


def _for_the_dataset(registry: Registry, method: str, options: RunOptions) -> Table:
    """The row's table `on.DATASET.BUDGET`, for the usual training."""
    dataset = options.train_dataset if options.crosses_domains else options.dataset
    if dataset is None:
        dataset = registry.default("dataset")
    if not (isinstance(dataset, str) and trains_as_usual(registry, options)):
        return {}
    tables = registry.find("methods", method).target.get("on", {})
    tables = checked(f"methods.{method}.on", tables, dict[str, dict[str, Table]])
    return nested(tables.get(dataset, {}).get(options.budget, {}))


def trains_as_usual(registry: Registry, options: RunOptions) -> bool:
    """Whether a model trains as under the default protocol, whichever one tests it."""
    if options.crosses_domains or options.protocol in (None, registry.default("protocol")):
        return True
    return registry.load("protocols", options.protocol or "").training == "usual"


def _laid_over(table: Table, layer: Table) -> Table:
    """What leaves a list takes its options with it."""
    gone: set[str] = set()
    for key in _LISTS:
        if key in layer:
            gone |= set(names_in(table, key)) - set(names_in(layer, key))
    return overlay({key: value for key, value in table.items() if key not in gone}, layer)


def _filled_in(value: Any, options: RunOptions) -> Any:
    """With the evaluation's numbers for `$ways` and `$shots`."""
    if isinstance(value, dict):
        return {key: _filled_in(item, options) for key, item in value.items()}
    if value == "$ways":
        return options.ways or DEFAULT_WAYS
    if value == "$shots":
        return options.shots or DEFAULT_SHOTS  # training needs shots, even to test on none
    return value


def names_in(table: Mapping[str, Any], key: str) -> list[str]:
    value = table.get(key, [])
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",") if name.strip() not in ("", "none")]
    return checked(key, value, list[str])


@dataclass(frozen=True)
class _Resolver:
    """Loads each part that a table names, and checks its options."""

    registry: Registry
    table: Table
    overrides: Table
    stored: Settings | None = None
    """The checkpoint's, if the table came from one."""

    def settings(self) -> Settings:
        self._refuse_unknown_keys()
        backbone, head = self._single("backbone"), self._single("head")
        if not (backbone and head):
            raise InputError("A method needs a backbone and a head. Name both.")
        return Settings(
            backbone=backbone,
            head=head,
            prototypes=self._single("prototypes"),
            adapter=self._single("adapter"),
            transforms=self._listed("transforms"),
            wrappers=self._listed("wrappers"),
            stages={name: self._stage(name) for name in names_in(self.table, "stages")},
            dataset=as_table(self.table.get("dataset")),
            train_dataset=as_table(self.table.get("train_dataset")),
            protocol=as_table(self.table.get("protocol")),
        )

    def _refuse_unknown_keys(self) -> None:
        members = [name for key in _LISTS for name in names_in(self.table, key)]
        known = [*_KIND_OF_SINGLE, *members, *NOT_PARTS]
        for key, value in self.table.items():
            options = [name for name in as_table(value) if name != "name"]
            # A row may hold options for a wrapper that only NAME+WRAPPER adds.
            dormant = key in self.registry.names("wrappers") and key not in self.overrides
            absent = key in _KIND_OF_SINGLE and as_table(value).get("name", "none") == "none"
            if dormant or key in _LISTS or (key in known and not (absent and options)):
                continue
            others = [name for name in known if name != key]
            if not options:
                raise unknown("option", key, [*others, *_LISTS])
            raise unknown("option", f"{key}.{options[0]}", [f"{o}.{options[0]}" for o in others])
        for key in NOT_PARTS:
            if key in dotted(self.table):
                raise InputError(f"--set takes {key}.OPTION. Name it with {flag(key)}.")

    def _single(self, key: str) -> PartSettings | None:
        table = as_table(self.table.get(key))
        if table.get("name", "none") == "none":
            return None
        if key == "backbone" and len(names := self._joined_names(table["name"])) > 1:
            return self._joined(names, table)
        return self._part(_KIND_OF_SINGLE[key], key, table)

    def _joined_names(self, name: Any) -> list[str]:
        """A plus sign that no backbone's name follows belongs to a path."""
        if not isinstance(name, str):
            return []
        known = self.registry.names("backbones")
        if name in known:
            return [name]
        starts = "|".join(re.escape(each.removesuffix("*")) for each in known)
        return re.split(rf"\+(?={starts})", name)

    def _joined(self, names: list[str], table: Table) -> PartSettings:
        """Each member takes the options that bear its number, and those that bear none."""
        numbers = [str(place + 1) for place in range(len(names))]
        shared = {key: value for key, value in table.items() if key not in numbers}
        members = []
        for number, name in zip(numbers, names, strict=True):
            own = shared | as_table(table.get(number)) | {"name": name}
            members.append(self._part("backbones", f"backbone.{number}", own))
        return PartSettings(name=table["name"], members=tuple(members))

    def _listed(self, kind: str) -> tuple[PartSettings, ...]:
        parts = []
        for name in names_in(self.table, kind):
            table = as_table(self.table.get(name))
            switched_on = table.get("name", True)
            if switched_on not in (True, False):
                raise InputError(f"{name} is true or false. Its options are named {name}.OPTION.")
            if switched_on:
                parts.append(self._part(kind, name, table | {"name": name}))
        return tuple(parts)

    def _stage(self, name: str) -> StageSettings:
        table = as_table(self.table.get(name))
        if "name" not in table:
            raise InputError(f"The stage '{name}' has no learner. Set {name} to a learner's name.")
        head_table, head = as_table(table.pop("head", None)), None
        default_head = self._part("learners", name, table).options.get("head")
        head_table.setdefault("name", default_head or "none")
        if head_table["name"] != "none":
            head = self._part("heads", f"{name}.head", head_table)
        elif len(head_table) > 1:
            raise InputError(f"The stage '{name}' trains the method's head. Set head.OPTION.")
        learner = self._part("learners", name, table | {"head": head and head.name})
        return StageSettings(learner=learner, head=head)

    def _part(self, kind: str, key: str, table: Table) -> PartSettings:
        given = dict(table)
        part = given.pop("name")
        if isinstance(part, nn.Module):
            if given:
                raise InputError(f"The {key} is an object already built, and takes no options.")
            return PartSettings(name=name_of(part), target=part)
        if isinstance(part, type):
            name, target = name_of(part), part
        else:
            name = checked(key, part, str)
            refuse_lost_object(key, name)
            target = self.registry.load(kind, name)
            if "/" in name:
                given["variant"] = name.partition("/")[2]
        earlier = self.stored and self.stored.parts().get(key)
        if earlier and earlier.name == name:
            given = {**getattr(target, "former_defaults", {}), **given}
        options = resolve_options(target, given, key)
        if isinstance(target, type) and issubclass(target, Part):
            options |= target.pinned_options(**options)
        return PartSettings(name=name, options=options, target=target)
