"""Typed options, read from a part's own signature."""

import inspect
import json
import tomllib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from fsz.errors import InputError, encodable, unknown
from fsz.settings.tables import OBJECT, name_of

_CONFIG = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True)


@cache
def parameters_of(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target, eval_str=True).parameters
    return {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def checked(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or an error that names `key`."""
    try:
        # In a tuple, since pydantic takes no config for a bare dataclass.
        return TypeAdapter(tuple[annotation], config=_CONFIG).validate_python((value,))[0]
    except ValidationError as error:
        raise InputError(f"{key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def resolve_options(
    target: Callable[..., Any], given: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    """The given options of `target`, validated, and each other's default if JSON can hold it."""
    parameters = {name: p for name, p in parameters_of(target).items() if name != "context"}
    if strange := given.keys() - parameters.keys():
        known = [f"{prefix}.{name}" for name in parameters]
        raise unknown("option", f"{prefix}.{min(strange)}", known)
    options = {}
    for name, parameter in parameters.items():
        key = f"{prefix}.{name}"
        if name in given:
            refuse_lost_object(key, given[name])
            annotated = parameter.annotation is not parameter.empty
            options[name] = checked(key, given[name], parameter.annotation if annotated else Any)
        elif parameter.default is parameter.empty:
            raise InputError(f"{key} has no default. Pass --set {key}=VALUE.")
        elif has_json_form(parameter.default):
            options[name] = parameter.default
    return options


def refuse_lost_object(key: str, value: Any) -> None:
    if isinstance(value, str) and value.startswith(OBJECT):
        raise InputError(
            f"This model's {key} was passed from Python. Pass it again, as set={{'{key}': ...}}."
        )


def has_json_form(value: Any) -> bool:
    if isinstance(value, str | Path):
        return True
    if isinstance(value, Iterator):  # looking would use it up
        return False
    try:
        json.dumps(to_jsonable_python(value), allow_nan=False)
    except (ValueError, TypeError):
        return False
    return True


def as_json(value: Any) -> Any:
    """A path becomes text, a tuple a list, and an object that JSON cannot hold its type's name."""
    if isinstance(value, str | Path):
        return encodable(str(value))
    return to_jsonable_python(value) if has_json_form(value) else name_of(value)


def construct(target: Callable[..., Any], options: Mapping[str, Any], context: object) -> Any:
    """Call `target` with its options, and with `context` if it has a parameter of that name."""
    extra = {"context": context} if "context" in parameters_of(target) else {}
    return target(**options, **extra)


def split_assignments(texts: Iterable[str], option: str, example: str) -> dict[str, str]:
    """`KEY=VALUE` texts as a mapping."""
    values: dict[str, str] = {}
    for text in texts:
        key, equals, value = (piece.strip() for piece in text.partition("="))
        if not (key and equals):
            raise InputError(f"{option} takes KEY=VALUE, such as {example}, not '{text}'.")
        if key in values and typed_value(values[key]) != typed_value(value):
            raise InputError(f"{option} gives {key} two values. Keep one.")
        values[key] = value
    return values


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    typed = split_assignments(texts, "--set", "train.lr=0.001")
    return {key: typed_value(value) for key, value in typed.items()}


def typed_value(text: str) -> Any:
    """TOML, or else a plain string."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
