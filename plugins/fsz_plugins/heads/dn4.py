"""DN4 (Li et al. 2019): an image-to-class measure over local descriptors."""

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz


class Dn4(fsz.Head):
    """Sums, over a query's descriptors, the cosines to their nearest ones in the class."""

    needs_maps = True

    def __init__(self, neighbours: fsz.Count = 3, scale: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.neighbours, self.scale = neighbours, scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        positions = query.shape[-2] * query.shape[-1]
        asking = F.normalize(query.flatten(3).mT, dim=3)  # [E, Q, positions, C]
        pools = F.normalize(task.slots.flatten(4).mT, dim=4).flatten(1, 3)
        padding = task.slot_mask.to(query.dtype).log().repeat_interleave(positions, 2)
        count = min(self.neighbours, padding.shape[2])

        def scores(chunk: Tensor) -> Tensor:
            cosines = torch.baddbmm(padding.flatten(1)[:, None], chunk.flatten(1, 2), pools.mT)
            nearest = cosines.unflatten(2, padding.shape[1:]).topk(count, sorted=False).values
            return (
                nearest.nan_to_num(torch.nan, neginf=0).sum(3).unflatten(1, (-1, positions)).sum(2)
            )

        if torch.compiler.is_exporting():
            return self.scale * scores(asking)
        size = max(1, fsz.working_bytes(query.device) // (4 * positions * padding.numel()))
        return self.scale * torch.cat([scores(chunk) for chunk in asking.split(size, 1)], 1)
