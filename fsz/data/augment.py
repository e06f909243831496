"""Augments whole batches on their device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fsz.data.source import Augmentation


def augment(
    images: Tensor, how: Augmentation, generator: torch.Generator, strength: float = 1.0
) -> Tensor:
    """One random affine map for each of `[N, C, H, W]`."""
    if not strength or how == Augmentation():
        return images
    count, _, height, width = images.shape
    noise = torch.rand(count, 2, 4, generator=generator) * 2 - 1
    linear = torch.eye(2) + noise[..., :2] * (how.warp * strength)
    if how.flip:
        linear[..., 0] *= torch.where(noise[:, :1, 3] < 0, -1.0, 1.0)
    # Whole pixels, so that a shift alone is a random crop and does not blur.
    shift = (noise[..., 2:3] * (how.shift * strength * width)).round() * (2 / width)
    maps = torch.cat([linear, shift], 2).to(images.device, non_blocking=True)
    grid = F.affine_grid(maps, [count, 1, height, width], False)
    padding = "reflection" if how.reflect else "zeros"
    return F.grid_sample(images, grid, padding_mode=padding, align_corners=False)
