"""Meta DeepBDC (Xie et al. 2022): ProtoNet on the Brownian distance covariance of each map."""

import math
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.linear import OfTheEpisode

_EPSILON = 1e-5
"""Under the root, as the authors have it."""


class Bdc(OfTheEpisode):
    """An image is the double-centred matrix of distances between its map's channels.

    Maps with more than `channels` are first narrowed by a learned layer. The logit is minus the
    squared distance to the class mean; at one shot the authors take the inner `product` instead.
    """

    needs_maps = True
    upper: Tensor

    def __init__(
        self,
        context: fsz.Context,
        channels: fsz.Width = 128,
        one_shot: Literal["product", "distance"] = "distance",
        scale: PositiveFloat = 1.0,
    ) -> None:
        super().__init__()
        given, height, width = context.map_shape or (1, 1, 1)
        self.one_shot, self.scale, self.channels = one_shot, scale, min(given, channels)
        self.narrow: nn.Module = nn.Identity()
        if given > channels:
            self.narrow = nn.Sequential(
                nn.Conv2d(given, channels, 1, bias=False), nn.BatchNorm2d(channels), nn.ReLU()
            )
        self.log_temperature = nn.Parameter(torch.tensor(-math.log(2 * height * width)))
        rows, columns = torch.triu_indices(self.channels, self.channels)
        self.register_buffer("upper", rows * self.channels + columns, persistent=False)

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        centres = fsz.masked_mean(self._vectors(task.support), task.mask)
        # -‖q - c‖² is 2 q·c - ‖c‖², but for a term that all classes share.
        weight, bias = 2 * centres, -centres.square().sum(2)
        if self.one_shot == "product":
            single = task.mask.sum(2).amax(1, keepdim=True) == 1
            weight, bias = centres.where(single.unsqueeze(2), weight), bias * ~single
        return {"weight": self.scale * weight, "bias": self.scale * bias}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return super().forward(self._vectors(query), task)

    def _vectors(self, maps: Tensor) -> Tensor:
        """`[..., C, H, W]` to the upper triangles of their matrices."""
        channels = self.narrow(maps.flatten(0, -4)).flatten(2) * (self.log_temperature / 2).exp()
        if torch.compiler.is_exporting():  # an exported graph takes any number of queries
            return self._triangles(channels).unflatten(0, maps.shape[:-3])
        # A chunk's matrices stay in a CPU's cache through their several passes.
        size = max(1, fsz.working_bytes(maps.device) // (32 * self.channels**2))
        triangles = [self._triangles(chunk) for chunk in channels.split(size)]
        return torch.cat(triangles).unflatten(0, maps.shape[:-3])

    def _triangles(self, channels: Tensor) -> Tensor:
        lengths = channels.square().sum(2, keepdim=True) + _EPSILON / 2
        squared = torch.baddbmm(lengths + lengths.mT, channels, channels.mT, alpha=-2)
        distances = squared.clamp_min(_EPSILON).sqrt()
        # The matrix is symmetric, so its row means are its column means.
        means = distances.mean(2, keepdim=True)
        means = means - means.mean(1, keepdim=True) / 2
        return (distances - means - means.mT).flatten(1).index_select(1, self.upper)
