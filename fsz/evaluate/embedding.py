"""From a store's rows to features on the device."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fsz.data.pixels.preprocessing import enlarge
from fsz.data.store import as_input
from fsz.model.model import Model
from fsz.model.precision import encoder
from fsz.runtime.device import upload
from fsz.runtime.memory import Portions, images_per_batch

Rows = np.ndarray | list[np.ndarray]
"""As a store's `read` gives them, or else images that may still be smaller than they should."""
_LEAST_FROZEN_BATCH = 16


def on_device(rows: Rows, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Small images travel as they are, and a GPU enlarges them to `shape`, `[C, H, W]`."""
    if isinstance(rows, np.ndarray):
        return upload(rows, device)
    if device.type == "cpu":
        return upload(np.stack([enlarge(image, shape[1]) for image in rows]), device)
    by_side = defaultdict(list)
    for place, image in enumerate(rows):
        by_side[len(image)].append(place)
    groups = [upload(np.stack([rows[at] for at in places]), device) for places in by_side.values()]
    images = torch.cat([enlarged(group, shape[1]) for group in groups])
    return images[upload(np.concatenate(list(by_side.values())).argsort(), device)]


def enlarged(images: Tensor, size: int) -> Tensor:
    """uint8 `[N, H, W, C]`, as Pillow does it: across and then down, rounding each time."""
    if images.shape[1] == size:
        return images
    planes = images.permute(0, 3, 1, 2).float()
    for shape in ((images.shape[1], size), (size, size)):
        planes = F.interpolate(planes, shape, mode="bicubic", antialias=True)
        planes = planes.add_(0.5).floor_().clamp_(0, 255)
    return planes.permute(0, 2, 3, 1).to(torch.uint8, memory_format=torch.contiguous_format)


class Embedder:
    def __init__(self, model: Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.portions = Portions(
            "One image does not fit in the device's memory. Lower --image-size."
        )

    @property
    def batch_size(self) -> int:
        size = images_per_batch(self.model.context.image_shape, self.device)
        # A large network's weights are read once a batch.
        return max(size, _LEAST_FROZEN_BATCH) if self.model.frozen else size

    @cached_property
    def _encode(self) -> Callable[[Tensor], Tensor]:
        return encoder(self.model, self.model.settings.precision, self.device)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle makes its own encoder."""
        return {name: value for name, value in vars(self).items() if name != "_encode"}

    def inputs(self, rows: Rows) -> Tensor:
        return as_input(on_device(rows, self.model.context.image_shape, self.device))

    def __call__(self, rows: Rows) -> Tensor:
        def embed(part: slice) -> Tensor:
            features = self._encode(self.inputs(rows[part]))
            # A class token is a view that would keep all the other tokens alive.
            return features.contiguous() if features.ndim == 2 else features

        parts = [features for _, features in self.portions.of(len(rows), len(rows), embed)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
