"""How a backbone's layers must act while it adapts to an episode."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

Moments = tuple[Tensor, Tensor]
"""Each channel's mean and variance."""

_GLOBAL = [(1,), ((1, 1),)]
_current: ContextVar["InnerPass | None"] = ContextVar("inner_pass", default=None)


def current() -> "InnerPass | None":
    """For a backbone that sets `follows_inner_pass`. Any other has its layers replaced."""
    return None if torch.compiler.is_compiling() else _current.get()


@dataclass
class InnerPass:
    """One pass through a backbone."""

    source: Literal["running", "measured", "replayed"]
    """Of BatchNorm's moments."""
    real: Tensor | None = None
    """The rows to measure them on. None means all."""
    recorded: list[Moments] | None = None
    """Where each layer's go, or come from."""
    twice: bool = False
    """Its gradient will be differentiated."""
    batched: bool = False
    """It runs under vmap."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """Shared by the passes over the same images."""
    replayed: int = 0

    @property
    def ordinary(self) -> bool:
        """Whether BatchNorm's own training kernel does all that is needed."""
        special = self.real is not None or self.recorded is not None or self.twice or self.batched
        return self.source == "measured" and not special

    def of_next_layer(self, measure: Callable[[], Moments]) -> Moments:
        if self.source == "replayed":
            assert self.recorded
            self.replayed += 1
            return self.recorded[self.replayed - 1]
        found = measure()
        if self.recorded is not None:
            self.recorded.append(found)
        return found

    @contextmanager
    def through(self, part: nn.Module) -> Iterator[None]:
        token = _current.set(self)
        try:
            follows = getattr(part, "follows_inner_pass", False)
            with nullcontext() if follows else _ReplacedLayers(self):
                yield
        finally:
            _current.reset(token)


class _ReplacedLayers(TorchFunctionMode):
    def __init__(self, inner: InnerPass) -> None:
        super().__init__()
        self.inner_pass = inner

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, inner = kwargs or {}, self.inner_pass
        if func is F.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if func is F.layer_norm and inner.batched:
            return _layer_norm(*args, **kwargs)
        if func is F.group_norm and inner.batched:
            return _group_norm(*args, **kwargs)
        if func is F.adaptive_avg_pool2d and inner.batched and args[1:] in _GLOBAL:
            return args[0].mean((2, 3), keepdim=True)  # vmap would loop over torch's
        if getattr(func, "__name__", "") == "max_pool2d" and inner.twice:
            # On MPS, only the form with indices has a second derivative.
            return F.max_pool2d_with_indices(*args, **kwargs | {"return_indices": True})[0]
        if func is F.scaled_dot_product_attention and (inner.twice or inner.batched):
            with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
                return func(*args, **kwargs)
        if func is F.hardsigmoid and inner.twice:  # nor has this
            return F.relu6(args[0] + 3) / 6
        return func(*args, **kwargs)

    def _batch_norm(self, x: Tensor, mean: Any, variance: Any, **layer: Any) -> Tensor:
        inner = self.inner_pass
        if inner.ordinary and x[:, 0].numel() > 1:
            layer["training"] = True
            return F.batch_norm(x, None, None, **layer)
        if inner.source == "running" and not (inner.batched or inner.twice):
            return F.batch_norm(x, mean, variance, **layer)
        # Written out, since cuDNN's kernel cannot run under vmap.
        found = mean, variance
        if mean is None and (inner.source == "running" or x.shape[:-2] == (1,)):
            found = moments(x, None)  # it has no others, or `x` is a kernel, as in NFNet
        elif inner.source != "running":
            found = inner.of_next_layer(lambda: moments(x, inner.real))
        scale, shift = affine(found, layer["weight"], layer["bias"], layer["eps"])
        return torch.addcmul(per_channel(shift, x), x, per_channel(scale, x))


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Tensor:
    """Written out, since under vmap torch's has a wrong second derivative."""
    x = _standardised(x, tuple(range(-len(shape), 0)), eps)
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _group_norm(x: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    """Written out, since torch's asks for a memory layout, which vmap cannot tell."""
    x = _standardised(x.reshape(len(x), groups, -1), (2,), eps).reshape(x.shape)
    x = x if weight is None else x * per_channel(weight, x)
    return x if bias is None else x + per_channel(bias, x)


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float) -> Tensor:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    return (x - mean) * (variance + eps).rsqrt()


def moments(x: Tensor, real: Tensor | None) -> Moments:
    positions = tuple(range(2, x.ndim))
    shares = None if real is None else real.to(x.dtype) / (real.sum() * x[0, 0].numel())

    def average(values: Tensor) -> Tensor:
        if shares is None:
            return values.sum((0, *positions)) / x[:, 0].numel()
        return shares @ (values.sum(positions) if positions else values)

    mean = average(x)
    # Centring on a constant is as accurate, and adds nothing to the graph.
    centred = x - per_channel(mean.detach(), x)
    return mean, average(centred * centred) - (mean - mean.detach()).square()


def affine(
    found: Moments, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """The scale and the shift that BatchNorm amounts to."""
    mean, variance = found
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * weight
    return scale, -mean * scale if bias is None else torch.addcmul(bias, mean, scale, value=-1)


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.view(-1, *[1] * (x.ndim - 2))
