"""FEAT (Ye et al. 2020): a Transformer adapts the prototypes to each other."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz


class Feat(fsz.Head):
    """The defaults are the authors' for Conv-4 at five shots."""

    takes_rows = True

    def __init__(
        self,
        context: fsz.Context,
        temperature: PositiveFloat = 32.0,
        contrast: NonNegativeFloat = 0.1,
        contrast_temperature: PositiveFloat = 64.0,
        dropout: NonNegativeFloat = 0.5,
    ) -> None:
        super().__init__()
        self.temperature, self.contrast = temperature, contrast
        self.contrast_temperature = contrast_temperature
        self.project = nn.Linear(context.dim, 3 * context.dim, bias=False)
        self.output = nn.Sequential(nn.Linear(context.dim, context.dim), nn.Dropout(dropout))
        self.norm = nn.LayerNorm(context.dim)

    def adapt(self, members: Tensor, allowed: Tensor | None = None) -> Tensor:
        """One head of self-attention over each set `[E, N, D]`."""
        queries, keys, values = self.project(members).chunk(3, 2)
        scores = queries @ keys.mT / members.shape[2] ** 0.5
        scores = scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)
        attention = F.dropout(scores.softmax(2), 0.1, self.training)
        return self.norm(members + self.output(attention @ values))

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return fsz.squared_distances(query, task.once(self._centres)) / -self.temperature

    def _centres(self, task: fsz.Task) -> Tensor:
        fsz.require_table(task.slots.shape[1], task.slots.shape[1], copies=2)
        return self.adapt(fsz.masked_mean(task.slots, task.slot_mask))

    def loss(self, logits: Tensor, labels: Tensor, query: Tensor, task: fsz.Task) -> Tensor:
        """Adds the contrastive term: images stay near the mean of their class, once adapted."""
        ways = torch.arange(task.mask.shape[1], device=labels.device)
        owners = torch.cat([ways[:, None].where(task.mask, fsz.IGNORED).flatten(1), labels], 1)
        members = torch.cat([task.support.flatten(1, 2), query], 1)
        adapted = self.adapt(members, owners.unsqueeze(1) == owners.unsqueeze(2))
        centres = (
            F.normalize((owners.unsqueeze(1) == ways[:, None]).to(query.dtype), 1, 2) @ adapted
        )
        contrast = fsz.cross_entropy(
            fsz.squared_distances(members, centres) / -self.contrast_temperature, owners
        )
        return super().loss(logits, labels, query, task) + self.contrast * contrast
