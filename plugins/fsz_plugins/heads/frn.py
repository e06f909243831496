"""Feature map reconstruction networks (Wertheimer, Tang and Hariharan 2021)."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.ridge import ridge_regression


class Frn(fsz.Head):
    """A class scores by how well its shots' descriptors S rebuild the query's, Q.

    The reconstruction is ρ Q (SᵀS + λI)⁻¹ SᵀS, with λ = (shots × positions / channels) eᵅ and
    ρ = eᵝ. The logit is -γ times the mean squared error of a position. α, β and γ are learned;
    eᵅ starts at `penalty`, and γ at `scale`.
    """

    needs_maps = True

    def __init__(self, penalty: PositiveFloat = 1.0, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.tensor(math.log(penalty)))
        self.beta = nn.Parameter(torch.zeros(()))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        """The error is Q R for some R, so its square is the inner product of QᵀQ and R Rᵀ."""
        descriptors = task.support.flatten(4).mT * task.mask[..., None, None]
        positions, channels = descriptors.shape[3:]
        pools = descriptors.flatten(2, 3).flatten(0, 1)  # [E W, S × positions, C]
        shots = task.mask.sum(2).to(pools.dtype).view(-1, 1, 1)
        penalty = shots * positions / channels * self.alpha.exp() + 1e-6
        rebuilding = self.beta.exp() * ridge_regression(pools, pools, penalty)
        to_error = rebuilding - torch.eye(channels, device=pools.device, dtype=pools.dtype)
        form = to_error @ to_error.mT * (-self.log_scale.exp() / positions)
        return {"form": form.view(*task.mask.shape[:2], -1)}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        def logits(maps: Tensor) -> Tensor:
            return (task.weights["form"] @ (maps @ maps.mT).flatten(2).mT).mT

        maps = query.flatten(3)  # [E, Q, C, positions]
        if torch.compiler.is_exporting():  # an exported graph takes any number of queries
            return logits(maps)
        gram_bytes = 4 * len(maps) * maps.shape[2] ** 2
        chunks = maps.split(max(1, fsz.working_bytes(query.device) // gram_bytes), 1)
        return torch.cat([logits(chunk) for chunk in chunks], 1)
