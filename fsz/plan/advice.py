"""Tries the remedies that an error offers, so that its advice works when it is followed."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fsz.errors import FszError, InputError, Remedy
from fsz.settings.request import RunOptions
from fsz.settings.tables import nested, overlay

Attempt = Callable[[RunOptions], object]
_LONGEST_CHAIN = 3


def working_remedies(error: InputError, options: RunOptions, attempt: Attempt) -> list[Remedy]:
    """`attempt` raises for options that would be refused."""
    completed = (_completed(remedy, options, attempt, _LONGEST_CHAIN) for remedy in error.remedies)
    return list({str(remedy): remedy for remedy in completed if remedy}.values())


def _completed(remedy: Remedy, options: RunOptions, attempt: Attempt, links: int) -> Remedy | None:
    """The remedy, with the first that works for each refusal that it would run into."""
    changes = {name: new for name, new in remedy.changes.items() if _changes(options, name, new)}
    if not changes:
        return None
    try:
        attempt(_changed(options, changes))
    except FszError as error:
        for further in getattr(error, "remedies", []) if links > 1 else []:
            both = Remedy(_joined(changes, further.changes), further.purpose or remedy.purpose)
            if found := _completed(both, options, attempt, links - 1):
                return found
        return None
    return Remedy(changes, remedy.purpose)


def _changes(options: RunOptions, name: str, new: Any) -> bool:
    old = getattr(options, name)
    return old not in (getattr(RunOptions, name), {}) if new is None else old != new


def _joined(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    both = first | second
    if first.get("set") and second.get("set"):
        both["set"] = first["set"] | second["set"]
    return both


def _changed(options: RunOptions, changes: dict[str, Any]) -> RunOptions:
    values = {n: getattr(RunOptions, n) if new is None else new for n, new in changes.items()}
    if values.get("set"):
        values["set"] = overlay(nested(options.set or {}), nested(values["set"]))
    return replace(options, **values)
