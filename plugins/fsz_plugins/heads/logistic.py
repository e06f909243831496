"""Logistic regression on the support set: the base learner of RFS (Tian et al. 2020)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.linear import OfTheEpisode
from fsz_plugins.heads.ridge import ridge_inverse


class Logistic(OfTheEpisode):
    """Minimises C Σ cross-entropy + ‖W‖² / 2 with a free bias, as scikit-learn does. C is `cost`.

    The cross-entropy's curvature is at most ½ (Böhning 1992). Minimising that bound is a ridge
    regression whose matrix is the same in every step, and Nesterov's momentum speeds the steps up.
    """

    takes_rows, reads_slots = True, False

    def __init__(self, cost: PositiveFloat = 1.0, steps: fsz.Count = 50) -> None:
        super().__init__()
        self.cost, self.steps = cost, steps

    @torch.no_grad()
    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        fsz.require_table(len(shots), shots.classes, copies=4)
        mean = shots.mean()
        x = _Regression((shots.features - mean) * shots.real, penalty=2 / self.cost)
        labels = shots.labels.mT.contiguous()  # [E, W, N], for a vectorised softmax
        logits = ahead = torch.zeros_like(labels)
        shares = shots.real / shots.real.sum(1, keepdim=True)
        for step in range(self.steps):
            targets = torch.add(ahead, labels - ahead.softmax(1), alpha=2)
            previous, logits = logits, x.fitted(targets) + targets @ shares
            ahead = logits.lerp(previous, -step / (step + 3))
        weight = x.weights(targets)
        bias = targets @ shares - weight @ mean.mT
        return {"weight": weight, "bias": bias.squeeze(2)}


class _Regression:
    """Ridge regression from `x` `[E, N, D]`, solved once for any targets `[E, W, N]`."""

    def __init__(self, x: Tensor, penalty: float) -> None:
        self.x, self.inverse = x, ridge_inverse(x, penalty)
        self.hat = self.inverse @ x.mT if x.shape[1] <= x.shape[2] else None

    def weights(self, targets: Tensor) -> Tensor:
        return targets @ self.inverse

    def fitted(self, targets: Tensor) -> Tensor:
        return self.weights(targets) @ self.x.mT if self.hat is None else targets @ self.hat
