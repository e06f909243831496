"""Small pictures of a subset's images."""

import numpy as np
from PIL import Image

from fsz.data.dataset import Subset
from fsz.data.pixels.preprocessing import Preprocessing

_THUMBNAIL_SIDE = 64


def thumbnails(subset: Subset, indices: np.ndarray) -> np.ndarray:
    """Indices `[...]` to uint8 RGB `[..., side, side, 3]`, as people would see the images."""
    how = subset.dataset.preprocessing
    assert isinstance(how, Preprocessing)
    side = min(how.size, _THUMBNAIL_SIDE)
    pixels = subset.dataset.store.read(subset.rows[indices.ravel()])
    pixels = np.broadcast_to(255 - pixels if how.invert else pixels, (*pixels.shape[:3], 3))
    small = [np.asarray(Image.fromarray(image).resize((side, side))) for image in pixels]
    return np.reshape(small, (*indices.shape, side, side, 3))


def first_images(subset: Subset, classes: np.ndarray, count: int) -> np.ndarray:
    """Indices `[..., count]` of each class's first images. A small class repeats them."""
    return subset.starts[classes, None] + np.arange(count) % subset.counts[classes, None]
