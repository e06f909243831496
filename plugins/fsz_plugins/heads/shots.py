"""A support set as a table of examples, for heads that fit a classifier to it."""

from typing import NamedTuple

import torch
from torch import Tensor

import fsz


class Shots(NamedTuple):
    """N counts the padding too, whose rows are zeros."""

    features: Tensor  # [E, N, D]
    labels: Tensor  # [E, N, W], one-hot
    real: Tensor  # [E, N, 1]

    @classmethod
    def of(cls, task: fsz.Task) -> "Shots":
        _, ways, shots = task.mask.shape
        real = task.mask.flatten(1).unsqueeze(2).to(task.support.dtype)
        one_hot = torch.eye(ways, device=real.device, dtype=real.dtype).repeat_interleave(shots, 0)
        return cls(task.support.flatten(1, 2) * real, one_hot * real, real)

    def shares(self) -> Tensor:
        """Each shot's weight in a mean, `[E, N, 1]`."""
        return self.real / self.real.sum(1, keepdim=True)

    def mean(self, values: Tensor) -> Tensor:
        """Over the real shots: `[E, N, K]` to `[E, 1, K]`."""
        return self.shares().mT @ values

    def centred(self) -> Tensor:
        return (self.features - self.mean(self.features)) * self.real

    def spread(self) -> Tensor:
        """The mean squared distance from their mean, `[E, 1, 1]`, or 1 if they are all alike."""
        spread = self.mean(self.centred().square().sum(2, keepdim=True))
        return spread.where(spread > 0, 1)
