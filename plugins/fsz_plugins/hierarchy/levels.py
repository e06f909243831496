"""Sums and maxima over the ways that share an ancestor. Values are `[E, W, K]`."""

from typing import NamedTuple

import torch
from torch import Tensor

import fsz


class Level(NamedTuple):
    groups: Tensor
    """`[E, W]`. A way with no ancestor so deep is a group of its own."""
    limit: int
    """Every number in `groups` is below this."""
    present: Tensor
    """`[E, W, 1]`: whether the way has an ancestor here."""

    def _places(self, values: Tensor) -> Tensor:
        return self.groups.unsqueeze(2).expand_as(values)

    def totals(self, values: Tensor) -> Tensor:
        """Each group's, `[E, limit, K]`."""
        table = values.new_zeros(len(values), self.limit, values.shape[2])
        return table.scatter_add_(1, self._places(values), values)

    def sums(self, values: Tensor) -> Tensor:
        """Each way gets its group's."""
        return self.totals(values).gather(1, self._places(values))

    def maxima(self, values: Tensor) -> Tensor:
        table = values.new_full((len(values), self.limit, values.shape[2]), -torch.inf)
        places = self._places(values)
        return table.scatter_reduce(1, places, values, "amax").gather(1, places)

    def sizes(self, like: Tensor) -> Tensor:
        """`[E, W, 1]`."""
        return self.sums(torch.ones_like(self.present, dtype=like.dtype))


def parent_level(task: fsz.Task) -> Level:
    everyone = torch.ones_like(task.coarse, dtype=torch.bool).unsqueeze(2)
    return Level(task.coarse, task.coarse_count, everyone)


def all_levels(task: fsz.Task) -> list[Level]:
    """From the top."""
    if task.tree is None:
        return [parent_level(task)]
    nodes, ways = task.tree.nodes, task.coarse.shape[1]
    alone = nodes + torch.arange(ways, device=task.coarse.device)
    return [
        Level(ancestors.where(ancestors >= 0, alone), nodes + ways, (ancestors >= 0).unsqueeze(2))
        for ancestors in task.tree.ancestors[task.coarse].unbind(2)
    ]
