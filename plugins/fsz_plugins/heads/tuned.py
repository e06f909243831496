"""Prototypes tuned by Adam within each episode: Baseline++, TIM, α-TIM and their kin.

Tensors here are `[E, W, N]`, with images last. The gradient is written out, since it is taken
hundreds of times an episode. A *slope* is a derivative of the loss with respect to a logit.
"""

from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz

LEAST_LOG = -60  # lower ones give subnormal probabilities, which are slow


class Tuned(fsz.Head):
    """Minimises λ CE + α H(Y | X) - β H(Y), which is Eq. 3 of Boudiaf et al. 2020.

    λ is `support`, and CE the cross-entropy of the shots. α is `entropy`, and H(Y | X) the mean
    entropy of a query's probabilities. β is `marginal`, and H(Y) the entropy of their mean.

    With an `order` a above 1, both are α-TIM's (1 - Σ pᵃ) / (a - 1), which minds unbalanced queries
    less (Veilleux et al. 2021). `by-shots` is their 2 at one shot, 7 from five, and 5 between.
    """

    takes_rows = True

    def __init__(
        self,
        metric: Literal["cosine", "euclidean", "squared"] = "cosine",
        scale: PositiveFloat = 10.0,
        steps: fsz.Repeats = 100,
        lr: PositiveFloat = 1e-3,
        support: NonNegativeFloat = 1.0,
        entropy: NonNegativeFloat = 0.0,
        marginal: NonNegativeFloat = 0.0,
        order: Annotated[float, Field(ge=1)] | Literal["by-shots"] = 1.0,
    ) -> None:
        super().__init__()
        self.metric, self.scale, self.steps, self.lr = metric, scale, steps, lr
        self.support, self.entropy, self.marginal = support, entropy, marginal
        self.order = order
        self.transductive = bool(entropy or marginal)
        self.assumes_balance = bool(marginal)

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        query = self._placed(query, task)
        centres = self._tuned(task, query) if self.transductive else task.once(self._tuned)
        return self.scale * self._closeness(centres, query, query.square().sum(2)).mT

    def _placed(self, points: Tensor, task: fsz.Task) -> Tensor:
        if self.metric == "cosine":
            return F.normalize(points, dim=2)
        return points - fsz.origin_among(task.once(_means))

    def _tuned(self, task: fsz.Task, query: Tensor | None = None) -> Tensor:
        shots, centres = task.shots, task.once(_means)
        fsz.require_table(len(shots), shots.classes, copies=16)
        centres = centres if self.metric == "cosine" else self._placed(centres, task)
        with torch.no_grad():
            points = self._placed(shots.features, task)
            points = points if query is None else torch.cat([points, query], 1)
            moved = self._descend(centres.clone(), points, shots) - centres
        return centres + moved

    def _descend(self, centres: Tensor, points: Tensor, shots: fsz.Shots) -> Tensor:
        """`points` are the shots, followed by any queries."""
        of_shots, of_queries = slice(len(shots)), slice(len(shots), None)
        one_hot, real = shots.labels.mT.contiguous(), shots.real.mT
        shot_weights = self.support * real / real.sum(2, keepdim=True)
        lengths = points.square().sum(2)
        order = self._order(shots.counts.mean(1, keepdim=True))
        adam = _Adam(centres, self.lr, gradient_scale=self.scale)
        for _ in range(self.steps):
            closeness = self._closeness(centres, points, lengths)
            log_p = (self.scale * closeness).log_softmax(1).clamp_min_(LEAST_LOG)
            slopes = log_p.exp()  # p, which the next two calls turn into slopes
            _to_cross_entropy_slopes(slopes[..., of_shots], one_hot, shot_weights)
            if self.transductive:
                self._to_entropy_slopes(slopes[..., of_queries], log_p[..., of_queries], order)
            adam.step(self._gradient(slopes, closeness, centres, points))
        return centres

    def _order(self, shots: Tensor) -> Tensor | float | None:
        """None stands for Shannon's entropy."""
        if self.order == "by-shots":
            return 2 + 3 * (shots >= 2) + 2 * (shots >= 5)
        return None if self.order == 1 else self.order

    def _to_entropy_slopes(self, p: Tensor, log_p: Tensor, order: Tensor | float | None) -> None:
        """Overwrites the queries' p with the slopes of α H(Y | X) - β H(Y)."""
        # Each term's derivative in p, times the queries' number, without what a softmax ignores.
        of_conditional_entropy = _certainty(log_p, order).mul_(-self.entropy)
        of_marginal_entropy = self.marginal * _certainty(p.mean(2, keepdim=True).log(), order)
        derivative = of_conditional_entropy.add_(of_marginal_entropy)
        # Through the softmax: p (d - Σ p d).
        expected = (p * derivative).sum(1, keepdim=True)
        p.mul_(derivative.sub_(expected)).div_(p.shape[2])

    def _closeness(self, centres: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
        """`lengths` are the points' squared norms."""
        if self.metric == "cosine":
            return F.normalize(centres, dim=2) @ points.mT
        norms = centres.square().sum(2, keepdim=True) + lengths.unsqueeze(1)
        squared = torch.baddbmm(norms, centres, points.mT, alpha=-2)
        return -squared if self.metric == "squared" else -fsz.root(squared)

    def _gradient(
        self, slopes: Tensor, closeness: Tensor, centres: Tensor, points: Tensor
    ) -> Tensor:
        """The chain rule from the closeness to the centres."""
        if self.metric == "cosine":
            lengths = centres.norm(dim=2, keepdim=True).clamp_min_(1e-12)
            along = (slopes * closeness).sum(2, keepdim=True) / lengths.square()
            return torch.baddbmm(centres * -along, slopes / lengths, points)
        if self.metric == "squared":
            pulls = 2 * slopes
        else:  # a centre that sits on a point, as at one shot, gets no pull from it
            pulls = slopes / -closeness * (closeness < -1e-3)
        return torch.baddbmm(centres * -pulls.sum(2, keepdim=True), pulls, points)


def _means(task: fsz.Task) -> Tensor:
    return fsz.masked_mean(task.slots, task.slot_mask)


def _certainty(log_p: Tensor, order: Tensor | float | None) -> Tensor:
    """Minus an entropy's derivative in p, but for a constant: log p, or a pᵃ⁻¹ / (a - 1)."""
    if order is None:
        return log_p
    return (log_p * (order - 1)).clamp_min_(LEAST_LOG / 3).exp_().mul_(order / (order - 1))


def _to_cross_entropy_slopes(p: Tensor, one_hot: Tensor, weights: Tensor) -> None:
    """Overwrites the shots' p with the slopes of λ CE: p - y, times each shot's weight."""
    p.sub_(one_hot).mul_(weights)


class _Adam:
    """torch's Adam on one tensor, in place, for gradients that still lack a constant factor."""

    BETAS, EPSILON = (0.9, 0.999), 1e-8

    def __init__(self, weights: Tensor, lr: float, gradient_scale: float) -> None:
        self.weights, self.lr, self.epsilon = weights, lr, self.EPSILON / gradient_scale
        self.mean, self.mean_square = torch.zeros_like(weights), torch.zeros_like(weights)
        self.steps = 0

    def step(self, gradient: Tensor) -> None:
        beta1, beta2 = self.BETAS
        self.steps += 1
        self.mean.lerp_(gradient, 1 - beta1)
        self.mean_square.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        bias1, bias2 = 1 - beta1**self.steps, (1 - beta2**self.steps) ** 0.5
        spread = self.mean_square.sqrt().add_(self.epsilon * bias2)
        self.weights.addcdiv_(self.mean, spread, value=-self.lr * bias2 / bias1)
