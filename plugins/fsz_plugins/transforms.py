"""The feature transforms of SimpleShot (Wang et al. 2019) and PT-MAP (Hu et al. 2021)."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz


class Center(fsz.Transform):
    """Unless `required`, it does nothing in a model that has no training of its own."""

    mean: Tensor

    def __init__(self, context: fsz.Context, required: bool = True) -> None:
        super().__init__()
        self.fitted = required
        self.register_buffer("mean", torch.zeros(context.dim))

    def fit(self, features: Tensor) -> None:
        self.mean.copy_(features.mean(0))

    def forward(self, features: Tensor) -> Tensor:
        return features - self.mean


class UnitLength(fsz.Transform):
    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features, dim=-1)


class Power(fsz.Transform):
    """PT-MAP's power transform, which makes non-negative features more nearly Gaussian."""

    def __init__(self, exponent: PositiveFloat = 0.5) -> None:
        super().__init__()
        self.exponent = exponent

    def forward(self, features: Tensor) -> Tensor:
        return (features.relu() + 1e-6) ** self.exponent
