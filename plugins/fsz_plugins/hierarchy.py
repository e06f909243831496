"""MahiNet's coarse classifier and factorised probability (Liu et al. 2020, Eqs. 5 to 7)."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

import fsz


class Hierarchy(fsz.Wrapper):
    """A coarse logit is the `mlp`'s, plus with `knn` a pooling of its fine classes' logits.

    The MLP learns on the training classes, and is far surer of a new class than it should be. So
    in a prediction the coarse evidence counts as `worth` shots, and fades as real ones come.
    """

    needs_hierarchy = True
    former_defaults = MappingProxyType({"worth": "full"})

    def __init__(
        self,
        context: fsz.Context,
        pool: Literal["logsumexp", "max"] = "logsumexp",
        mlp: bool = True,
        knn: bool = True,
        loss: Literal["sum", "product"] = "sum",
        worth: NonNegativeFloat | Literal["full"] = 1.5,
    ) -> None:
        super().__init__()
        if not (mlp or knn):
            raise fsz.InputError(
                "The hierarchy needs hierarchy.mlp or hierarchy.knn. Set one true."
            )
        self.pool, self.summed = pool if knn else None, loss == "sum"
        self.worth = worth
        self.known = len(context.coarse)
        self.mlp = nn.Linear(context.dim, self.known) if mlp and self.known else None
        if self.mlp:
            nn.init.zeros_(self.mlp.weight)
            nn.init.zeros_(self.mlp.bias)

    def forward(self, logits: Tensor, query: Tensor, task: fsz.Task) -> Tensor:
        if self.worth == "full":
            return self._product(logits, query, task)
        shots = task.mask.sum(2).to(logits.dtype).mean(1).clamp_min(1)
        return self._product(logits, query, task, (self.worth / shots).clamp_max(1))

    def _product(
        self, logits: Tensor, query: Tensor, task: fsz.Task, weight: Tensor | int = 1
    ) -> Tensor:
        """log P(y) = a_y - logsumexp(a of y's siblings) + b_z - logsumexp(b), Eqs. 6 and 7.

        So each fine logit moves by its coarse logit minus its siblings' logsumexp, and one softmax
        over all ways does the rest. A task with a coarse class new to the model does not move.
        """
        logits = logits.mT  # [E, W, Q]
        coarse = task.coarse.unsqueeze(2).expand_as(logits)
        shift = self._pooled_minus_logsumexp(logits, coarse, task.coarse_count)
        if self.mlp:
            rows = task.coarse.clamp_max(self.known - 1)
            shift = shift + self.mlp.weight[rows] @ query.mT + self.mlp.bias[rows].unsqueeze(2)
        weight = weight * (task.coarse < self.known).all(1)
        return (logits + weight[:, None, None] * shift).log_softmax(1).mT

    def _pooled_minus_logsumexp(self, logits: Tensor, coarse: Tensor, count: int) -> Tensor | int:
        if self.pool == "logsumexp":
            return 0
        groups = logits.new_zeros(len(logits), count, logits.shape[2])
        peak = (groups - torch.inf).scatter_reduce(1, coarse, logits, "amax").gather(1, coarse)
        excess = groups.scatter_add(1, coarse, (logits - peak).exp()).gather(1, coarse).log()
        return -excess if self.pool == "max" else -excess - peak

    def loss(
        self, inner: Tensor, logits: Tensor, labels: Tensor, query: Tensor, task: fsz.Task
    ) -> Tensor:
        """Section 5.3.1's sum of the fine and the coarse loss, or the log of Eq. 6's product."""
        product = self._product(logits, query, task)
        if not self.summed:
            return fsz.cross_entropy(product, labels)
        real = labels != fsz.IGNORED
        strangers = task.coarse.unsqueeze(1) != task.coarse.gather(1, labels * real).unsqueeze(2)
        coarse = product.masked_fill(strangers, -torch.inf).logsumexp(2)
        return inner - (coarse * real).sum() / real.sum()

    def note(self, new_names: Sequence[str | None]) -> str | None:
        if not new_names:
            return None
        names = fsz.listed(("none given" if name is None else name for name in new_names), 3)
        return (
            f"In tasks with a coarse class that training never saw ({names}), the hierarchy "
            "shaped training only."
        )
