"""The four-block network of Vinyals et al. 2016."""

import math
from pathlib import Path
from typing import Annotated, Any, NamedTuple, cast

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins import inner_pass
from fsz_plugins.backbones import winograd
from fsz_plugins.backbones.weights import start_from
from fsz_plugins.inner_pass import InnerPass, Moments, affine, moments, per_channel

Blocks = Annotated[int, Field(ge=0, le=4)]


class Conv4(fsz.Backbone):
    """The first `pooled` blocks halve the map, and the first `unpadded` ones trim its border."""

    follows_inner_pass = True

    def __init__(
        self,
        context: fsz.Context,
        width: fsz.Width = 64,
        leak: NonNegativeFloat = 0.0,
        pooled: Blocks = 4,
        unpadded: Blocks = 0,
        weights: Path | None = None,
        finetune: bool = False,
    ) -> None:
        super().__init__()
        inputs = [context.image_shape[0], width, width, width]
        self.blocks = nn.Sequential(
            *(Block(inputs[i], width, leak, i < pooled, int(i >= unpadded)) for i in range(4))
        )
        start_from(self, context, weights, finetune)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.flatten(-3)


class Patches(NamedTuple):
    """The 3×3 windows of some images. A first layer's output is w·patch."""

    columns: Tensor  # [9 C, N H W], less the mean
    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, images: Tensor, padding: int, real: Tensor | None = None) -> "Patches":
        windows = F.pad(images, (padding,) * 4).contiguous().unfold(2, 3, 1).unfold(3, 3, 1)
        patches = windows.permute(1, 4, 5, 0, 2, 3).flatten(0, 2).flatten(2)  # [9 C, N, H W]
        shares = images.new_ones(len(images)) if real is None else real.to(images.dtype)
        count = shares.sum() * patches.shape[2]
        mean = patches.sum(2) @ shares / count
        centred = patches - mean.view(-1, 1, 1)
        counted = centred if real is None else centred * shares.unsqueeze(1)
        return cls(centred.flatten(1), mean, counted.flatten(1) @ counted.flatten(1).T / count)

    def moments(self, kernel: Tensor) -> Moments:
        """The outputs' mean is w·μ, and their variance wᵀΣw."""
        weight = kernel.flatten(1)
        return weight @ self.mean, (weight @ self.covariance * weight).sum(1).clamp_min(0)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, leak: float, pooled: bool, padding: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, 3, padding=padding, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(2) if pooled else nn.Identity()
        self.activation = nn.LeakyReLU(leak) if leak else nn.ReLU()
        self.padding, self.pooled = padding, pooled
        self.thin = inputs <= 3
        """Its moments are then cheaper to get from the input than from the output."""

    def forward(self, x: Tensor) -> Tensor:
        """activation(pool(norm(conv(x)))), by the fastest way that BatchNorm's moments allow."""
        inner = inner_pass.current()
        if inner and inner.source != "running":
            return self._on_an_episodes_moments(x, inner)
        if not self.training:
            return self._folded(x, cast(Moments, (self.norm.running_mean, self.norm.running_var)))
        if self.thin and x.is_cpu:
            return self._folded(x, self._tracked_batch_moments(x))
        return self.activation(self.pool(self.norm(self._convolve(x, self.conv.weight))))

    def _on_an_episodes_moments(self, x: Tensor, inner: InnerPass) -> Tensor:
        if inner.source == "replayed":
            return self._folded(x, inner.of_next_layer(lambda: moments(x, None)))
        if self.thin and not x.requires_grad:
            return self._on_patches(x, inner)
        if not inner.ordinary or x[:, 0].numel() == 1:
            return self._measured_late(x, inner)
        maps, norm = self._convolve(x, self.conv.weight), self.norm
        maps = F.batch_norm(maps, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)
        return self.activation(self.pool(maps))

    def _folded(self, x: Tensor, known: Moments) -> Tensor:
        """BatchNorm's scale goes into the kernel. Its shift commutes with pooling, so it waits."""
        scale, shift = self._affine(known)
        pooled = self._pool(self._convolve(x, self.conv.weight * scale.view(-1, 1, 1, 1)))
        return self.activation(pooled + per_channel(shift.to(pooled.dtype), x))

    def _on_patches(self, images: Tensor, inner: InnerPass) -> Tensor:
        """Every inner step sees the same images, so their patches are cut and centred once."""
        with torch.autocast("cpu", enabled=False):
            if self not in inner.memo:
                inner.memo[self] = Patches.of(images, self.padding, inner.real)
            patches: Patches = inner.memo[self]
            scale, _ = self._affine(inner.of_next_layer(lambda: patches.moments(self.conv.weight)))
        kernel = (self.conv.weight.flatten(1).T * scale).contiguous()  # for a fast backward pass
        outputs = patches.columns.T @ kernel
        maps = outputs.view(len(images), *self._output_size(images), -1).permute(0, 3, 1, 2)
        return self.activation(self._pool(maps) + per_channel(self.norm.bias, images))

    def _measured_late(self, x: Tensor, inner: InnerPass) -> Tensor:
        """Only the scale's sign is known before the convolution, and pooling needs no more."""
        sign = torch.ones_like(self.norm.weight).copysign(self.norm.weight.detach())
        maps = self._convolve(x, self.conv.weight * sign.view(-1, 1, 1, 1))

        def measure() -> Moments:
            mean, variance = moments(maps, inner.real)
            return mean * sign, variance

        scale, shift = self._affine(inner.of_next_layer(measure))
        scaled = self._pool(maps) * per_channel(scale * sign, x)
        return self.activation(scaled + per_channel(shift, x))

    def _affine(self, found: Moments) -> tuple[Tensor, Tensor]:
        return affine(found, self.norm.weight, self.norm.bias, self.norm.eps)

    def _convolve(self, x: Tensor, kernel: Tensor) -> Tensor:
        if self.padding and torch.is_grad_enabled() and winograd.pays(x, kernel):
            return winograd.convolve(x, winograd.at_points(kernel, x.shape[2]))
        return F.conv2d(x, _channels_last(kernel), padding=self.padding)

    def _pool(self, maps: Tensor) -> Tensor:
        inner = inner_pass.current()
        return _picked_maxima(maps) if self.pooled and inner and inner.twice else self.pool(maps)

    def _output_size(self, images: Tensor) -> list[int]:
        return [side + 2 * self.padding - 2 for side in images.shape[2:]]

    def _tracked_batch_moments(self, images: Tensor) -> Moments:
        """The batch's moments, which also update the running ones as BatchNorm would."""
        with torch.autocast("cpu", enabled=False):
            mean, variance = Patches.of(images, self.padding).moments(self.conv.weight)
        count = len(images) * math.prod(self._output_size(images))
        norm: Any = self.norm
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / max(1, count - 1), norm.momentum)
        return mean, variance


def _picked_maxima(maps: Tensor) -> Tensor:
    """Max-pooling whose second derivative stays channels-last, and exists on MPS."""
    _, places = F.max_pool2d_with_indices(maps.detach(), (2, 2))
    places = places.permute(0, 2, 3, 1)
    picked = maps.permute(0, 2, 3, 1).flatten(1, 2).gather(1, places.flatten(1, 2))
    return picked.view(places.shape).permute(0, 3, 1, 2)


def _channels_last(kernel: Tensor) -> Tensor:
    """Laid out by hand: with one input channel, torch cannot tell the two layouts apart."""
    turned = kernel.permute(0, 2, 3, 1)
    return turned.reshape(-1).view(turned.shape).permute(0, 3, 1, 2)
