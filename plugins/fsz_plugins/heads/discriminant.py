"""Linear discriminant analysis of the support set, with a shrunken covariance."""

from pydantic import PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.linear import Linear
from fsz_plugins.heads.ridge import ridge_regression


class Discriminant(Linear):
    """ProtoNet's squared distance, which counts less along directions in which shots vary.

    With R the shots' differences from their class means, the metric is (I + RᵀR / λ)⁻¹, and λ is
    `shrinkage` times their mean squared length. At one shot it is the Euclidean one.
    """

    def __init__(self, shrinkage: PositiveFloat = 2.0, scale: PositiveFloat = 0.1) -> None:
        super().__init__(scale=scale)
        self.shrinkage = shrinkage

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        centres = fsz.masked_mean(task.support, task.mask)
        residuals = ((task.support - centres.unsqueeze(2)) * task.mask.unsqueeze(3)).flatten(1, 2)
        spread = residuals.square().sum((1, 2)) / task.mask.sum((1, 2))
        penalty = (self.shrinkage * spread).where(spread > 0, 1)[:, None, None]
        directions = centres - fsz.origin_among(centres)
        explained = ridge_regression(residuals, residuals @ directions.mT, penalty).mT
        return self.nearest_centre(centres, directions - explained)
