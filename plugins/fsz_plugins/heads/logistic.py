"""Logistic regression on the support set: the base learner of RFS (Tian et al. 2020)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.linear import OfTheEpisode
from fsz_plugins.heads.ridge import solve_ridge
from fsz_plugins.heads.shots import Shots


class Logistic(OfTheEpisode):
    """Minimises C Σ cross-entropy + ‖W‖² / 2 with a free bias, as scikit-learn does. C is `cost`.

    The cross-entropy's curvature is at most ½ (Böhning 1992). Minimising that bound is a ridge
    regression whose matrix is the same in every step, and Nesterov's momentum speeds the steps up.
    """

    def __init__(self, cost: PositiveFloat = 1.0, steps: fsz.Count = 50) -> None:
        super().__init__()
        self.cost, self.steps = cost, steps

    @torch.no_grad()
    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = Shots.of(task)
        x = _Regression(shots.centred(), penalty=2 / self.cost)
        labels = shots.labels.mT.contiguous()  # [E, W, N], for a vectorised softmax
        logits = ahead = torch.zeros_like(labels)
        shares = shots.shares()
        for step in range(self.steps):
            targets = torch.add(ahead, labels - ahead.softmax(1), alpha=2)
            previous, logits = logits, x.fitted(targets) + targets @ shares
            ahead = logits.lerp(previous, -step / (step + 3))
        weight = x.weights(targets)
        bias = targets @ shares - weight @ shots.mean(shots.features).mT
        return {"weight": weight, "bias": bias.squeeze(2)}


class _Regression:
    """Ridge regression from `x` `[E, N, D]`, solved once for any targets `[E, W, N]`."""

    def __init__(self, x: Tensor, penalty: float) -> None:
        self.x, few = x, x.shape[1] <= x.shape[2]
        if few:
            self.inverse = solve_ridge(x @ x.mT, x, penalty)
        else:
            self.inverse = solve_ridge(x.mT @ x, x.mT, penalty).mT
        self.hat = self.inverse @ x.mT if few else None

    def weights(self, targets: Tensor) -> Tensor:
        return targets @ self.inverse

    def fitted(self, targets: Tensor) -> Tensor:
        return self.weights(targets) @ self.x.mT if self.hat is None else targets @ self.hat
