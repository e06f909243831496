"""The three memories of MahiNet's Table V. The first is ProtoNet's Eq. 1."""

import torch
from torch import Tensor

import fsz


class Mean(fsz.Prototypes):
    takes_rows = True

    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return fsz.masked_mean(support, mask).unsqueeze(2), mask.any(2, keepdim=True)

    def of_rows(self, shots: fsz.Shots) -> tuple[Tensor, Tensor]:
        return shots.class_means().unsqueeze(2), shots.counts > 0


class All(fsz.Prototypes):
    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        return support, mask


class MeanAndAll(Mean):
    takes_rows = False

    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        mean, present = super().forward(support, mask)
        return torch.cat([mean, support], 2), torch.cat([present, mask], 2)
