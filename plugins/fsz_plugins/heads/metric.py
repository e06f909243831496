"""ProtoNet's head (Snell et al. 2017, Eq. 2), and its cosine form."""

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz


def cosines(query: Tensor, points: Tensor) -> Tensor:
    """`[E, Q, D]` and `[E, P, D]` to `[E, Q, P]`."""
    return unit_cosines(query, F.normalize(points, dim=-1))


def unit_cosines(query: Tensor, units: Tensor) -> Tensor:
    """For points that have unit length already."""
    lengths = query.norm(dim=-1).clamp_min(1e-12).unsqueeze(1)
    return (units @ query.mT / lengths).mT


def unit_slots(task: fsz.Task) -> Tensor:
    return F.normalize(task.slots.flatten(1, 2), dim=2)


class Euclidean(fsz.Head):
    takes_rows = True

    def __init__(self, squared: bool = False, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.squared, self.scale = squared, scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        squared = fsz.squared_distances(query, task.slots.flatten(1, 2))
        distances = squared if self.squared else fsz.root(squared)
        return fsz.best_slot(distances * -self.scale, task.slot_mask)


class Cosine(fsz.Head):
    takes_rows = True

    def __init__(self, scale: PositiveFloat = 20.0, learn_scale: bool = False) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(scale)) if learn_scale else scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.scale * fsz.best_slot(
            unit_cosines(query, task.once(unit_slots)), task.slot_mask
        )
