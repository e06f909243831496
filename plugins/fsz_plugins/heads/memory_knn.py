"""MahiNet's fine classifier for supervised learning: the MLP's logits plus the KNN's."""

import torch
from torch import Tensor

import fsz
from fsz_plugins.heads.attention_knn import AttentionKnn, memory_exhibit
from fsz_plugins.heads.classifier import Classifier


class MemoryKnn(Classifier):
    """The learner `memory` writes the memory, of `slots` vectors a class (the paper's m)."""

    memory: Tensor
    filled: Tensor

    def __init__(
        self,
        context: fsz.Context,
        slots: fsz.Width = 12,
        top_k: fsz.Count = 1,
        attention: bool = True,
    ) -> None:
        super().__init__(context)
        self.knn = AttentionKnn(context, top_k, attention, "cosine")
        classes = len(context.classes)
        self.register_buffer("memory", torch.zeros(classes, slots, context.dim))
        self.register_buffer("filled", torch.ones(classes, slots, dtype=torch.bool))

    def recall(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """`[E, Q, D]` to the KNN's logits `[E, Q, W]`, and each slot's cosine `[E, Q, W * M]`."""
        closeness = self.knn.closeness(query.flatten(0, 1)[None], self.memory[None])
        logits = self.knn.class_scores(closeness, self.filled[None])
        return logits.reshape(*query.shape[:2], -1), closeness.reshape(*query.shape[:2], -1)

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return super().forward(query, task) + self.recall(query)[0]

    def exhibit(self, task: fsz.Task) -> dict[str, Tensor]:
        ways = task.mask.shape[1]
        return memory_exhibit(task, self.memory[:ways], self.filled[:ways])
