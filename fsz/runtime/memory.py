"""How much memory a device has, how much some work takes, and work in portions that fit."""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # documented, under no other name

from fsz.errors import FszError

_CPU_WORKING_BYTES = 16 << 20  # what stays in the processor's cache
_CPU_RESIDENT_BYTES = 1 << 30
_LARGEST_WORKING_BYTES = 16 << 30
_ACTIVATION_BYTES_PER_PIXEL = 512
USABLE = 0.8
"""Of the free memory. Workspaces and fragments take the rest."""
# Only CUDA's allocator has an error type of its own. These are MPS, the CPU, cuDNN and cuBLAS.
_OUT_OF_MEMORY = ("out of memory", "Invalid buffer size", "allocate memory", "ALLOC_FAILED")
_HEAVY = (torch.ops.aten.convolution, torch.ops.aten.bmm, torch.ops.aten.addmm)


def free_bytes(device: torch.device) -> int:
    """On the CPU, all of its memory: what others use now may be swapped out."""
    if device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + pooled
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return psutil.virtual_memory().total


def working_bytes(device: torch.device) -> int:
    """What the tensors of one batch may take."""
    if device.type == "cpu":
        return _CPU_WORKING_BYTES
    return min(free_bytes(device) // 8, _LARGEST_WORKING_BYTES)


def images_per_batch(image_shape: tuple[int, ...], device: torch.device) -> int:
    """How many images of the shape `[C, H, W]` to embed at once."""
    pixels = math.prod(image_shape[1:])
    return min(8192, max(8, working_bytes(device) // (pixels * _ACTIVATION_BYTES_PER_PIXEL)))


def resident_bytes(device: torch.device) -> int:
    """What one table of images or features may take. Larger ones stream."""
    return _CPU_RESIDENT_BYTES if device.type == "cpu" else free_bytes(device) // 3


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _OUT_OF_MEMORY)


def peak_bytes(work: Callable[[], object], most_operators: float = math.inf) -> int:
    """The most that the tensors which `work` makes take at once. They need hold no data."""
    with suppress(_Enough), _Counter(most_operators) as counter:
        work()
    return counter.peak


def how_many_fit(work: Callable[[], object], device: torch.device) -> int:
    """Does `work` once, to count how many times as much the free memory would hold."""
    needed = peak_bytes(work)
    return max(1, int(USABLE * free_bytes(device)) // max(1, needed))


class _Enough(Exception):
    pass


class _Counter(TorchDispatchMode):
    def __init__(self, operators_left: float) -> None:
        super().__init__()
        self.operators_left = operators_left
        self.known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.now = self.peak = 0

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.operators_left -= 1
        # torch aborts if some of its small operators raise. These may, as when memory runs out.
        if self.operators_left < 0 and operator.overloadpacket in _HEAVY:
            raise _Enough
        result = operator(*args, **(kwargs or {}))
        self.known.update(x.untyped_storage() for x in args if isinstance(x, Tensor))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and tensor.untyped_storage() not in self.known:
                storage = tensor.untyped_storage()
                self.known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, count: int) -> None:
        self.now += count
        self.peak = max(self.peak, self.now)


class Portions:
    """Does work in portions, which halve whenever memory runs out, and then stay that small."""

    def __init__(self, refusal: str) -> None:
        """`refusal` is the message for when a single item does not fit."""
        self.refusal, self.limit = refusal, math.inf

    def of[T](self, count: int, size: int, work: Callable[[slice], T]) -> Iterator[tuple[slice, T]]:
        """Each slice of `count` items and its result. Work that fails must leave no trace."""
        done = 0
        while done < count:
            rows = slice(done, int(min(count, done + min(size, self.limit))))
            try:
                result = work(rows)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self.limit = (rows.stop - rows.start) // 2
                if not self.limit:
                    self.limit = 1
                    raise FszError(self.refusal) from None
            else:
                done = rows.stop
                yield rows, result
