"""R2-D2 (Bertinetto et al. 2019): ridge regression onto the support labels, in closed form."""

import math

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

import fsz


def ridge_regression(x: Tensor, y: Tensor, penalty: Tensor) -> Tensor:
    """(XᵀX + λI)⁻¹ XᵀY: `[E, N, D]` and `[E, N, W]` to `[E, D, W]`."""

    def solved(gram: Tensor, right: Tensor) -> Tensor:
        ridge = penalty * torch.eye(gram.shape[1], device=x.device)
        return torch.linalg.solve_ex(gram + ridge, right).result

    # The Woodbury form inverts the smaller of the two Gram matrices.
    few = x.shape[1] <= x.shape[2]
    return x.mT @ solved(x @ x.mT, y) if few else solved(x.mT @ x, x.mT @ y)


class Ridge(fsz.Head):
    """λ and the logits' scale α are learned. The paper's shift β cannot change a softmax."""

    def __init__(self, penalty: PositiveFloat = 10.0, scale: PositiveFloat = 20.0) -> None:
        super().__init__()
        self.log_penalty = nn.Parameter(torch.tensor(math.log(penalty)))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        _, ways, shots = task.mask.shape
        x = (task.support * task.mask.unsqueeze(3)).flatten(1, 2)  # a row of zeros has no effect
        y = torch.eye(ways, device=x.device, dtype=x.dtype).repeat_interleave(shots, 0)
        weights = ridge_regression(x, y.expand(len(x), -1, -1), self.log_penalty.exp())
        return (self.log_scale.exp() * weights.mT @ query.mT).mT
