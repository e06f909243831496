"""R2-D2 (Bertinetto et al. 2019): ridge regression onto the support labels, in closed form."""

import math
from collections.abc import Callable
from types import MappingProxyType

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz


def ridge_regression(x: Tensor, y: Tensor, penalty: Tensor | float) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀY: `[E, N, D]` and `[E, N, W]` to `[E, D, W]`."""
    # The Woodbury form inverts the smaller of the two Gram matrices.
    if x.shape[1] <= x.shape[2]:
        return x.mT @ solve_ridge(x @ x.mT, y, penalty)
    return solve_ridge(x.mT @ x, x.mT @ y, penalty)


def ridge_inverse(x: Tensor, penalty: Tensor | float) -> Tensor:
    """X (XᵀX + λI)⁻¹, `[E, N, D]`, whose transpose turns any targets into weights."""
    if x.shape[1] <= x.shape[2]:
        return solve_ridge(x @ x.mT, x, penalty)
    identity = torch.eye(x.shape[2], device=x.device, dtype=x.dtype).expand(len(x), -1, -1)
    return x @ solve_ridge(x.mT @ x, identity, penalty)


def onto_labels(
    shots: fsz.Shots, regressors: Callable[[fsz.Shots], Tensor], penalty: Tensor | float
) -> Tensor:
    """`ridge_regression` onto one-hot labels, which many shots never build: XᵀY sums each class."""
    if len(shots) <= regressors(shots[:1]).shape[2]:
        return ridge_regression(regressors(shots) * shots.real, shots.labels, penalty)
    return solve_ridge(gram_of(shots, regressors), shots.class_sums(regressors).mT, penalty)


def gram_of(shots: fsz.Shots, regressors: Callable[[fsz.Shots], Tensor]) -> Tensor:
    """XᵀX."""

    def of_part(part: fsz.Shots) -> Tensor:
        x = regressors(part) * part.real
        return x.mT @ x

    return shots.total(of_part)


def under_covariance(
    shots: fsz.Shots, residuals: Callable[[fsz.Shots], Tensor], directions: Tensor, penalty: Tensor
) -> Tensor:
    """(I + RᵀR / λ)⁻¹ `directions`, both `[E, D, W]`."""
    if len(shots) > directions.shape[1]:
        return solve_ridge(gram_of(shots, residuals) / penalty, directions, 1)
    r = residuals(shots) * shots.real
    return directions - ridge_regression(r, r @ directions, penalty)  # Woodbury's identity


def solve_ridge(gram: Tensor, right: Tensor, penalty: Tensor | float) -> Tensor:
    """(`gram` + λI)⁻¹ `right`."""
    ridge = penalty * torch.eye(gram.shape[1], device=gram.device, dtype=gram.dtype)
    return torch.linalg.solve_ex(gram + ridge, right).result


class Ridge(fsz.Head):
    """λ and the logits' scale α are learned. The paper's shift β cannot change a softmax.

    `bias` is the authors' column of ones. If `relative`, λ counts in the shots' mean squared
    distance from their mean, and so suits features of any size.
    """

    takes_rows, reads_slots = True, False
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
        solution = task.once(self._solution)
        return torch.baddbmm(solution[:, -1:].mT, solution[:, :-1].mT, query.mT).mT

    def _solution(self, task: fsz.Task) -> Tensor:
        def regressors(part: fsz.Shots) -> Tensor:
            return torch.cat([part.features, part.real * self.bias], 2)

        penalty = self.log_penalty.exp() * (task.shots.spread() if self.relative else 1)
        return onto_labels(task.shots, regressors, penalty) * self.log_scale.exp()
