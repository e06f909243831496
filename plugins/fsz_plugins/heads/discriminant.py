"""Linear discriminant analysis of the support set, with a shrunken covariance."""

from pydantic import PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.linear import Linear
from fsz_plugins.heads.ridge import under_covariance


class Discriminant(Linear):
    """ProtoNet's squared distance, which counts less along directions in which shots vary.

    With R the shots' differences from their class means, the metric is (I + RᵀR / λ)⁻¹, and λ is
    `shrinkage` times their mean squared length. At one shot it is the Euclidean one.
    """

    takes_rows, reads_slots = True, False

    def __init__(self, shrinkage: PositiveFloat = 2.0, scale: PositiveFloat = 0.1) -> None:
        super().__init__(scale=scale)
        self.shrinkage = shrinkage

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        centres = shots.class_means()

        def residuals(part: fsz.Shots) -> Tensor:
            return part.features - part.own(centres)

        spread = shots.mean(lambda part: residuals(part).square().sum(2, keepdim=True))
        penalty = (self.shrinkage * spread).where(spread > 0, 1)
        directions = (centres - fsz.origin_among(centres)).mT
        return self.nearest_centre(
            centres, under_covariance(shots, residuals, directions, penalty).mT
        )
