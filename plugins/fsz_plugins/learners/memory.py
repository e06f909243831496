"""MahiNet's Algorithm 1: train the attention while a memory of features is rewritten."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.memory_knn import MemoryKnn
from fsz_plugins.learners.supervised import Supervised

_KMEANS_ROUNDS = 10


@dataclass(kw_only=True)
class Memory(Supervised):
    """The backbone and both MLPs stay as pretraining left them."""

    sequential = True

    gamma: Annotated[float, Field(ge=0, le=1)] = 0.95
    mu: PositiveFloat = 1.05
    eta: PositiveFloat = 0.95
    clusters: fsz.Count = 3

    def check(self, model: fsz.Model) -> None:
        if not isinstance(model.head, MemoryKnn) or model.transforms:
            raise fsz.InputError("The learner 'memory' needs the head memory-knn and no transform.")

    def parameters(self, model: fsz.Model) -> Iterable[nn.Parameter]:
        return cast(MemoryKnn, model.head).knn.parameters()

    @torch.no_grad()
    def start(self, model: fsz.Model, data: fsz.TrainingData) -> None:
        head, everything = cast(MemoryKnn, model.eval().head), np.arange(len(data))
        batches = np.array_split(everything, data.steps_per_epoch(self.batch))
        features = torch.cat([data.features(batch, augmented=False) for batch in batches])
        everyone = features.new_ones(len(data), dtype=torch.bool)
        head.memory, head.filled = k_means(
            features, everyone, _by_class(data), head.filled.shape[1]
        )
        # An image is seen once an epoch, so the cache of Eq. 12 is a row and a flag for each.
        self.state = {
            "cache": features,
            "cached": features.new_zeros(len(data), dtype=torch.bool),
            "utility": torch.ones_like(head.filled, dtype=features.dtype),
        }

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        head, batch = cast(MemoryKnn, model.eval().head), data.batch(step, self.batch)
        with torch.no_grad():
            features, labels = data.features(batch), data.labels(batch)
        loss = self.descend(model, data, features, labels)
        with torch.no_grad():
            logits, closeness = head.recall(features[None])
            rows = torch.arange(len(batch), device=data.device)
            own = closeness[0].unflatten(1, head.filled.shape)[rows, labels]
            nearest = own.masked_fill(~head.filled[labels], -torch.inf).argmax(1)
            correct = logits[0].argmax(1) == labels
            images = fsz.upload(batch, data.device)
            self.write(head, features, labels, nearest, correct, images)
            if (step + 1) % data.steps_per_epoch(self.batch) == 0:
                self.replace_slots(head, _by_class(data))
        return loss

    def write(
        self,
        head: MemoryKnn,
        features: Tensor,
        labels: Tensor,
        nearest: Tensor,
        correct: Tensor,
        images: Tensor,
    ) -> None:
        """Eqs. 11 to 13 for a batch, exactly as if its samples came one after another."""
        memory, utility = head.memory.flatten(0, 1), self.state["utility"].view(-1)
        slots = labels * head.memory.shape[1] + nearest
        # Each later merge into a slot shrinks a sample's share by γ. The old value keeps the rest.
        later = ((slots.unsqueeze(1) == slots) & correct).triu_(1).sum(1, dtype=features.dtype)
        shares = (1 - self.gamma) * self.gamma**later * correct
        pulls = shares.unsqueeze(1) * (features - memory.index_select(0, slots))
        memory.scatter_add_(0, slots.unsqueeze(1).expand_as(pulls), pulls)
        factors = torch.full_like(shares, self.eta).masked_fill_(correct, self.mu)
        utility.scatter_reduce_(0, slots, factors, "prod")
        self.state["cache"][images], self.state["cached"][images] = features, ~correct

    def replace_slots(self, head: MemoryKnn, members: Tensor) -> None:
        """Lines 11 to 15: the cache's centroids replace each class's least used slots."""
        cached, utility = self.state["cached"], self.state["utility"]
        count = min(self.clusters, utility.shape[1])
        centroids, real = k_means(self.state["cache"], cached, members, count)
        slots = (utility * head.filled).argsort(dim=1, stable=True)[:, :count]
        place = torch.arange(len(slots), device=slots.device).unsqueeze(1), slots
        head.memory[place] = centroids.where(real.unsqueeze(2), head.memory[place])
        head.filled[place] = head.filled[place] | real
        cached.zero_()
        utility.fill_(1)


def _by_class(data: fsz.TrainingData) -> Tensor:
    """Each class's images `[classes, most]`, padded with -1."""
    counts = data.subset.counts[:, None]
    ranks = np.arange(counts.max())
    members = np.where(ranks < counts, counts.cumsum(0) - counts + ranks, -1)
    return fsz.upload(members, data.device)


def k_means(points: Tensor, counted: Tensor, members: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Lloyd's algorithm in every class at once, from evenly spaced members.

    Only the `counted` points take part, and `members` lists each class's as `_by_class` does.
    Returns centroids `[classes, k, D]`, and which exist: a class with fewer than k points has only
    that many. No shape depends on a value, so a GPU never has to wait.
    """
    members = F.pad(members, (0, max(0, k - members.shape[1])), value=-1)
    present = counted[members] & (members >= 0)
    counts = present.sum(1, keepdim=True)
    members = members.gather(1, (~present).byte().argsort(dim=1, stable=True))
    ranks = torch.arange(members.shape[1], device=points.device)
    present, real = ranks < counts, ranks[:k] < counts
    padded = points[members] * present.unsqueeze(2)
    first = ranks[:k] * counts.clamp_min(k) // k
    centroids = padded.take_along_dim(first.unsqueeze(2), 1)
    for _ in range(_KMEANS_ROUNDS):
        distances = fsz.squared_distances(centroids, padded).masked_fill(
            ~real[..., None], torch.inf
        )
        chosen = (distances.argmin(1, keepdim=True) == ranks[:k, None]) & present.unsqueeze(1)
        sizes = chosen.sum(2, keepdim=True)
        means = chosen.to(points.dtype) @ padded / sizes.clamp_min(1)
        centroids = means.where(sizes > 0, centroids)
    return centroids, real
