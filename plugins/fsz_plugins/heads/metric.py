"""ProtoNet's head (Snell et al. 2017, Eq. 2), and its cosine form."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz


def cosines(query: Tensor, points: Tensor) -> Tensor:
    """`[E, Q, D]` and `[E, P, D]` to `[E, Q, P]`."""
    lengths = query.norm(dim=-1).clamp_min(1e-12).unsqueeze(1)
    return (F.normalize(points, dim=-1) @ query.mT / lengths).mT


class Euclidean(fsz.Head):
    def __init__(self, squared: bool = False, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.squared, self.scale = squared, scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        squared = fsz.squared_distances(query, task.slots.flatten(1, 2))
        distances = squared if self.squared else fsz.root(squared)
        return fsz.best_slot(distances * -self.scale, task.slot_mask)


class Cosine(fsz.Head):
    def __init__(self, scale: PositiveFloat = 20.0, learn_scale: bool = False) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale)) if learn_scale else scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.scale * fsz.best_slot(cosines(query, task.slots.flatten(1, 2)), task.slot_mask)
