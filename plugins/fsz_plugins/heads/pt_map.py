"""The MAP step of PT-MAP (Hu, Gripon and Pateux 2021, Algorithm 1)."""

from types import MappingProxyType

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz


class PtMap(fsz.Head):
    """Shares the queries out evenly by optimal transport, and moves the class centres to match.

    `centred` is the paper's trans-mean subtraction: the support set and the queries each lose their
    own mean, and return to unit length.
    """

    transductive = assumes_balance = True
    former_defaults = MappingProxyType({"centred": False})

    def __init__(
        self,
        sharpness: PositiveFloat = 10.0,
        lr: PositiveFloat = 0.2,
        steps: fsz.Repeats = 20,
        sinkhorn_steps: fsz.Count = 20,
        centred: bool = True,
    ) -> None:
        super().__init__()
        self.sharpness, self.lr, self.centred = sharpness, lr, centred
        self.steps, self.sinkhorn_steps = steps, sinkhorn_steps

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        support, centres = task.support, fsz.masked_mean(task.slots, task.slot_mask)
        if self.centred:
            query = F.normalize(query - query.mean(1, keepdim=True), dim=2)
            support = F.normalize(support - task.shots.mean().unsqueeze(1), dim=3)
            centres = fsz.masked_mean(support, task.mask)
        shots = task.mask.sum(2, keepdim=True)
        support = fsz.masked_mean(support, task.mask) * shots
        each = query.shape[1] / centres.shape[1]
        # The log of each class's Sinkhorn factor. A step starts from the last one's.
        offsets = torch.zeros_like(centres[..., :1])
        for step in range(self.steps + 1):
            # A query's own norm is the same for every class, so it drops out.
            bias = offsets - self.sharpness * centres.square().sum(2, keepdim=True)
            logits = torch.baddbmm(bias, centres, query.mT, alpha=2 * self.sharpness)  # [E, W, Q]
            kernel = (logits - logits.amax(1, keepdim=True)).clamp_min(-30).exp()
            factors = torch.ones_like(offsets.mT)
            for _ in range(self.sinkhorn_steps):
                factors = each / ((factors @ kernel).reciprocal() @ kernel.mT)
            offsets = offsets + factors.mT.log()
            if step < self.steps:
                plan = kernel * factors.mT / (factors @ kernel)
                target = torch.baddbmm(support, plan, query) / (shots + plan.sum(2, keepdim=True))
                centres = centres.lerp(target, self.lr)
        return (logits + factors.mT.log()).mT
