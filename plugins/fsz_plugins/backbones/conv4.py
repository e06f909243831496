"""The four-block network of Vinyals et al. 2016."""

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

import fsz

Blocks = Annotated[int, Field(ge=0, le=4)]


class Conv4(fsz.Backbone):
    """The first `pooled` blocks halve the map, and the first `unpadded` ones trim its border."""

    def __init__(
        self,
        context: fsz.Context,
        width: PositiveInt = 64,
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
        # Pooling commutes with the activation and with a bias, which then see a quarter of the map.
        if self.training and x.is_cpu and self.conv.in_channels <= 3:
            kernel, bias = self._folded(x)
            x = self.pool(F.conv2d(x, kernel, padding=self.padding))
            return self.activation(x + bias.to(x.dtype)[:, None, None])
        return self.activation(self.pool(self.norm(self.conv(x))))

    @torch.autocast("cpu", enabled=False)
    def _folded(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The kernel and bias that equal the convolution followed by a training BatchNorm.

        The outputs' batch statistics follow from the mean and covariance of the input patches,
        which are tiny, so the largest map is never normalised.
        """
        padded = F.pad(images, (self.padding,) * 4).contiguous()
        patches = padded.unfold(2, 3, 1).unfold(3, 3, 1).permute(1, 4, 5, 0, 2, 3).flatten(0, 2)
        patches = patches.flatten(1)
        centre, count = patches.mean(1), patches.shape[1]
        patches = patches - centre[:, None]
        weight, norm = self.conv.weight.flatten(1), self.norm
        mean = weight @ centre
        variance = (weight @ (patches @ patches.T / count) * weight).sum(1).clamp_min(0)
        assert norm.running_mean is not None and norm.running_var is not None and norm.momentum
        with torch.no_grad():
            norm.running_mean.lerp_(mean, norm.momentum)
            norm.running_var.lerp_(variance * count / max(1, count - 1), norm.momentum)
        scale = norm.weight * (variance + norm.eps).rsqrt()
        kernel = self.conv.weight * scale[:, None, None, None]
        return kernel.to(memory_format=torch.channels_last), norm.bias - mean * scale
