"""The coarse MLP in closed form, which generalises to new classes better than a trained one."""

import torch
from torch import Tensor

import fsz
from fsz_plugins.class_statistics import ClassStatistics
from fsz_plugins.hierarchy.levels import Level

_HALF_TRUSTED_SIZE = 6
"""The mean of a group of so many training classes counts half."""
_SWEEPS = 20


def likelihood_ratios(task: fsz.Task, levels: list[Level]) -> tuple[Tensor, Tensor]:
    """For each way a weight and a bias: how much likelier an image is under a new sibling of it
    than under any new class, as a log, if all are Gaussian with one covariance."""
    found = task.once(ClassStatistics.of)
    on_cpu = [Level(level.groups.cpu(), level.limit, level.present.cpu()) for level in levels]
    expected = _expected_means(found.means[None], on_cpu)[0]
    weight = torch.linalg.solve(found.within + found.between, expected.T).T
    return weight, -(weight * (found.centre + expected / 2)).sum(1)


def _expected_means(means: Tensor, levels: list[Level]) -> Tensor:
    """A class's mean as a sum of its ancestors' vectors: a ridge regression, level by level."""
    effects = [torch.zeros_like(means) for _ in levels]
    for _ in range(_SWEEPS):
        for place, level in enumerate(levels):
            rest = means - sum(effects) + effects[place]
            sizes = level.sizes(means) + _HALF_TRUSTED_SIZE
            effects[place] = level.sums(rest) / sizes * level.present
    return torch.stack(effects).sum(0)
