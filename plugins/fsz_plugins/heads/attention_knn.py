"""MahiNet's KNN classifier with a learned similarity (Liu et al. 2020, Eqs. 8 to 10)."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.metric import cosines

_GROUPS = 4
_FIRST_COSINE_SCALE = 10.0


class Attention(nn.Module):
    """`g` or `h`: two linear layers, group normalisation and a residual. It starts as identity."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        norm = nn.GroupNorm(math.gcd(dim, _GROUPS) if dim >= 4 * _GROUPS else 1, dim)
        nn.init.zeros_(norm.weight)
        self.layers = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim), norm)

    def forward(self, features: Tensor) -> Tensor:
        return features + self.layers(features.flatten(0, -2)).view(features.shape)


class AttentionKnn(fsz.Head):
    def __init__(
        self,
        context: fsz.Context,
        top_k: fsz.Count = 1,
        attention: bool = True,
        metric: Literal["euclidean", "cosine"] = "euclidean",
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.g = Attention(context.dim) if attention else nn.Identity()
        self.h = Attention(context.dim) if attention else nn.Identity()
        first = torch.tensor(math.log(_FIRST_COSINE_SCALE))
        self.log_scale = nn.Parameter(first) if metric == "cosine" else None

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.class_scores(self.closeness(query, task.slots), task.slot_mask)

    def closeness(self, query: Tensor, slots: Tensor) -> Tensor:
        """`[E, Q, W * M]`, in the order of Eq. 8's similarity but before any square root."""
        query, slots = self.g(query), self.h(slots.flatten(1, 2))
        if self.log_scale is None:
            return -fsz.squared_distances(query, slots)
        return cosines(query, slots)

    def class_scores(self, closeness: Tensor, slot_mask: Tensor) -> Tensor:
        """Eq. 9. A class with fewer than K slots scores K times their mean."""
        if self.top_k == 1:
            return self._similarity(fsz.best_slot(closeness, slot_mask))
        present = slot_mask.unsqueeze(1)
        closeness = closeness.unflatten(2, slot_mask.shape[1:]).masked_fill(~present, -torch.inf)
        top = closeness.topk(min(self.top_k, slot_mask.shape[2])).values
        real = ~top.isneginf()
        return self.top_k * (self._similarity(top.where(real, 0)) * real).sum(-1) / real.sum(-1)

    def _similarity(self, closeness: Tensor) -> Tensor:
        """Eq. 8."""
        return -fsz.root(-closeness) if self.log_scale is None else self.log_scale.exp() * closeness

    def exhibit(self, task: fsz.Task) -> dict[str, Tensor]:
        return memory_exhibit(task, task.slots[0], task.slot_mask[0])


def memory_exhibit(task: fsz.Task, slots: Tensor, slot_mask: Tensor) -> dict[str, Tensor]:
    """What the paper's Figure 3 shows: slots `[W, M, D]` among the images' features."""
    return {
        "image_features": task.support[0][task.mask[0]].half(),
        "image_classes": task.mask[0].nonzero()[:, 0],
        "slot_features": slots[slot_mask].half(),
        "slot_classes": slot_mask.nonzero()[:, 0],
    }
