"""What differs between devices: choice, memory, precision and seeding."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsz.errors import InputError
from fsz.runtime.files import digest

_CPU_WORKING_BYTES = 16 << 20  # what stays in the processor's cache
_CPU_RESIDENT_BYTES = 1 << 30
_LARGEST_WORKING_BYTES = 4 << 30
_ACTIVATION_BYTES_PER_PIXEL = 512
# torch's generators and precision flags belong to the process, so threads take turns with them.
_torch_state = threading.RLock()


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available, "cpu": lambda: True}
    if name == "auto":
        name = next(kind for kind, available in present.items() if available())
    elif not present[name]():
        raise InputError(f"--device {name}: torch finds no such device here. Use --device cpu.")
    return torch.device(name)


def _free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        pooled = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + pooled
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    return None


def working_bytes(device: torch.device) -> int:
    """What the tensors of one batch may take."""
    free = _free_bytes(device)
    return _CPU_WORKING_BYTES if free is None else min(free // 8, _LARGEST_WORKING_BYTES)


def images_per_batch(image_shape: tuple[int, ...], device: torch.device) -> int:
    """How many images of the shape `[C, H, W]` to embed at once."""
    pixels = math.prod(image_shape[1:])
    return min(8192, max(8, working_bytes(device) // (pixels * _ACTIVATION_BYTES_PER_PIXEL)))


def resident_bytes(device: torch.device) -> int:
    """What one table of images or features may take. Larger ones stream."""
    free = _free_bytes(device)
    return _CPU_RESIDENT_BYTES if free is None else free // 3


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without waiting for its queued work."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def inference(device: torch.device) -> Iterator[None]:
    """No gradients, and true float32: no autocast from a caller, and no TF32."""
    with _torch_state, ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        backends: Any = torch.backends
        for flags in {
            "cuda": (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul),
            "cpu": (backends.mkldnn.conv, backends.mkldnn.matmul),
        }.get(device.type, ()):
            stack.callback(setattr, flags, "fp32_precision", flags.fp32_precision)
            flags.fp32_precision = "ieee"
        yield


def seed_of(*key: object) -> int:
    return int(digest(*key)[:15], 16)


@contextmanager
def seeded(device: torch.device, *key: object) -> Iterator[None]:
    """Seed torch from `key` for a block, and then give the caller's random state back."""
    devices = [device] if device.type == "cuda" else []
    with _torch_state, torch.random.fork_rng(devices, device_type="cuda"):
        seed = seed_of(*key)
        torch.default_generator.manual_seed(seed)
        if device.type in ("cuda", "mps"):
            torch.get_device_module(device).manual_seed(seed)
        yield
