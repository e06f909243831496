"""The three memories of MahiNet's Table V. The first is ProtoNet's Eq. 1."""

import torch
from torch import Tensor

import fsz


class Mean(fsz.Prototypes):
    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return fsz.masked_mean(support, mask).unsqueeze(2), mask.any(2, keepdim=True)


class All(fsz.Prototypes):
    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return support, mask


class MeanAndAll(Mean):
    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, present = super().forward(support, mask)
        return torch.cat([mean, support], 2), torch.cat([present, mask], 2)
