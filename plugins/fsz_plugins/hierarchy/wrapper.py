"""MahiNet's coarse classifier and factorised probability (Liu et al. 2020, Eqs. 5 to 7)."""

from collections.abc import Sequence
from types import MappingProxyType
from typing import Literal

import torch
from pydantic import NonNegativeFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.class_statistics import LONGEST_VECTOR
from fsz_plugins.hierarchy.levels import Level, all_levels, parent_level
from fsz_plugins.hierarchy.refitting import likelihood_ratios
from fsz_plugins.hierarchy.relatives import Relatives

_NEVER = -1e30
_OVERLAP = 0.22
"""The share of a refitted MLP's evidence that a class's own shots give again."""


class Hierarchy(fsz.Wrapper):
    """A coarse logit is the `mlp`'s, plus with `knn` a pooling of its fine classes' logits.

    The MLP knows the training classes, and a new class only roughly. So in a prediction it counts
    as `worth` shots, and fades as real ones come. For coarse classes that training never saw, the
    votes of a class's `relatives` in the support set take its place, and fade likewise.

    Logits here are `[E, W, Q]`.
    """

    teaches_itself = takes_rows = True
    former_defaults = MappingProxyType(
        {"worth": "full", "relatives": 0.0, "refit": False, "levels": "parent"}
    )

    def __init__(
        self,
        context: fsz.Context,
        pool: Literal["logsumexp", "max"] = "logsumexp",
        mlp: bool = True,
        knn: bool = True,
        loss: Literal["sum", "product"] = "sum",
        worth: NonNegativeFloat | Literal["full"] = 1.25,
        relatives: NonNegativeFloat = 0.85,
        refit: bool = True,
        levels: Literal["all", "parent"] = "all",
    ) -> None:
        super().__init__()
        self.needs_hierarchy = mlp or pool == "max"  # the rest needs no training
        if not (mlp or knn):
            raise fsz.InputError(
                "The hierarchy needs hierarchy.mlp or hierarchy.knn. Set one true."
            )
        self.pool, self.summed = pool if knn else None, loss == "sum"
        self.worth, self.relatives, self.levels = worth, relatives, levels
        self.refit = refit and context.dim <= LONGEST_VECTOR
        self.known = len(context.coarse) if self.needs_hierarchy else 0
        self.mlp = nn.Linear(context.dim, self.known) if mlp and self.known else None
        if self.mlp:
            nn.init.zeros_(self.mlp.weight)
            nn.init.zeros_(self.mlp.bias)

    def _levels(self, task: fsz.Task) -> list[Level]:
        levels = all_levels(task)
        return levels if self.levels == "all" or not levels else [parent_level(task)]

    @torch.no_grad()
    def study(self, task: fsz.Task) -> None:
        if self.mlp and self.refit:
            weight, bias = likelihood_ratios(task, self._levels(task))
            self.mlp.weight[task.coarse[0]] = weight.to(self.mlp.weight)
            self.mlp.bias[task.coarse[0]] = bias.to(self.mlp.bias)

    def forward(self, logits: Tensor, query: Tensor, task: fsz.Task) -> Tensor:
        if not task.once(self._levels):
            return logits
        shots, logits = task.once(_shots_a_class), logits.mT
        weight = 1 if self.worth == "full" else (self.worth / shots.mean(1, True)).clamp_max(1)
        if relatives := task.once(self._relatives):
            new = (task.coarse >= self.known).unsqueeze(2).to(logits.dtype).mean(1, True)
            noise = shots.reciprocal().mean(1, True)
            logits = relatives.joined(logits, query, self.relatives * new * noise)
        repeated: Tensor | int = 0
        if self.mlp and self.refit and len(task.shots):
            repeated = _OVERLAP * task.once(self._agreement)
        return self._product(logits, query, task, weight, repeated).mT

    def _agreement(self, task: fsz.Task) -> Tensor:
        """`[E, W, 1]`: how the MLP favours each class's coarse class, at the mean of its shots."""
        assert self.mlp
        means = task.shots.class_means()
        rows = self.mlp.weight[task.coarse.clamp_max(self.known - 1)]
        known = (task.coarse < self.known).unsqueeze(2)
        return (rows * (means - means.mean(1, True))).sum(2, True) * known

    @torch.no_grad()
    def _relatives(self, task: fsz.Task) -> Relatives | None:
        if self.relatives and task.coarse_count > self.known and len(task.shots):
            return Relatives.of(task.shots, task.once(self._levels))
        return None

    def _product(
        self,
        logits: Tensor,
        query: Tensor,
        task: fsz.Task,
        weight: Tensor | int = 1,
        repeated: Tensor | int = 0,
    ) -> Tensor:
        """log P(y) = a_y - logsumexp(a of y's siblings) + b_z - logsumexp(b), Eqs. 6 and 7.

        So each fine logit moves by its coarse logit minus its siblings' logsumexp, and one softmax
        over all ways does the rest. Each level above adds such a shift of its own.
        """
        if not self.known:
            return logits.log_softmax(1)
        shift = self._pooled_minus_logsumexp(logits, task)
        if self.mlp is not None:
            rows = task.coarse.clamp_max(self.known - 1)
            bias = self.mlp.bias[rows].unsqueeze(2) - repeated
            shift = shift + self.mlp.weight[rows] @ query.mT + bias
        moved = logits + weight * shift
        if task.coarse_count > self.known:
            moved = _with_new_ones_unmoved(moved, logits, (task.coarse >= self.known).unsqueeze(2))
        return moved.log_softmax(1)

    def _pooled_minus_logsumexp(self, logits: Tensor, task: fsz.Task) -> Tensor | int:
        if self.pool == "logsumexp":
            return 0
        levels = task.once(self._levels) if self.pool else [parent_level(task)]
        shift: Tensor | int = 0
        children, sizes = logits, torch.ones_like(logits[..., :1])
        for level in reversed(levels):
            peak = level.maxima(children)
            shift = shift - level.sums((children - peak).exp() / sizes).log()
            children, sizes = peak, level.sizes(logits)
        return shift if self.pool else shift - children

    def loss(
        self, inner: Tensor, logits: Tensor, labels: Tensor, query: Tensor, task: fsz.Task
    ) -> Tensor:
        """Section 5.3.1's sum of the fine and the coarse loss, or the log of Eq. 6's product."""
        product = self._product(logits.mT, query, task).mT
        if not self.summed:
            return fsz.cross_entropy(product, labels)
        levels = [*task.once(self._levels)[:-1], parent_level(task)]
        losses = [_loss_at(level, product, labels) for level in levels]
        return inner + torch.stack(losses).mean()

    def note(self, new_names: Sequence[str | None]) -> str | None:
        if list(new_names) == [None] and self.needs_hierarchy:
            return "Classes without a coarse class get no help from the hierarchy."
        if not (new_names and self.known):
            return None
        names = fsz.listed(("none given" if name is None else name for name in new_names), 3)
        instead = "the support set alone teaches them" if self.relatives else "they are left flat"
        return f"Training never saw some coarse classes ({names}), so {instead}."


def _loss_at(level: Level, log_probabilities: Tensor, labels: Tensor) -> Tensor:
    """The cross-entropy of the groups, from the ways' `[E, Q, W]`."""
    real = labels != fsz.IGNORED
    strangers = level.groups.unsqueeze(1) != level.groups.gather(1, labels * real).unsqueeze(2)
    own = log_probabilities.masked_fill(strangers, -torch.inf).logsumexp(2)
    return -(own * real).sum() / real.sum()


def _shots_a_class(task: fsz.Task) -> Tensor:
    """`[E, W, 1]`. A head over the training classes counts as one."""
    return task.shots.counts.clamp_min(1)


def _with_new_ones_unmoved(moved: Tensor, logits: Tensor, new: Tensor) -> Tensor:
    """Ways whose coarse class is new keep their probability, and the others share out the rest."""
    before, after = (each.masked_fill(new, _NEVER).logsumexp(1, True) for each in (logits, moved))
    return logits.where(new, moved + (before - after))
