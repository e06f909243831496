"""The precision in which a backbone embeds. Heads and scores are always float32."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from fsz.errors import InputError
from fsz.model.model import Model
from fsz.runtime.device import has_fast_bfloat16, inference

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
TRIAL_IMAGES = 4
_LARGEST_ERROR = 0.05
"""As a share of the features' own spread."""


def fast_precisions(device: torch.device) -> list[str]:
    """Those below float32 that the device is faster in, with the better first."""
    if device.type == "cpu":
        return ["bfloat16"] if has_fast_bfloat16(device) else []
    # CUDA got bfloat16 and TF32 together.
    return ["float16", "bfloat16", "tensorfloat32"] if has_fast_bfloat16(device) else ["float16"]


def chosen_precision(
    model: Model, asked: str | None, images: Callable[[], Tensor], device: torch.device
) -> str:
    """Unasked, a finished model keeps its own where the device has it, and a new one is `auto`.

    `auto` tries half precision on a few of the data's `images`, and takes it if it changes little.
    """
    if asked is None and model.context.restoring:
        stored = model.settings.precision
        return stored if stored in fast_precisions(device) else "float32"
    if asked in _HALVES and not model.frozen:
        raise InputError(
            f"--precision {asked} is for a frozen backbone. Leave it out; a stage's own is set as "
            "in --set train.precision=bfloat16."
        )
    if asked not in (None, "auto"):
        return asked
    if not model.embeds_once or (model.frozen and not model.backbone.pretraining):
        return "float32"
    for name in fast_precisions(device):
        if name not in _HALVES:
            return name
        if model.frozen and trial_error(model, name, images().to(device)) < _LARGEST_ERROR:
            return name
    return "float32"


def encoder(model: Model, precision: str, device: torch.device) -> Callable[[Tensor], Tensor]:
    """`model.embed` for inference alone, as fast as the precision and the backbone allow."""
    backbone, dtype = model.backbone, _HALVES.get(precision)
    if dtype:
        backbone = copy.deepcopy(backbone).to(dtype)
    if model.frozen:
        backbone = backbone.for_inference(model.needs_maps)
    encode = backbone if model.needs_maps else backbone.vectors

    def embed(images: Tensor) -> Tensor:
        with inference(device, tensorfloat=precision == "tensorfloat32"):
            return encode(images.to(dtype)).float() if dtype else encode(images)

    return embed


def trial_error(model: Model, precision: str, images: Tensor) -> float:
    """How far the precision moves their features. Not finite after an overflow."""
    if len(images) < 2:
        return math.inf
    exact = encoder(model, "float32", images.device)(images)
    try:
        rounded = encoder(model, precision, images.device)(images)
    except RuntimeError:  # an operator or a constant of the backbone's is float32 alone
        return math.inf
    return float((rounded - exact).norm() / exact.var(0).sum().mul(len(exact)).sqrt())
