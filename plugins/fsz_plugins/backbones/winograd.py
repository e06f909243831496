"""3×3 convolutions in a third of the multiplications (Lavin and Gray 2016).

Each tile of the image, and the kernel, are evaluated as polynomials at a few points, multiplied
there, and interpolated back: Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A. Every step is a matrix product, so
autograd and vmap follow it to any order. Its rounding error is about 2e-6 of an output's size.
"""

import math
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
_TILES = (4, 5, 6)
_LEAST_SIDE, _LEAST_CHANNELS = 5, 48
_MOST_THREADS = 8


class _Transforms(NamedTuple):
    """An image's two act on a whole side, padding included. Their rows go by tile, then point."""

    forth: Tensor
    """Bᵀ, `[tiles × points, side]`."""
    back: Tensor
    """Aᵀ, `[side, tiles × points]`."""
    of_kernel: Tensor
    """G ⊗ G, `[points², 9]`."""


def suits_this_processor() -> bool:
    """It trades arithmetic for memory traffic, which need not pay with more arithmetic at hand."""
    narrow = torch.backends.cpu.get_cpu_capability() == "AVX2"
    return narrow and torch.get_num_threads() <= _MOST_THREADS


def pays(images: Tensor, kernel: Tensor) -> bool:
    """The transforms' share grows with the side, and falls with the channels."""
    channels, (height, width) = min(kernel.shape[:2]), images.shape[2:]
    largest_side = 0.7 * channels if torch.is_grad_enabled() else 0.25 * channels
    return (
        images.is_cpu
        and not torch.compiler.is_compiling()
        and channels >= _LEAST_CHANNELS
        and _LEAST_SIDE <= height == width <= largest_side
        and images.dtype in (torch.float32, torch.float64)
        and not torch.is_autocast_enabled("cpu")
        and suits_this_processor()
    )


def at_points(kernel: Tensor, side: int) -> Tensor:
    """G g Gᵀ: `[K, C, 3, 3]` to `[points², C, K]`, for images of this side."""
    outputs, inputs = kernel.shape[:2]
    taps = kernel.permute(2, 3, 1, 0).reshape(9, -1)
    return (_transforms(side, kernel.dtype, False).of_kernel @ taps).view(-1, inputs, outputs)


def convolve(images: Tensor, kernel_at_points: Tensor) -> Tensor:
    """`F.conv2d(images, kernel, padding=1)`, in the channels-last layout."""
    count, channels, side, _ = images.shape
    down = _transforms(side, images.dtype, False)
    # Across, all tiles of one point come together, so that they share a matrix product.
    across = _transforms(side, images.dtype, True)
    rows = len(down.forth)

    x = down.forth @ images.permute(2, 3, 0, 1).reshape(side, -1)
    x = torch.bmm(across.forth.expand(rows, -1, -1), x.view(rows, side, -1))
    x = x.view(-1, len(kernel_at_points), math.ceil(side / _tile(side)) * count, channels)
    y = _multiplied(x, kernel_at_points)
    if side % _tile(side) == 0:
        return _back_tile_by_tile(y, down.back, count)
    y = torch.bmm(across.back.expand(rows, -1, -1), y.view(rows, rows, -1))
    y = (down.back @ y.view(rows, -1)).view(side, side, count, -1)
    return y.permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


def _back_tile_by_tile(y: Tensor, back: Tensor, count: int) -> Tensor:
    """Where the tiles fill the side exactly, the zeros of the whole side's Aᵀ can be skipped."""
    side, tiles = len(back), len(y)
    tile, points = side // tiles, back.shape[1] // tiles
    of_tile = back[:tile, :points].contiguous()
    y = torch.bmm(of_tile.expand(tiles * points, -1, -1), y.view(tiles * points, points, -1))
    y = torch.bmm(of_tile.expand(tiles, -1, -1), y.view(tiles, points, -1))
    y = y.view(side, tile, tiles, count, -1).permute(3, 0, 2, 1, 4)
    return y.reshape(count, side, side, -1).contiguous().permute(0, 3, 1, 2)


def speed_up_frozen(network: nn.Module) -> None:
    """For kernels that never change again, which are then evaluated once."""
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros":
            continue
        plain = layer.stride == layer.padding == layer.dilation == (1, 1)
        if plain and layer.kernel_size == (3, 3) and layer.groups == 1:
            vars(layer)["forward"] = partial(_frozen, layer.weight, layer.bias, {})


def _frozen(
    kernel: Tensor, bias: Tensor | None, by_side: dict[int, Tensor], images: Tensor
) -> Tensor:
    if not pays(images, kernel):
        return F.conv2d(images, kernel, bias, padding=1)
    if (side := images.shape[2]) not in by_side:
        by_side[side] = at_points(kernel, side)
    maps = convolve(images, by_side[side])
    return maps if bias is None else maps.add_(bias.view(-1, 1, 1))


def _multiplied(tile_rows: Tensor, kernel_at_points: Tensor) -> Tensor:
    if torch.is_grad_enabled():
        return tile_rows @ kernel_at_points
    # The same, without a copy of the kernel for each row of tiles.
    products = tile_rows.new_empty(*tile_rows.shape[:3], kernel_at_points.shape[2])
    for row, product in zip(tile_rows, products, strict=True):
        torch.bmm(row, kernel_at_points, out=product)
    return products


def _tile(side: int) -> int:
    return min(_TILES, key=lambda tile: math.ceil(side / tile) * (tile + 2))


def _transforms(side: int, dtype: torch.dtype, by_point: bool) -> _Transforms:
    # Arrays are cached, and not tensors: one made inside torch.func may not outlive that call.
    return _Transforms(*map(torch.from_numpy, _arrays(side, dtype.itemsize, by_point)))


@cache
def _arrays(side: int, itemsize: int, by_point: bool) -> list[np.ndarray]:
    tile = _tile(side)
    points, tiles = tile + 2, math.ceil(side / tile)

    def evaluation(coefficients: int) -> np.ndarray:
        at_infinity = np.eye(coefficients)[-1]
        return np.vstack([np.vander(_POINTS[: points - 1], coefficients, True), at_infinity])

    padded = np.zeros((tiles, points, tiles * tile + 2))
    for place in range(tiles):
        padded[place, :, place * tile : place * tile + points] = np.linalg.inv(evaluation(points)).T
    forth = padded.reshape(tiles * points, -1)[:, 1 : side + 1]
    back = np.kron(np.eye(tiles), evaluation(tile).T)[:side]
    if by_point:
        order = np.arange(tiles * points).reshape(tiles, points).T.ravel()
        forth, back = forth[order], back[:, order]
    of_kernel = np.kron(evaluation(3), evaluation(3))
    return [np.ascontiguousarray(each, f"f{itemsize}") for each in (forth, back, of_kernel)]
