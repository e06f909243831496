"""How the training classes' features vary, within the classes and between them."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

import fsz

LONGEST_VECTOR = 8192
_LEAST = 1e-30


class ClassStatistics(NamedTuple):
    """In float64, on the CPU. Trained classes are tighter than new ones, so `within` is widened."""

    centre: Tensor  # [D]
    means: Tensor  # [W, D], less the centre
    within: Tensor  # [D, D]
    between: Tensor  # [D, D]

    @classmethod
    def of(cls, task: fsz.Task) -> Self:
        shots = task.shots
        means = shots.class_means()
        residuals = ((shots.features - shots.own(means)) * shots.real)[0]
        within = (residuals.T @ residuals / shots.real.sum()).cpu().double()
        means = means[0].cpu().double()
        centre = means.mean(0)
        between = (means - centre).T @ (means - centre) / len(means)
        # Classes of one image, or of equal ones, show no variance within.
        floor = 1e-3 * mean_variance(between) + _LEAST
        return cls(centre, means - centre, widened(within, mean_variance(within) + floor), between)


def mean_variance(covariance: Tensor) -> Tensor:
    return covariance.diagonal().mean()


def widened(covariance: Tensor, variance: Tensor) -> Tensor:
    return covariance + variance * torch.eye(len(covariance), dtype=covariance.dtype)
