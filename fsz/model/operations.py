"""Operations that parts share. They mind masks, padding, rounding and gradients at zero."""

import torch
from torch import Tensor
from torch.nn import functional as F

IGNORED = -100
"""The label of padding, which `torch.nn.functional.cross_entropy` leaves out."""

# The least square whose root has a finite second derivative in float32, and the least at all.
_LEAST_DIFFERENTIABLE, _LEAST_NORMAL = 1e-24, 2.0**-126
_NEAR = 16
"""In distances between points. From there, float32 keeps four digits of a squared distance."""


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over all leading axes, without `IGNORED` labels."""
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over shots or slots: `[E, W, S, *F]` and `[E, W, S]` to `[E, W, *F]`."""
    if mask.shape[2] == 1:
        return values.squeeze(2)
    weights = mask.to(values.dtype)
    weights = weights / weights.sum(2, keepdim=True)
    return (weights.view(*mask.shape, *[1] * (values.ndim - 3)) * values).sum(2)


def best_slot(scores: Tensor, slot_mask: Tensor) -> Tensor:
    """Each class's highest score: `[E, Q, W * M]` and `[E, W, M]` to `[E, Q, W]`."""
    if slot_mask.shape[2] == 1:
        return scores
    scores = scores.mT.unflatten(1, slot_mask.shape[1:])
    return (scores + slot_mask.to(scores.dtype).log().unsqueeze(3)).amax(2).mT


def origin_among(points: Tensor) -> Tensor:
    """`[E, P, D]` to a constant `[E, 1, D]` near them. Products measured from it keep their digits.

    It is the median of three of the points, so that one stray point cannot move it.
    """
    count, points = points.shape[1], points.detach()
    first, middle, last = points[:, 0], points[:, count // 2], points[:, count - 1]
    low, high = first.minimum(middle), first.maximum(middle)
    return low.maximum(high.minimum(last)).unsqueeze(1)


def squared_distances(query: Tensor, points: Tensor) -> Tensor:
    """`[E, Q, D]` and `[E, P, D]` to `[E, Q, P]`, as ‖q‖² + ‖p‖² - 2 q·p."""
    if not _known_to_lie_near_zero(points):
        origin = origin_among(points)
        query, points = query - origin, points - origin
    # Queries lie along the last axis in memory, so that reductions over points are vectorised.
    norms = _squared_norms(points).unsqueeze(2) + _squared_norms(query).unsqueeze(1)
    return torch.baddbmm(norms, points, query.mT, alpha=-2).mT


def root(squared: Tensor) -> Tensor:
    """A square root whose gradient is finite at zero, where two images are identical."""
    least = _LEAST_DIFFERENTIABLE if torch.is_grad_enabled() else _LEAST_NORMAL
    return squared.clamp_min(least).sqrt_()


def _known_to_lie_near_zero(points: Tensor) -> bool:
    """Moving the origin costs a pass over the queries. It is spared where looking costs nothing."""
    if torch.compiler.is_compiling() or type(points) is not Tensor or not points.is_cpu:
        return False
    if torch.func.debug_unwrap(points) is not points:
        return False
    first, last = points.detach()[:, 0], points.detach()[:, -1]
    return bool((first.norm(dim=1) < _NEAR * (first - last).norm(dim=1)).all())


def _squared_norms(vectors: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return vectors.square().sum(-1)  # a norm has no second derivative at zero
    return torch.linalg.vector_norm(vectors, dim=-1).square()
