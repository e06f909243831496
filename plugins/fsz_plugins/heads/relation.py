"""The relation module of Sung et al. 2018."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fsz

_TRAINING_PAIR_BYTES = 256 << 20


def _halving(side: int) -> nn.Module:
    return nn.MaxPool2d(2) if side > 1 else nn.Identity()


def _channels_last(maps: Tensor, episodes: int) -> Tensor:
    return maps.permute(0, 2, 3, 1).contiguous().unflatten(0, (episodes, -1))


class Relation(fsz.Head):
    """Two convolutional blocks and two linear layers on each pair of a query and a slot."""

    needs_maps = True

    def __init__(
        self,
        context: fsz.Context,
        width: fsz.Width = 64,
        hidden: fsz.Width = 8,
        loss: Literal["cross-entropy", "mse"] = "cross-entropy",
    ) -> None:
        super().__init__()
        channels, side, _ = context.map_shape or (1, 1, 1)
        self.mse = loss == "mse"
        # The first convolution is linear in the concatenated pair, so each half is applied once.
        self.of_query = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.of_slot = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.rest = nn.Sequential(
            *(_halving(side), nn.ReLU()),
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)),
            *(_halving(side // 2), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(width * max(1, side // 4) ** 2, hidden), nn.ReLU(), nn.Linear(hidden, 1)),
        )

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        queries, slots = self.of_query(query.flatten(0, 1)), task.once(self._slots)
        if not self.training:
            queries = self._normalised(queries) - self._normalised(torch.zeros_like(queries[:1]))
        queries = _channels_last(queries, len(query))
        if torch.compiler.is_exporting():  # an exported graph takes any number of queries
            return fsz.best_slot(self._pairs(queries, slots), task.slot_mask)
        # A training chunk is also BatchNorm's batch, so its size must not follow the free memory.
        room = _TRAINING_PAIR_BYTES if self.training else fsz.working_bytes(query.device) // 2
        chunks = queries.split(max(1, room // (4 * slots.numel())), 1)
        if self.training and len(chunks) > 1:
            scores = [checkpoint(self._pairs, c, slots, use_reentrant=False) for c in chunks]
        else:
            scores = [self._pairs(chunk, slots) for chunk in chunks]
        return fsz.best_slot(torch.cat(scores, 1), task.slot_mask)

    def _slots(self, task: fsz.Task) -> Tensor:
        slots = self.of_slot(task.slots.flatten(0, 2))
        return _channels_last(slots if self.training else self._normalised(slots), len(task.slots))

    def _normalised(self, half: Tensor) -> Tensor:
        """With running statistics the normalisation is affine, so it splits over the halves too.

        Pooling drops an odd last row and column, which then need no adding.
        """
        kept = slice(max(1, half.shape[-1] // 2 * 2))
        return self.norm(half)[..., kept, kept]

    def _pairs(self, queries: Tensor, slots: Tensor) -> Tensor:
        """`[E, Q, H, W, C]` and `[E, P, H, W, C]` to scores `[E, Q, P]`, before the sigmoid."""
        pairs = queries.unsqueeze(2) + slots.unsqueeze(1)
        maps = pairs.flatten(0, 2).permute(0, 3, 1, 2)
        return self.rest(self.norm(maps) if self.training else maps).view(pairs.shape[:3])

    def loss(self, logits: Tensor, labels: Tensor, query: Tensor, task: fsz.Task) -> Tensor:
        if not self.mse:
            return super().loss(logits, labels, query, task)
        matches = labels.unsqueeze(2) == torch.arange(logits.shape[2], device=labels.device)
        errors = F.mse_loss(logits.sigmoid(), matches.to(logits.dtype), reduction="none").mean(2)
        real = labels != fsz.IGNORED
        return (errors * real).sum() / real.sum()
