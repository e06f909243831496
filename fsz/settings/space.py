"""The values that a search may give to each option."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from fsz.errors import InputError, flag
from fsz.settings.options import has_json_form, typed_value
from fsz.settings.records import NOT_PARTS
from fsz.settings.request import RunOptions

OF_THE_RUN = ("method", "steps", "image_size")
"""What can be searched besides the keys of `--set`."""
_ALSO_KEYS = ("backbone", "prototypes", "head")
_NUMBER = r"\s*([-+]?\d[\d_]*(?:\.\d+)?(?:e[-+]?\d+)?|[-+]?\.\d+)\s*"
_RANGE = re.compile(rf"{_NUMBER}\.\.(?!\.){_NUMBER}(?::\s*(log|linear)\s*)?", re.IGNORECASE)
_SPAN_OF_A_LOG_SCALE = 10


@dataclass(frozen=True)
class Range:
    """Both ends included. Of integers, if both ends are."""

    low: float
    high: float
    log: bool

    @property
    def whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)

    def __str__(self) -> str:
        return f"{self.low}..{self.high}:{'log' if self.log else 'linear'}"


Values = Range | list[Any]
Space = dict[str, Values]


def parse_space(search: Mapping[str, Any]) -> Space:
    """Each key has a list, or text: `A,B,C`, a TOML list, or `LOW..HIGH[:log|:linear]`."""
    if not search:
        raise InputError(
            "Name what to search, as in --search head.scale=0.1..10 or --search head=svm,ridge."
        )
    return {_key(key): _values(key, given) for key, given in search.items()}


def _key(typed: str) -> str:
    name = typed.removeprefix("--").replace("-", "_")
    if name in OF_THE_RUN:
        return name
    of_the_run = name in {option.name for option in fields(RunOptions)} and name not in _ALSO_KEYS
    if of_the_run or name.partition(".")[0] in NOT_PARTS:
        raise InputError(
            f"'{typed}' is not part of a method, so a search cannot choose it. Give it one value, "
            f"with {flag(name) if of_the_run else '--set'}."
        )
    return typed


def _values(key: str, given: Any) -> Values:
    if isinstance(given, str) and (found := _RANGE.fullmatch(given)):
        return _range(key, *found.groups())
    if isinstance(given, str):
        if re.search(r"\d\.\.+[\d.]|^[\d.]+:[\d.]+", given) and "/" not in given:
            raise InputError(
                f"Write the range of {key} as LOW..HIGH, perhaps with :log or :linear."
            )
        whole = typed_value(given.strip())
        pieces = [typed_value(piece.strip()) for piece in given.split(",") if piece.strip()]
        given = whole if isinstance(whole, list) else pieces
    if not (isinstance(given, Sequence) and given):
        raise InputError(f"{key} needs a list of values, or a range such as '0.1..10'.")
    if isinstance(given, tuple) and len(given) == 2 and all(isinstance(v, float) for v in given):
        raise InputError(
            f"{key}: {given} may be two values or a range. Write {list(given)}, or "
            f"'{given[0]}..{given[1]}'."
        )
    if any(value is None or not has_json_form(value) for value in given):
        raise InputError(f"{key}: a registry row holds only names, numbers, text and lists.")
    return list({repr(value): value for value in given}.values())


def _range(key: str, first: str, last: str, scale: str | None) -> Range:
    low, high = (
        int(end) if re.fullmatch(r"[-+\d_]+", end) else float(end) for end in (first, last)
    )
    if not (low < high and math.isfinite(high - low)):
        raise InputError(f"The range of {key} must rise, and is {first}..{last}.")
    if scale is None:
        return Range(low, high, log=0 < _SPAN_OF_A_LOG_SCALE * low <= high)
    if scale.lower() == "log" and low <= 0:
        raise InputError(f"A log scale needs a start above 0. Raise that of {key}, or use :linear.")
    return Range(low, high, log=scale.lower() == "log")


def ends_of(values: Values) -> list[Any]:
    """The values that stand for all, where each is checked."""
    return [values.low, values.high] if isinstance(values, Range) else values
