"""Kernel ridge regression onto the labels, and ProKeR, which starts it from the names."""

from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.named import PROMPTS, Prompts, WithNames, kernel
from fsz_plugins.heads.ridge import solve_ridge


def dual_solution(x: Tensor, real: Tensor, targets: Tensor, beta: float, penalty: float) -> Tensor:
    """(K + λI)⁻¹ `targets`, with zeros for padding."""
    fsz.require_table(x.shape[1], x.shape[1])
    return solve_ridge(kernel(x, x, beta) * real * real.mT, targets * real, penalty)


class KernelRidge(WithNames):
    """On vectors that are normalised, centred on the shots and normalised again.

    The targets are one-hot minus 1 / ways, and λ is `penalty`.
    """

    def __init__(
        self,
        context: fsz.Context,
        beta: PositiveFloat = 1.0,
        penalty: PositiveFloat = 0.03,
        scale: PositiveFloat = 15.0,
    ) -> None:
        super().__init__(context, False, PROMPTS)
        self.beta, self.penalty, self.scale = beta, penalty, scale

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        x = self.unit(shots.features)
        mean = shots.mean(lambda part: self.unit(part.features))
        x = F.normalize(x - mean, dim=2)
        targets = shots.labels - 1 / shots.labels.shape[2]
        dual = dual_solution(x, shots.real, targets, self.beta, self.penalty)
        return {"mean": mean, "shots": x, "dual": dual}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        x = F.normalize(self.unit(query) - task.weights["mean"], dim=2)
        return self.scale * kernel(x, task.weights["shots"], self.beta) @ task.weights["dual"]


class Proker(WithNames):
    """f Tᵀ + k(f, F) (I + k(F, F) / λ)⁻¹ (Y - F Tᵀ), as Bendou et al. 2025 compute it."""

    def __init__(
        self,
        context: fsz.Context,
        beta: PositiveFloat = 3.0,
        penalty: PositiveFloat = 0.15,
        scale: PositiveFloat = 100.0,
        names: bool = True,
        prompts: Prompts = PROMPTS,
    ) -> None:
        super().__init__(context, names, prompts)
        self.beta, self.penalty, self.scale = beta, penalty, scale

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        x = self.unit(shots.features)
        unexplained = shots.labels - self.name_cosines(shots.features, task)
        dual = self.penalty * dual_solution(x, shots.real, unexplained, self.beta, self.penalty)
        return {"shots": x, "dual": dual}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        affinities = kernel(self.unit(query), task.weights["shots"], self.beta)
        return self.scale * (self.name_cosines(query, task) + affinities @ task.weights["dual"])
