"""Brings what earlier releases stored up to today's format, in memory."""

import math
import re
from typing import Any

from fsz.settings.tables import Table, as_table, nested

_PUBLIC_DATASETS_OF_FORMAT_1 = (
    "glyphs",
    "omniglot",
    "mcfs-omniglot",
    "cifar100",
    "cifar-fs",
    "fc100",
    "cub",
    "mini-imagenet",
    "tiered-imagenet",
    "mcfs-imagenet",
)


def migrated_result(stored: Table, modified: float) -> Table:
    """The contents of a `result.json`, whose file has the time `modified`."""
    if stored["format_version"] > 1:
        return stored
    supervised = stored["protocol"] == "supervised"
    return stored | {
        "holds_out": "images" if supervised else "classes",
        "unit": "images" if supervised else "episodes",
        "data_key": None,
        "published": stored["published"] and stored["published"] | {"differences": _unlike(stored)},
        "finished": modified,
        "thumbnails": stored["dataset"] in _PUBLIC_DATASETS_OF_FORMAT_1,
        "settings": _settings(stored["config"]),
    }


def _unlike(stored: Table) -> list[str]:
    """Format 1 did not compare a run's procedure with the published one."""
    stages = " and ".join(f"'{stage['name']}'" for stage in stored["stages"]) or "none"
    return [f"an earlier release's {stored['budget']} budget, with the stages {stages}"]


def migrated_history(header: Table) -> Table:
    """The header of a `model.safetensors`."""
    if header["format_version"] > 1:
        return header
    config = {key: _value(v) for key, v in header["config"].items() if not _is_lost_default(v)}
    return header | {
        "format_version": 2,
        "holds_out": "images" if header["protocol"] == "supervised" else "classes",
        "settings": _settings(config),
        "preprocessing": header["preprocessing"] or {},
    }


def _is_lost_default(value: Any) -> bool:
    """Format 1 held Python's `repr` of a class or a function, and infinity."""
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, str) and bool(re.fullmatch(r"<(class|function|built-in) .*>", value))


def _value(value: Any) -> Any:
    """It held the `repr` of a path too."""
    path = isinstance(value, str) and re.fullmatch(r"(?:Posix|Windows)Path\('(.*)'\)", value)
    return path[1] if path else value


def _settings(config: Table) -> Table:
    """Format 1's dotted keys as nested records."""
    table = nested(config)

    def part(key: str) -> Table | None:
        options = as_table(table.get(key))
        name = options.pop("name", key)  # a wrapper or a transform is named by its key
        return None if name == "none" else {"name": name, "options": options}

    def stage(key: str) -> Table:
        head = as_table(table[key]).get("head")
        return {"learner": part(key), "head": head and {"name": head}}

    return {
        **{key: part(key) for key in ("backbone", "prototypes", "head", "adapter") if key in table},
        **{kind: [part(key) for key in table[kind]] for kind in ("transforms", "wrappers")},
        "stages": {key: stage(key) for key in table["stages"]},
    }
