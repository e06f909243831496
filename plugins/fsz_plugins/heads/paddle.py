"""PADDLE (Martin et al. 2022): soft k-means over the queries that prefers few classes."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.tuned import LEAST_LOG


class Paddle(fsz.Head):
    """Algorithm 1: update in turn the queries' labels u, the dual variable v and the centres w.

    `sparsity` is λ over the number of queries. With `rescale`, each feature is first divided by its
    range among the queries, as in the authors' code, whose `sharpness` is 1.
    """

    transductive = True

    def __init__(
        self,
        sharpness: PositiveFloat = 40.0,
        sparsity: NonNegativeFloat = 1.0,
        steps: fsz.Repeats = 3,
        rescale: bool = False,
    ) -> None:
        super().__init__()
        self.sharpness, self.sparsity = sharpness, sparsity
        self.steps, self.rescale = steps, rescale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        means, shots = fsz.masked_mean(task.slots, task.slot_mask), task.mask.sum(2, keepdim=True)
        origin = fsz.origin_among(means)
        query, means = query - origin, means - origin
        if self.rescale:
            ranges = query.amax(1, keepdim=True) - query.amin(1, keepdim=True)
            ranges = ranges.where(ranges > 0, 1)
            query, means = query / ranges, means / ranges
        w, v, sums = means, torch.zeros_like(means[..., :1]), means * shots
        for _ in range(self.steps):
            u = self._logits(query, w, v).log_softmax(1).clamp_min(LEAST_LOG).exp()
            won = u.sum(2, keepdim=True)
            v = 1 + (won / query.shape[1] + 1e-6).log()
            w = torch.baddbmm(sums, u, query) / (shots + won)
        return self._logits(query, w, v).mT

    def _logits(self, query: Tensor, w: Tensor, v: Tensor) -> Tensor:
        """-s ‖q - w‖² / 2 + (λ / |Q|) v, `[E, W, Q]`, without the query's own norm."""
        bias = self.sparsity * v - self.sharpness / 2 * w.square().sum(2, keepdim=True)
        return torch.baddbmm(bias, w, query.mT, alpha=self.sharpness)
