"""MetaOptNet (Lee et al. 2019): a multi-class SVM on the support set, differentiated through."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.linear import OfTheEpisode
from fsz_plugins.heads.ridge import solve_ridge

_RELAXATION = 1.6
"""Over-relaxation, in the range that Boyd et al. 2011 advise in section 3.4.3."""


class Svm(OfTheEpisode):
    """Crammer and Singer's dual, Eq. 10, with the identity that the authors add to the kernel K.

    It minimises tr(αᵀ (K + I) α) / 2 - tr(Yᵀ α), where α ≤ C Y and each shot's α sums to zero.
    C is `cost`. The `steps` are those of ADMM, and the gradient flows back through them.
    """

    takes_rows, reads_slots = True, False

    def __init__(
        self, cost: PositiveFloat = 0.1, steps: fsz.Count = 20, scale: PositiveFloat = 5.0
    ) -> None:
        super().__init__()
        self.cost, self.steps = cost, steps
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        fsz.require_table(len(shots), len(shots), copies=4)
        weight = self.log_scale.exp() * self._dual(shots).mT @ shots.features
        return {"weight": weight, "bias": torch.zeros_like(weight[..., 0])}

    def _dual(self, shots: fsz.Shots) -> Tensor:
        """α, `[E, N, W]`. Each step solves without the constraints, and then projects onto them."""
        kernel = shots.features @ shots.features.mT * (shots.real * shots.real.mT)
        rho = 1 + shots.spread().detach() / 2  # about a middling eigenvalue of K + I
        identity = torch.eye(kernel.shape[1], device=kernel.device, dtype=kernel.dtype)
        inverse = solve_ridge(kernel, identity.expand_as(kernel), 1 + rho)
        of_labels, pull = inverse @ shots.labels, inverse * rho
        bound, mass = self.cost * shots.labels, self.cost * shots.real
        alpha = excess = torch.zeros_like(bound)
        for _ in range(self.steps):
            free = torch.baddbmm(of_labels, pull, alpha - excess)
            wanted = alpha.lerp(free, _RELAXATION) + excess
            alpha = bound - _onto_simplex(bound - wanted, mass)
            excess = wanted - alpha
        return alpha


def _onto_simplex(points: Tensor, mass: Tensor) -> Tensor:
    """The nearest rows that are not negative and sum to `mass`."""
    counts = torch.arange(1, points.shape[2] + 1, device=points.device)
    with torch.no_grad():
        cuts = (points.sort(2, descending=True).values.cumsum(2) - mass) / counts
        kept = (points >= cuts.amax(2, keepdim=True)).to(points.dtype)
    # The same cut once more, so that the gradient need not pass through the sorting.
    cut = ((points * kept).sum(2, keepdim=True) - mass) / kept.sum(2, keepdim=True).clamp_min(1)
    return (points - cut) * kept
