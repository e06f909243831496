"""Lets any backbone's BatchNorm layers use the statistics of an episode's support set."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

Moments = tuple[Tensor, Tensor]
"""Each channel's mean and variance."""

current: ContextVar["Statistics | None"] = ContextVar("statistics", default=None)
"""For backbones that have a faster way to normalise than through `F.batch_norm`."""


class Statistics(TorchFunctionMode):
    """Measures each layer's moments over the `real` rows, or else replays those of `recorded`."""

    def __init__(self, real: Tensor | None, recorded: list[Moments]) -> None:
        super().__init__()
        self.real, self.recorded, self.replayed = real, recorded, iter(recorded)

    @property
    def replaying(self) -> bool:
        return self.real is None

    def of_next_layer(self, measure: Callable[[Tensor], Moments]) -> Moments:
        """`measure` gets a mask of the rows that count."""
        if self.real is None:
            return next(self.replayed)
        self.recorded.append(measure(self.real))
        return self.recorded[-1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.batch_norm:
            return func(*args, **(kwargs or {}))
        x, found = args[0], self.of_next_layer(lambda real: moments(args[0], real))
        scale, shift = affine(found, kwargs["weight"], kwargs["bias"], kwargs["eps"])
        return x * per_channel(scale, x) + per_channel(shift, x)


@contextmanager
def using(real: Tensor | None, recorded: list[Moments]) -> Iterator[None]:
    with Statistics(real, recorded) as statistics:
        token = current.set(statistics)
        try:
            yield
        finally:
            current.reset(token)


def moments(x: Tensor, real: Tensor) -> Moments:
    shares = real.to(x.dtype) / (real.sum() * x[0, 0].numel())

    def average(values: Tensor) -> Tensor:
        return shares @ (values.sum(tuple(range(2, x.ndim))) if x.ndim > 2 else values)

    mean = average(x)
    # Centring on a constant is as accurate, and adds nothing to the graph.
    centred = x - per_channel(mean.detach(), x)
    return mean, average(centred * centred) - (mean - mean.detach()).square()


def affine(
    found: Moments, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The scale and the shift that BatchNorm amounts to."""
    scale = (found[1] + eps).rsqrt() * (1 if weight is None else weight)
    return scale, (0 if bias is None else bias) - found[0] * scale


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
