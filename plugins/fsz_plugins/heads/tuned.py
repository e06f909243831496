"""Prototypes tuned by Adam within each episode: Baseline++, TIM and transductive fine-tuning."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


class Tuned(fsz.Head):
    """Minimises `support` × CE(support) + `entropy` × H(Y | query) - `marginal` × H(Y).

    That is Eq. 3 of Boudiaf et al. 2020. Tensors here are `[E, W, N]`, with images last. The
    gradient is written out, since it is taken hundreds of times an episode.
    """

    def __init__(
        self,
        metric: Literal["cosine", "euclidean", "squared"] = "cosine",
        scale: PositiveFloat = 10.0,
        steps: NonNegativeInt = 100,
        lr: PositiveFloat = 1e-3,
        support: NonNegativeFloat = 1.0,
        entropy: NonNegativeFloat = 0.0,
        marginal: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.metric, self.scale, self.steps, self.lr = metric, scale, steps, lr
        self.support, self.entropy, self.marginal = support, entropy, marginal
        self.transductive = bool(entropy or marginal)

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        centres, support = fsz.masked_mean(task.slots, task.slot_mask), task.support.flatten(1, 2)
        if self.metric == "cosine":
            query, support = F.normalize(query, dim=2), F.normalize(support, dim=2)
        with torch.no_grad():
            points = torch.cat([support, query], 1) if self.transductive else support
            moved = self._descend(centres.clone(), points, task.mask) - centres
        return self.scale * self._closeness(centres + moved, query, query.square().sum(2)).mT

    def _closeness(self, centres: Tensor, points: Tensor, lengths: Tensor) -> Tensor:
        """`lengths` are the points' squared norms."""
        if self.metric == "cosine":
            return F.normalize(centres, dim=2) @ points.mT
        norms = centres.square().sum(2, keepdim=True) + lengths.unsqueeze(1)
        squared = torch.baddbmm(norms, centres, points.mT, alpha=-2)
        return -squared if self.metric == "squared" else -fsz.root(squared)

    def _descend(self, centres: Tensor, points: Tensor, mask: Tensor) -> Tensor:
        _, ways, shots = mask.shape
        targets = torch.eye(ways, device=mask.device, dtype=points.dtype).repeat_interleave(
            shots, 1
        )
        shares = mask.flatten(1).unsqueeze(1).to(points.dtype)
        shares *= self.support / shares.sum(2, keepdim=True)
        lengths, labelled = points.square().sum(2), ways * shots
        average, squares = torch.zeros_like(centres), torch.zeros_like(centres)
        for step in range(1, self.steps + 1):
            closeness = self._closeness(centres, points, lengths)
            logs = (self.scale * closeness).log_softmax(1).clamp_min_(-60)
            slopes = logs.exp()  # the probabilities, and then the loss's slope in each logit
            slopes[..., :labelled].sub_(targets).mul_(shares)
            if self.transductive:
                self._to_query_slopes(slopes[..., labelled:], logs[..., labelled:])
            gradient = self._gradient(slopes, closeness, centres, points)
            average.lerp_(gradient, 1 - _BETAS[0])
            squares.mul_(_BETAS[1]).addcmul_(gradient, gradient, value=1 - _BETAS[1])
            # Adam, with its bias corrections and the logits' scale moved into two constants.
            first, second = 1 - _BETAS[0] ** step, (1 - _BETAS[1] ** step) ** 0.5
            spread = squares.sqrt().add_(_EPSILON * second / self.scale)
            centres.addcdiv_(average, spread, value=-self.lr * second / first)
        return centres

    def _to_query_slopes(self, p: Tensor, logs: Tensor) -> None:
        in_p = torch.add(self.marginal * p.mean(2, keepdim=True).log(), logs, alpha=-self.entropy)
        in_p.mul_(p)
        p.mul_(in_p.sum(1, keepdim=True)).sub_(in_p).div_(-p.shape[2])

    def _gradient(
        self, slopes: Tensor, closeness: Tensor, centres: Tensor, points: Tensor
    ) -> Tensor:
        """The chain rule from the closeness to the centres."""
        if self.metric == "cosine":
            lengths = centres.norm(dim=2, keepdim=True).clamp_min_(1e-12)
            along = (slopes * closeness).sum(2, keepdim=True) / lengths.square()
            return torch.baddbmm(centres * -along, slopes / lengths, points)
        # A centre that sits on a point, as at one shot, gets no pull from it.
        pulls = (
            2 * slopes if self.metric == "squared" else slopes / -closeness * (closeness < -1e-3)
        )
        return torch.baddbmm(centres * -pulls.sum(2, keepdim=True), pulls, points)
