"""Typed options, read from a part's own signature."""

import inspect
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from fsz.errors import InputError, unknown

_CONFIG = ConfigDict(allow_inf_nan=False, arbitrary_types_allowed=True, coerce_numbers_to_str=True)


@cache
def _parameters(target: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(target, eval_str=True).parameters
    return {n: p for n, p in parameters.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}


def checked(key: str, value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or an error that names `key`."""
    try:
        return TypeAdapter(annotation, config=_CONFIG).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{key} cannot be {value!r}. {error.errors()[0]['msg']}.") from None


def resolve_options(
    target: Callable[..., Any], given: Mapping[str, Any], prefix: str
) -> dict[str, Any]:
    """Every option of `target`: the given ones, validated, and the defaults of the others."""
    parameters = {name: p for name, p in _parameters(target).items() if name != "context"}
    for name in given.keys() - parameters.keys():
        raise unknown("option", f"{prefix}.{name}", [f"{prefix}.{known}" for known in parameters])
    options = {}
    for name, parameter in parameters.items():
        if name in given:
            annotation = parameter.annotation
            annotation = Any if annotation is parameter.empty else annotation
            options[name] = checked(f"{prefix}.{name}", given[name], annotation)
        elif parameter.default is parameter.empty:
            raise InputError(f"{prefix}.{name} has no default. Pass --set {prefix}.{name}=VALUE.")
        else:
            options[name] = parameter.default
    return options


def construct(target: Callable[..., Any], options: Mapping[str, Any], context: object) -> Any:
    """Call `target` with its options, and with `context` if it has a parameter of that name."""
    extra = {"context": context} if "context" in _parameters(target) else {}
    return target(**options, **extra)


def parse_assignments(texts: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` texts as a mapping. A value is TOML, or else a plain string."""
    values = {}
    for text in texts:
        key, equals, value = (piece.strip() for piece in text.partition("="))
        if not (key and equals):
            raise InputError(f"--set takes KEY=VALUE, such as train.lr=0.001, not '{text}'.")
        try:
            values[key] = tomllib.loads(f"value = {value}")["value"]
        except tomllib.TOMLDecodeError:
            values[key] = value
    return values
