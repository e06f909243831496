"""Residual networks that train from random weights."""

from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins.backbones.weights import start_from

_SMALL_IMAGE = 64


def _conv_norm(inputs: int, outputs: int, size: int) -> list[nn.Module]:
    return [
        nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False),
        nn.BatchNorm2d(outputs),
    ]


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *(*_conv_norm(inputs, width, 3), nn.LeakyReLU(0.1)),
            *(*_conv_norm(width, width, 3), nn.LeakyReLU(0.1)),
            *_conv_norm(width, width, 3),
        )
        self.shortcut = nn.Sequential(*_conv_norm(inputs, width, 1))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(F.max_pool2d(self.main(x) + self.shortcut(x), 2), 0.1)


class ResNet12(fsz.Backbone):
    """Oreshkin et al. 2018, with the widths of Lee et al. 2019 and without DropBlock."""

    def __init__(
        self,
        context: fsz.Context,
        widths: tuple[fsz.Width, ...] = (64, 160, 320, 640),
        weights: Path | None = None,
        finetune: bool = False,
    ) -> None:
        super().__init__()
        sizes = pairwise([context.image_shape[0], *widths])
        self.blocks = nn.Sequential(*(_Block(inputs, width) for inputs, width in sizes))
        start_from(self, context, weights, finetune)

    def forward(self, images: Tensor) -> Tensor:
        return self.blocks(images)


class ResNet18(fsz.Backbone):
    """He et al. 2016. Up to 64 px its stem is one 3×3 convolution, which keeps the resolution."""

    def __init__(
        self,
        context: fsz.Context,
        weights: Path | None = None,
        finetune: bool = False,
    ) -> None:
        from torchvision.models import resnet18

        super().__init__()
        net, channels = resnet18(), context.image_shape[0]
        if context.image_shape[-1] <= _SMALL_IMAGE:
            stem = [*_conv_norm(channels, 64, 3), net.relu]
        else:
            stem = [nn.Conv2d(channels, 64, 7, 2, 3, bias=False), net.bn1, net.maxpool, net.relu]
        self.layers = nn.Sequential(*stem, net.layer1, net.layer2, net.layer3, net.layer4)
        start_from(self, context, weights, finetune)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
