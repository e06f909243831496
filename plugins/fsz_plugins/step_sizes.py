"""The inner loop's α for each weight."""

import torch
from torch import Tensor, nn

import fsz
from fsz_plugins.derivatives import Weights

OF_TASK = "task:"
"""Marks those of θ that the head made for this episode."""


class StepSizes(nn.ParameterDict):
    """Its parameters, if any, are Meta-SGD's: each scales one weight's α by one plus itself."""

    def __init__(self, lr: float, head_lr: float, clip: float) -> None:
        super().__init__()
        self.lr, self.head_lr, self.clip = lr, head_lr, clip

    def learn(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self[name.replace(".", "/")] = nn.Parameter(torch.zeros_like(weight))

    def fixed(self, gradient: Weights, head_factor: int) -> dict[str, Tensor | float]:
        """Before Meta-SGD's factors."""
        if not self.head_lr:
            return dict.fromkeys(gradient, self._clipped(gradient))
        others = {name: each for name, each in gradient.items() if not name.startswith(OF_TASK)}
        of_head: dict[str, Tensor | float] = dict.fromkeys(gradient, self.head_lr * head_factor)
        return of_head | dict.fromkeys(others, self._clipped(others))

    def learned(self, name: str, alpha: Tensor | float) -> Tensor | float:
        key = name.replace(".", "/")
        return alpha * (1 + self[key]) if key in self else alpha

    def _clipped(self, gradient: Weights) -> Tensor | float:
        """`lr`, shrunk as if the gradient were no longer than `clip`."""
        if not (self.clip and gradient):
            return self.lr
        length = fsz.root(torch.stack([each.square().sum() for each in gradient.values()]).sum())
        return self.lr * self.clip / length.clamp_min(self.clip)


@torch.no_grad()
def shared_by_ways(model: fsz.Model) -> Weights:
    """Blanks for the weights that the head makes in an episode. An axis that grows has length 1."""

    def shapes(ways: int) -> dict[str, torch.Size]:
        mask = torch.ones(1, ways, ways, dtype=torch.bool)
        support = torch.randn(*mask.shape, *model.feature_shape)
        coarse = torch.zeros(1, ways, dtype=torch.int64)
        task = model.eval().prepare(fsz.Episodes(support, mask, support[0], coarse, 1, True))
        return {name: weight.shape for name, weight in task.weights.items()}

    few, more = shapes(2), shapes(3)
    return {
        OF_TASK + name: torch.zeros(
            [a if a == b else 1 for a, b in zip(few[name], more[name], strict=True)]
        )
        for name in few
    }
