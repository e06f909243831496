"""From logits to a class and its probability."""

import math

import numpy as np
import torch
from torch import Tensor

from fsz.errors import FszError

_TINY = 2.0**-120
_NEGLIGIBLE_GAP = -40


def most_probable(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`logits.argmax(2)` and `logits.softmax(2).amax(2)`, which is NaN if any logit is.

    On the CPU those two are not vectorised across queries, and plain maxima and sums are.
    """
    logits = logits.mT.contiguous()  # [E, W, Q]
    gaps = logits - logits.amax(1, keepdim=True)
    return _first_zero(gaps), _top_probability(gaps)


def _first_zero(gaps: Tensor) -> Tensor:
    """Way w's gap is lowered by w × tiny, which only a zero shows. The largest then names its w."""
    ways = gaps.shape[1]
    gaps -= _TINY * torch.arange(ways, device=gaps.device).unsqueeze(1)
    first = gaps.amax(1) / -_TINY
    return first.long().clamp_(0, ways - 1)  # a NaN must still index a way


def _top_probability(gaps: Tensor) -> Tensor:
    """1 / Σ exp(gap). It overwrites `gaps`."""
    gaps.clamp_min_(_NEGLIGIBLE_GAP)  # lower ones give subnormal numbers, which are slow
    weights = gaps.mul_(math.log2(math.e)).exp2_()  # exp2 is the faster exponential
    return weights.sum(1).reciprocal_()


def require_finite(probabilities: np.ndarray) -> None:
    if not np.isfinite(probabilities).all():
        raise FszError(
            "The model's scores hold NaN or infinity, so they give no result. If training "
            "diverged, lower its learning rate."
        )
