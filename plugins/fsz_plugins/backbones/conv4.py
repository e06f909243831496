"""The four-block network of Vinyals et al. 2016."""

import math
from functools import partial
from typing import Annotated, Any, cast

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins import batch_statistics
from fsz_plugins.batch_statistics import Moments, affine, moments, per_channel

Blocks = Annotated[int, Field(ge=0, le=4)]


class Conv4(fsz.Backbone):
    """The first `pooled` blocks halve the map, and the first `unpadded` ones trim its border."""

    def __init__(
        self,
        context: fsz.Context,
        width: fsz.Width = 64,
        leak: NonNegativeFloat = 0.0,
        pooled: Blocks = 4,
        unpadded: Blocks = 0,
    ) -> None:
        super().__init__()
        inputs = [context.image_shape[0], width, width, width]
        self.blocks = nn.Sequential(
            *(Block(inputs[i], width, leak, i < pooled, int(i >= unpadded)) for i in range(4))
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images)

    def pool(self, maps: Tensor) -> Tensor:
        return maps.flatten(-3)


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, leak: float, pooled: bool, padding: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, width, 3, padding=padding, bias=False)
        self.norm = nn.BatchNorm2d(width)
        self.pool = nn.MaxPool2d(2) if pooled else nn.Identity()
        self.activation = nn.LeakyReLU(leak) if leak else nn.ReLU()
        self.padding = padding

    def forward(self, x: Tensor) -> Tensor:
        """activation(pool(norm(conv(x)))), by the fastest way that BatchNorm's moments allow."""
        episode = batch_statistics.current.get()
        thin = self.conv.in_channels <= 3  # so that the moments are cheap to get from the input
        if episode is None and not self.training:
            return self._folded(x, cast(Moments, (self.norm.running_mean, self.norm.running_var)))
        if episode is None and thin and x.is_cpu:
            return self._folded(x, self._tracked_batch_moments(x))
        if episode is None:
            return self.activation(self.pool(self.norm(self.conv(x))))
        if thin or episode.replaying:
            return self._folded(x, episode.of_next_layer(partial(self._patch_moments, x)))
        return self._measured_late(x, episode)

    def _folded(self, x: Tensor, known: Moments) -> Tensor:
        """BatchNorm's scale goes into the kernel. Its shift commutes with pooling, so it waits."""
        scale, shift = self._affine(known)
        pooled = self.pool(self._convolve(x, scale))
        return self.activation(pooled + per_channel(shift.to(pooled.dtype), x))

    def _measured_late(self, x: Tensor, episode: batch_statistics.Statistics) -> Tensor:
        """Only the scale's sign is known before the convolution, and pooling needs no more."""
        sign = torch.ones_like(self.norm.weight).copysign(self.norm.weight.detach())
        maps = self._convolve(x, sign)

        def measure(real: Tensor) -> Moments:
            mean, variance = moments(maps, real)
            return mean * sign, variance

        scale, shift = self._affine(episode.of_next_layer(measure))
        scaled = self.pool(maps) * per_channel(scale * sign, x)
        return self.activation(scaled + per_channel(shift, x))

    def _affine(self, found: Moments) -> tuple[Tensor, Tensor]:
        return affine(found, self.norm.weight, self.norm.bias, self.norm.eps)

    def _convolve(self, x: Tensor, scale: Tensor) -> Tensor:
        kernel = self.conv.weight * scale.view(-1, 1, 1, 1)
        return F.conv2d(x, _channels_last(kernel), padding=self.padding)

    @torch.autocast("cpu", enabled=False)
    def _patch_moments(self, images: Tensor, real: Tensor) -> Moments:
        """An output is w·patch, so its mean is w·μ and its variance wᵀΣw, over the patches."""
        padded = F.pad(images, (self.padding,) * 4).contiguous()
        windows = padded.unfold(2, 3, 1).unfold(3, 3, 1)  # [N, C, H, W, 3, 3]
        patches = windows.permute(1, 4, 5, 0, 2, 3).flatten(0, 2).flatten(2)  # [9 C, N, H W]
        real = real.to(images.dtype)
        count = real.sum() * patches.shape[2]
        mean = patches.sum(2) @ real / count
        centred = ((patches - mean.view(-1, 1, 1)) * real.unsqueeze(1)).flatten(1)
        covariance = centred @ centred.T / count
        weight = self.conv.weight.flatten(1)
        return weight @ mean, (weight @ covariance * weight).sum(1).clamp_min(0)

    def _tracked_batch_moments(self, images: Tensor) -> Moments:
        """The batch's moments, which also update the running ones as BatchNorm would."""
        mean, variance = self._patch_moments(images, images.new_ones(len(images)))
        count = len(images) * math.prod(side + 2 * self.padding - 2 for side in images.shape[2:])
        norm: Any = self.norm
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / max(1, count - 1), norm.momentum)
        return mean, variance


def _channels_last(kernel: Tensor) -> Tensor:
    """Laid out by hand: with one input channel, torch cannot tell the two layouts apart."""
    turned = kernel.permute(0, 2, 3, 1)
    return turned.reshape(-1).view(turned.shape).permute(0, 3, 1, 2)
