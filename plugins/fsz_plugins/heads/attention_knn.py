"""MahiNet's KNN classifier with a learned similarity (Liu et al. 2020, Eqs. 8 to 10)."""

import math
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

import fsz
from fsz_plugins.class_statistics import ClassStatistics
from fsz_plugins.heads.fitted_attention import FittedAttention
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
    """The `nearest` share of a class's score is the paper's, and the rest goes by its slots' mean.

    `fitted` attention is computed after training, which goes by the distance to that mean alone.
    """

    def __init__(
        self,
        context: fsz.Context,
        top_k: fsz.Count = 1,
        attention: bool | Literal["fitted"] = True,
        metric: Literal["euclidean", "cosine"] = "euclidean",
        nearest: Annotated[float, Field(ge=0, le=1)] = 1.0,
    ) -> None:
        super().__init__()
        self.top_k, self.nearest = top_k, nearest
        self.g = Attention(context.dim) if attention is True else nn.Identity()
        self.h = Attention(context.dim) if attention is True else nn.Identity()
        self.maps = FittedAttention(context.dim) if attention == "fitted" else None
        first = torch.tensor(math.log(_FIRST_COSINE_SCALE))
        self.log_scale = nn.Parameter(first) if metric == "cosine" else None

    def study(self, task: fsz.Task) -> None:
        if self.maps:
            self.maps.fit(task.once(ClassStatistics.of))

    @property
    def _uses_maps(self) -> bool:
        return self.maps is not None and not self.training

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        only_mean = self.maps is not None and self.training
        query = self.g(query) if self.maps is None or only_mean else query - self.maps.centre
        nearest = 0 if only_mean else 1 if task.slot_mask.shape[2] == 1 else self.nearest
        scores: Any = 0
        if nearest > 0:
            closeness = self._closeness(query, task.once(self._slot_keys))
            scores = nearest * self.class_scores(closeness, task.slot_mask)
        if nearest < 1:
            of_mean = self._similarity(self._closeness(query, task.once(self._mean_keys)))
            scores = scores + (1 - nearest) * self.top_k * of_mean
        return scores

    def _slot_keys(self, task: fsz.Task) -> Tensor:
        return self._keys(task.slots.flatten(1, 2), task)

    def _mean_keys(self, task: fsz.Task) -> Tensor:
        return self._keys(fsz.masked_mean(task.slots, task.slot_mask), task)

    def _keys(self, slots: Tensor, task: fsz.Task) -> Tensor:
        if self.maps is None or self.training:
            return self.h(slots)
        noise = task.mask.sum(2, keepdim=True).to(slots.dtype).reciprocal().mean(1, keepdim=True)
        return self.maps.keys(slots, 1 / noise)

    def closeness(self, query: Tensor, slots: Tensor) -> Tensor:
        """`[E, Q, W * M]`, in the order of Eq. 8's similarity but before any square root."""
        return self._closeness(self.g(query), self.h(slots.flatten(1, 2)))

    def _closeness(self, query: Tensor, keys: Tensor) -> Tensor:
        if self._uses_maps:
            return (keys @ query.mT).mT
        if self.log_scale is None:
            return -fsz.squared_distances(query, keys)
        return cosines(query, keys)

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
        if self._uses_maps:
            return closeness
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
