"""The processes of a `torchrun` job. With one process, each function here does the plain thing."""

import atexit
import importlib
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, distributed


def size() -> int:
    return distributed.get_world_size() if _joined() else 1


def rank() -> int:
    return distributed.get_rank() if _joined() else 0


def share(count: int) -> slice:
    """This process's stretch of `count` items."""
    return slice(count * rank() // size(), count * (rank() + 1) // size())


def _joined() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def join(device: torch.device) -> None:
    """Join the other processes until exit, if `torchrun` started several."""
    if int(os.environ.get("WORLD_SIZE", 1)) < 2 or _joined():
        return
    # Imported later, this module would keep the group's threads alive, and they abort at exit.
    importlib.import_module("torch.distributed.nn")
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    atexit.register(_leave)


def _leave() -> None:
    if _joined():
        distributed.destroy_process_group()


def from_first[T](function: Callable[[], T]) -> T:
    """Only the first process calls `function`. All get its result, or its error."""
    if size() == 1:
        return function()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            outcome[1] = error
    distributed.broadcast_object_list(outcome)
    if outcome[1]:
        raise outcome[1]
    return outcome[0]


@contextmanager
def held_by_first(manager: AbstractContextManager[Any], tell: bool = False) -> Iterator[Any]:
    """Only the first process enters `manager`. With `tell`, all get what it yields."""
    with ExitStack() as stack:

        def enter() -> Any:
            value = stack.enter_context(manager)
            return value if tell else None

        yield from_first(enter)


def from_all[T](value: T) -> list[T]:
    values: list[Any] = [value] * size()
    if size() > 1:
        distributed.all_gather_object(values, value)
    return values


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the processes, in one exchange."""
    if size() > 1 and tensors:
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]) / size()
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view(tensor.shape))
