"""The feature transforms of SimpleShot (Wang et al. 2019)."""

import torch
from torch import Tensor
from torch.nn import functional as F

import fsz


class Center(fsz.Transform):
    fitted = True
    mean: Tensor

    def __init__(self, context: fsz.Context) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(context.dim))

    def fit(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        return features - self.mean


class UnitLength(fsz.Transform):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1)
