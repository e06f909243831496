"""R2-D2 (Bertinetto et al. 2019): ridge regression onto the support labels, in closed form."""

import math
from types import MappingProxyType

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz
from fsz_plugins.heads.shots import Shots


def ridge_regression(x: Tensor, y: Tensor, penalty: Tensor | float) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀY: `[E, N, D]` and `[E, N, W]` to `[E, D, W]`."""
    # The Woodbury form inverts the smaller of the two Gram matrices.
    if x.shape[1] <= x.shape[2]:
        return x.mT @ solve_ridge(x @ x.mT, y, penalty)
    return solve_ridge(x.mT @ x, x.mT @ y, penalty)


def solve_ridge(gram: Tensor, right: Tensor, penalty: Tensor | float) -> Tensor:
    """(`gram` + λI)⁻¹ `right`."""
    ridge = penalty * torch.eye(gram.shape[1], device=gram.device, dtype=gram.dtype)
    return torch.linalg.solve_ex(gram + ridge, right).result


class Ridge(fsz.Head):
    """λ and the logits' scale α are learned. The paper's shift β cannot change a softmax.

    `bias` is the authors' column of ones. If `relative`, λ counts in the shots' mean squared
    distance from their mean, and so suits features of any size.
    """

    former_defaults = MappingProxyType({"bias": False, "relative": False})

    def __init__(
        self,
        penalty: PositiveFloat = 2.0,
        scale: PositiveFloat = 8.0,
        bias: bool = True,
        relative: bool = True,
    ) -> None:
        super().__init__()
        self.log_penalty = nn.Parameter(torch.tensor(math.log(penalty)))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.bias, self.relative = bias, relative

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        shots = Shots.of(task)
        penalty = self.log_penalty.exp() * (shots.spread() if self.relative else 1)
        x = torch.cat([shots.features, shots.real * self.bias], 2)
        solution = ridge_regression(x, shots.labels, penalty) * self.log_scale.exp()
        return torch.baddbmm(solution[:, -1:].mT, solution[:, :-1].mT, query.mT).mT
