"""Linear classifiers over an episode's ways, for an adapter to train."""

from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

import fsz


class OfTheEpisode(fsz.Head):
    """Its `episode_weights` are a `weight` `[E, W, D]` and a `bias` `[E, W]`."""

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return torch.baddbmm(task.weights["bias"].unsqueeze(2), task.weights["weight"], query.mT).mT


class Linear(OfTheEpisode):
    """Made anew for each episode, so that it fits any number of ways.

    From `prototypes` it starts as a squared-distance ProtoNet (Triantafillou et al. 2020).
    """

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


class LearnedLinear(fsz.Head):
    """The head of MAML and Reptile as published: meta-learned, with a row for each of `ways`.

    Its training starts from `random` weights, as the authors' does, or from a `blank` of zeros.
    """

    order_matters = True

    def __init__(
        self,
        context: fsz.Context,
        ways: Annotated[int, Field(ge=2, le=1_000_000)] = 5,
        start: Literal["random", "blank"] = "random",
    ) -> None:
        super().__init__()
        self.layer, self.most_ways = nn.Linear(context.dim, ways), ways
        if start == "blank":
            nn.init.zeros_(self.layer.weight)
            nn.init.zeros_(self.layer.bias)

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        ways, rows = task.mask.shape[1], self.layer.out_features
        if ways > rows:
            raise fsz.InputError(
                f"The head 'learned-linear' has {rows} ways, and this task has {ways}. Train it "
                f"with --set head.ways={ways}, or use --head linear, which takes any number."
            )
        return self.layer(query)[..., :ways]
