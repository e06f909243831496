"""What differs between devices: choice, precision and seeding."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fsz.errors import InputError
from fsz.runtime.files import digest

# torch's generators and precision flags belong to the process, so threads take turns with them.
_torch_state = threading.RLock()


def choose_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available, "mps": torch.mps.is_available, "cpu": lambda: True}
    if name == "auto":
        name = next(kind for kind, available in present.items() if available())
    elif not present[name]():
        raise InputError(f"--device {name}: torch finds no such device here. Use --device cpu.")
    return torch.device(name)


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
def inference(device: torch.device, tensorfloat: bool = False) -> Iterator[None]:
    """No gradients, no autocast from a caller, and true float32 unless TF32 is asked for."""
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
            flags.fp32_precision = "tf32" if tensorfloat else "ieee"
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
