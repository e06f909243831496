"""A small residual network for characters, which centres the ink and looks from eight sides."""

from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

import fsz
from fsz_plugins.backbones.weights import start_from

_SIDE = 32
_SPREAD = 0.36
"""The ink's standard deviation along an axis, as a share of half the side."""


def bright_on_black(images: Tensor) -> Tensor:
    """Inverts the images whose top and bottom edges are light, and takes away a grey ground."""
    light = (images[:, :, :1] + images[:, :, -1:]).mean((1, 2, 3), keepdim=True) > 1
    images = torch.where(light, 1 - images, images)
    return images - images.amin((2, 3), keepdim=True)


def centred(images: Tensor) -> Tensor:
    """Moves and scales `[N, C, H, W]`, bright on black, to one centre of mass, spread and size."""
    ink = images.sum(1) + 1e-6  # a blank image then counts as evenly inked
    ink = ink / ink.sum((1, 2), keepdim=True)
    profiles = torch.stack([ink.sum(1), ink.sum(2)], 1)  # along x, and along y
    places = _pixel_centres(images.shape[-1], images)
    centre = (profiles * places).sum(2, keepdim=True)
    variance = (profiles * (places - centre).square()).sum(2, keepdim=True).mean(1, keepdim=True)
    # Not `affine_grid`: its matrix product would run in bf16, which cannot address a pixel.
    x, y = (centre + fsz.root(variance) / _SPREAD * _pixel_centres(_SIDE, images)).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x.unsqueeze(1), y.unsqueeze(2)), 3)
    return F.grid_sample(images, grid, align_corners=False)


def _pixel_centres(count: int, like: Tensor) -> Tensor:
    return (2 * torch.arange(count, dtype=like.dtype, device=like.device) + 1) / count - 1


def _layer(inputs: int, outputs: int, pooled: bool = False) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return [convolution, *[nn.MaxPool2d(2)] * pooled, nn.BatchNorm2d(outputs), nn.ReLU(True)]


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class InkNet(fsz.Backbone):
    """Three stages halve the map and double the `width`. The last two add `depth` residual layers.

    It trains on one view. Otherwise its features are those of `views` quarter turns of the image
    and of its mirror image, side by side: an ensemble that costs no training.
    """

    def __init__(
        self,
        context: fsz.Context,
        width: fsz.Width = 32,
        depth: Annotated[int, Field(ge=0, le=100)] = 1,
        features: fsz.Width = 128,
        views: Literal[1, 4, 8] = 8,
        weights: Path | None = None,
        finetune: bool = False,
    ) -> None:
        super().__init__()
        self.views, widths = views, (width, 2 * width, 4 * width)
        stem = nn.Conv2d(context.image_shape[0], widths[0], 6, 2, 2, bias=False)
        layers = [stem, nn.BatchNorm2d(widths[0]), nn.ReLU(True)]
        for inputs, outputs in pairwise(widths):
            layers += _layer(inputs, outputs, pooled=True)
            layers += [_Residual(*_layer(outputs, outputs)) for _ in range(depth)]
        whole = nn.Conv2d(widths[-1], features, _SIDE >> len(widths), bias=False)
        self.layers = nn.Sequential(*layers, whole, nn.BatchNorm2d(features), nn.Flatten())
        start_from(self, context, weights, finetune)

    @classmethod
    def image_size(cls, **options: Any) -> int:
        return 2 * _SIDE  # enough to zoom in on a small character

    def forward(self, images: Tensor) -> Tensor:
        view = centred(bright_on_black(images))
        if self.training:
            return self.layers(view).repeat(1, self.views) / self.views**0.5
        features = []
        for number in range(self.views):
            features.append(self.layers(view))
            view = view.mT.flip(2) if number != 3 else view.mT  # a quarter turn, or the mirror
        return torch.cat(features, 1) / self.views**0.5
