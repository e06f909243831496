"""Builds one part from its settings. A plain `nn.Module` may serve as any part."""

import copy
import inspect
from typing import Any, cast

from torch import nn

from fsz.errors import InputError
from fsz.model.joined import Joined
from fsz.model.measuring import pieces_of
from fsz.model.parts import (
    Adapter,
    Backbone,
    Context,
    Head,
    Part,
    Prototypes,
    Transform,
    Wrapper,
)
from fsz.runtime.memory import is_out_of_memory
from fsz.settings.options import construct
from fsz.settings.records import PartSettings


def build_part[P: Part](settings: PartSettings, kind: type[P], context: Context) -> P:
    if settings.members:
        members = [build_part(member, Backbone, context) for member in settings.members]
        return cast(P, Joined(members, [pieces_of(member, context) for member in members]))
    if isinstance(settings.target, nn.Module):
        module = copy.deepcopy(settings.target)  # training must not change the caller's object
    else:
        module = _constructed(settings, context)
    if isinstance(module, kind):
        return module
    if isinstance(module, Part) or not isinstance(module, nn.Module):
        raise InputError(f"'{settings.name}' must be a subclass of fsz.{kind.__name__}.")
    plain = next(holder for holder in _Plain.__subclasses__() if issubclass(holder, kind))
    return cast(P, plain(module, kind))


def _constructed(settings: PartSettings, context: Context) -> Any:
    try:
        return construct(settings.target, settings.options, context)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"'{settings.name}' does not fit in memory. Lower its sizes, or --image-size."
        ) from error


class _Plain(nn.Module):
    """Holds a plain module, with each declaration and method of the contract that it has."""

    def __init__(self, module: nn.Module, kind: type[Part]) -> None:
        super().__init__()
        self.module = module
        for trait in (*Part.__annotations__, *kind.__annotations__):
            if hasattr(module, trait):
                setattr(self, trait, getattr(module, trait))
        for name, contract in (vars(Part) | vars(kind)).items():
            own = getattr(type(module), name, None)
            is_method = inspect.isfunction(contract) and not name.startswith("_")
            if is_method and name != "forward" and inspect.isfunction(own):
                _require_same_parameters(own, contract)
                setattr(self, name, getattr(module, name))

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


def _require_same_parameters(own: Any, contract: Any) -> None:
    names = list(inspect.signature(contract).parameters)
    try:
        inspect.signature(own).bind(*names)
    except TypeError:
        raise InputError(
            f"fsz would call {own.__qualname__} with ({', '.join(names[1:])}). Give it those "
            "parameters, or another name."
        ) from None


class _PlainBackbone(_Plain, Backbone): ...


class _PlainTransform(_Plain, Transform): ...


class _PlainPrototypes(_Plain, Prototypes): ...


class _PlainHead(_Plain, Head): ...


class _PlainWrapper(_Plain, Wrapper): ...


class _PlainAdapter(_Plain, Adapter): ...
