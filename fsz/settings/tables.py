"""Settings as people write them: nested tables, as in `registry.toml`, or dotted keys.

A part is its name, or a table of its options with an optional `name`.
"""

from collections.abc import Mapping
from typing import Any

Table = dict[str, Any]
OBJECT = "object:"
"""Starts the name of something that was passed from Python, which no file can hold."""


def name_of(part: Any) -> Any:
    """A part's name, also where a Python caller gave its class or the object itself."""
    if part is None or isinstance(part, str | bool):
        return part
    return OBJECT + getattr(part, "__name__", type(part).__name__)


def as_table(part: Any) -> Table:
    if _is_table(part):
        return dict(part)
    return {} if part is None else {"name": part}


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def nested(table: Mapping[str, Any]) -> Table:
    """`{"head": "cosine", "head.scale": 2}` to `{"head": {"name": "cosine", "scale": 2}}`."""
    whole: Table = {}
    for key, value in table.items():
        first, dot, rest = key.partition(".")
        if dot:
            value = {rest: value}
        whole = overlay(whole, {first: nested(value) if _is_table(value) else value})
    return whole


def dotted(table: Mapping[str, Any], prefix: str = "") -> Table:
    """The reverse of `nested`."""
    flat: Table = {}
    for key, value in table.items():
        if _is_table(value):
            flat |= dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}".removesuffix(".name")] = value
    return flat


def overlay(base: Mapping[str, Any], layer: Mapping[str, Any]) -> Table:
    """`layer` wins. A part that it replaces takes its options with it."""
    merged = dict(base)
    for key, new in layer.items():
        old = merged.get(key)
        if old is None or new is None or not (_is_table(old) or _is_table(new)):
            merged[key] = new
            continue
        old, new = as_table(old), as_table(new)
        named = "name" in old and "name" in new
        replaced = named and name_of(old["name"]) != name_of(new["name"])
        merged[key] = new if replaced else overlay(old, new)
    return merged


def _is_table(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)
