"""MahiNet's Algorithm 1: train the attention while a memory of features is rewritten."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, cast

import numpy as np
import torch
from pydantic import Field, PositiveFloat
from torch import Tensor, nn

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
        centroids = k_means(features, data.labels(everything), *head.filled.shape)
        head.memory, head.filled = centroids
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
            images = torch.as_tensor(batch, device=data.device)
            self.write(head, features, labels, nearest, correct, images)
            if (step + 1) % data.steps_per_epoch(self.batch) == 0:
                self.replace_slots(head, data.labels(np.arange(len(data))))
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
        factors = utility.new_tensor([self.eta, self.mu])[correct.long()]
        utility.scatter_reduce_(0, slots, factors, "prod")
        self.state["cache"][images], self.state["cached"][images] = features, ~correct

    def replace_slots(self, head: MemoryKnn, labels: Tensor) -> None:
        """Lines 11 to 15: the cache's centroids replace each class's least used slots."""
        cached, utility = self.state["cached"], self.state["utility"]
        classes, count = len(utility), min(self.clusters, utility.shape[1])
        centroids, real = k_means(self.state["cache"][cached], labels[cached], classes, count)
        slots = (utility * head.filled).argsort(dim=1, stable=True)[:, :count]
        place = real.nonzero()[:, 0], slots[real]
        head.memory[place], head.filled[place] = centroids[real], True
        cached.zero_()
        utility.fill_(1)


def k_means(points: Tensor, labels: Tensor, classes: int, k: int) -> tuple[Tensor, Tensor]:
    """Lloyd's algorithm in every class at once, from evenly spaced members.

    `labels` is sorted. Returns centroids `[classes, k, D]`, and which exist: a class with fewer
    than k points has only that many.
    """
    counts = torch.bincount(labels, minlength=classes).unsqueeze(1)
    ranks = torch.arange(max(k, int(counts.max())), device=points.device)
    present, real = ranks < counts, ranks[:k] < counts
    padded = points.new_zeros(*present.shape, points.shape[1])
    padded[present] = points
    first = ranks[:k] * counts.clamp_min(k) // k
    centroids = padded.take_along_dim(first.unsqueeze(2), 1)
    for _ in range(_KMEANS_ROUNDS):
        distances = fsz.squared_distances(centroids, padded).masked_fill(
            ~real[..., None], torch.inf
        )
        members = (distances.argmin(1, keepdim=True) == ranks[:k, None]) & present.unsqueeze(1)
        sizes = members.sum(2, keepdim=True)
        means = members.to(points.dtype) @ padded / sizes.clamp_min(1)
        centroids = means.where(sizes > 0, centroids)
    return centroids, real
