"""DN4 (Li et al. 2019): an image-to-class measure over local descriptors."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz

_PADDING = -4.0
_LEAST_ROWS = 256


class Dn4(fsz.Head):
    """Sums, over a query's descriptors, the cosines to their nearest ones in the class."""

    needs_maps = True

    def __init__(self, neighbours: fsz.Count = 3, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.neighbours, self.scale = neighbours, scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        asking = F.normalize(query.flatten(3).mT, dim=3)  # [E, Q, positions, C]
        rows, pools = F.pad(asking, (0, 1), value=1).flatten(1, 2), task.once(_pools)
        sums = self._sums if torch.compiler.is_exporting() else self._sums_in_chunks
        return self.scale * sums(rows, pools).unflatten(1, asking.shape[1:3]).sum(2)

    def _sums(self, rows: Tensor, pools: Tensor) -> Tensor:
        """Descriptors `[E, R, C]` and each class's `[E, W, P, C]` to `[E, R, W]`."""
        cosines = (rows @ pools.flatten(1, 2).mT).unflatten(2, pools.shape[1:3])
        nearest = cosines.topk(min(self.neighbours, pools.shape[2]), sorted=False).values
        return nearest.masked_fill(nearest < _PADDING / 2, 0).sum(3)

    def _sums_in_chunks(self, rows: Tensor, pools: Tensor) -> Tensor:
        """On a CPU, a chunk's cosines stay in the cache from the product to the selection."""
        room = fsz.working_bytes(rows.device) // 16  # in numbers
        episodes, ways, size, _ = pools.shape
        some_rows = min(rows.shape[1], max(_LEAST_ROWS, room // (episodes * ways * size)))
        some_ways = max(1, room // (episodes * some_rows * size))
        parts = rows.split(some_rows, 1)
        by_ways = [
            torch.cat([self._sums(part, classes) for part in parts], 1)
            for classes in pools.split(some_ways, 1)
        ]
        return torch.cat(by_ways, 2)


def _pools(task: fsz.Task) -> Tensor:
    """Each class's unit descriptors, `[E, W, P, C + 1]`."""
    pools = F.normalize(task.slots.flatten(4).mT, dim=4)  # [E, W, M, positions, C]
    # One more channel lets the product itself push padding below every cosine.
    padding = _PADDING * (~task.slot_mask).to(pools.dtype)[..., None, None]
    return torch.cat([pools, padding.expand(*pools.shape[:4], 1)], 4).flatten(2, 3)
