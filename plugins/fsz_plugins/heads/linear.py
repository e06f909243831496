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
        return self.nearest_centre(centres, centres - fsz.origin_among(centres))

    def nearest_centre(self, centres: Tensor, directions: Tensor) -> dict[str, Tensor]:
        """-s ‖q - c‖² as a linear layer, but for a term that all classes share.

        With o near the centres, that is 2s (c - o)·q - s (c - o)·(c + o). `directions` is c - o,
        times the metric if there is one.
        """
        bias = -self.scale * (directions * (centres + fsz.origin_among(centres))).sum(2)
        return {"weight": 2 * self.scale * directions, "bias": bias}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return torch.baddbmm(task.weights["bias"].unsqueeze(2), task.weights["weight"], query.mT).mT
