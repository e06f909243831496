"""g and h as linear maps that are fitted to the training classes in closed form.

Class means are taken to be Gaussian, and images Gaussian around their class's. In a basis where
images vary by 1, class means vary by b along each axis (Ioffe 2006). With K shots, their mean is
then best shrunk by a = b / (b + 1 / K), and a new image varies around that by v = 1 + b (1 - a).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins.class_statistics import LONGEST_VECTOR, ClassStatistics, mean_variance, widened

_SHARE_OF_BETWEEN, _WIDENING = 0.8, 0.1
"""New classes differ less along the training classes' directions, and more along others."""
_SCALE = 0.6
_LEAST = 1e-6


class FittedAttention(nn.Module):
    centre: Tensor
    basis: Tensor
    between: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        if dim > LONGEST_VECTOR:
            raise fsz.InputError(
                f"Fitted attention takes vectors of up to {LONGEST_VECTOR:,} numbers, not {dim:,}. "
                "Lower --image-size, or pass --set head.attention=false."
            )
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("basis", torch.eye(dim))
        self.register_buffer("between", torch.ones(dim))

    def fit(self, found: ClassStatistics) -> None:
        between = widened(
            _SHARE_OF_BETWEEN * found.between, _WIDENING * mean_variance(found.between)
        )
        whitening = torch.linalg.cholesky(found.within).inverse()
        variances, axes = torch.linalg.eigh(whitening @ between @ whitening.T)
        self.centre.copy_(found.centre)
        self.basis.copy_(whitening.T @ axes)
        self.between.copy_(variances.clamp_min(_LEAST))

    def keys(self, slots: Tensor, shots: Tensor) -> Tensor:
        """`[E, P, D]` to vectors whose product with a query, less the centre, is g(f)·h(M).

        `shots` is `[E, 1, 1]`. Each h(M) has the length that a shrunken mean has on average, since
        its own says more of the shots' noise than of the class.
        """
        shrinkage = self.between / (self.between + 1 / shots)
        spread = (1 + self.between * (1 - shrinkage)).sqrt()
        length = (shrinkage * self.between / spread.square()).sum(2, keepdim=True).sqrt()
        h = F.normalize((slots - self.centre) @ self.basis * (shrinkage / spread), dim=2)
        return h * (_SCALE * length / spread) @ self.basis.T
