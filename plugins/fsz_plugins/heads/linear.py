"""A linear classifier that is made anew for each episode, so that it fits any number of ways."""

from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor

import fsz


class Linear(fsz.Head):
    """From `prototypes` it starts as a squared-distance ProtoNet (Triantafillou et al. 2020)."""

    def __init__(
        self, start: Literal["prototypes", "zero"] = "prototypes", scale: PositiveFloat = 1.0
    ) -> None:
        super().__init__()
        self.start, self.scale = start, scale

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        centres = fsz.masked_mean(task.slots, task.slot_mask)
        if self.start == "zero":
            centres = torch.zeros_like(centres)
        return {"weight": 2 * self.scale * centres, "bias": -self.scale * centres.square().sum(2)}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return torch.baddbmm(task.weights["bias"].unsqueeze(2), task.weights["weight"], query.mT).mT
