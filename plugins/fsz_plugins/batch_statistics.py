"""Lets any backbone's BatchNorm layers use the statistics of an episode's support set."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

Statistics = list[tuple[Tensor, Tensor]]


class _BatchNormMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        return self.normalise(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])

    def normalise(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        raise NotImplementedError


class Measuring(_BatchNormMode):
    """Normalises by the rows that `real` marks, and keeps each layer's mean and variance."""

    def __init__(self, real: Tensor) -> None:
        super().__init__()
        self.real = real
        self.statistics: Statistics = []

    def normalise(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        shares = self.real.to(x.dtype) / self.real.sum()

        def average(values: Tensor) -> Tensor:
            return shares @ (values.mean(tuple(range(2, x.ndim))) if x.ndim > 2 else values)

        mean = average(x)
        centred = x - _per_channel(mean, x)
        variance = average(centred * centred)
        self.statistics.append((mean, variance))
        return _affine(centred, torch.zeros_like(mean), variance, weight, bias, eps)


class Replaying(_BatchNormMode):
    """Normalises by statistics measured before, so that rows do not affect each other."""

    def __init__(self, statistics: Statistics) -> None:
        super().__init__()
        self.remaining = iter(statistics)

    def normalise(
        self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        return _affine(x, *next(self.remaining), weight, bias, eps)


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))


def _affine(
    x: Tensor,
    mean: Tensor,
    variance: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift = (0 if bias is None else bias) - mean * scale
    return torch.addcmul(_per_channel(shift, x), x, _per_channel(scale, x))
