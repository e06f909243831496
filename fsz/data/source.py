"""The contract of a dataset plugin."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SPLITS = ("train", "val", "test")

Picture = bytes | np.ndarray | Image.Image
"""An encoded file, a uint8 array `[H, W]` or `[H, W, C]`, or a PIL image."""


class Sample(NamedTuple):
    image: Picture | Callable[[], Picture]
    """A callable is called once, in a worker thread."""
    label: str
    name: str
    """How messages refer to this image."""
    coarse: str | None = None
    split: str | None = None
    """`train`, `val` or `test`. Where these all hold the same classes, they split images."""


@dataclass(frozen=True)
class Augmentation:
    """The random changes that leave a dataset's labels true."""

    shift: float = 0.0
    """The largest translation, as a share of the side."""
    warp: float = 0.0
    """The largest change of each entry of the 2×2 linear map: scale, shear and rotation."""
    flip: bool = False
    reflect: bool = False
    """Fill the border by reflection, and not with black."""


CHARACTERS = Augmentation(shift=0.06, warp=0.15)
PHOTOS = Augmentation(shift=0.1, warp=0.1, flip=True, reflect=True)


class Source:
    """A dataset. Its options are its constructor's parameters; `context` is `--data-dir`."""

    origin: str = ""
    """Whose class names these are. Datasets that split the same classes share an origin."""
    published: bool = True
    """If false, copies of an image are dropped so that they cannot leak across a split."""
    public: bool = False
    """Anyone can get its images, so runs and reports may hold thumbnails of them."""
    image_size: int | None = None
    """The default side. None means the images' own, up to 84."""
    channels: int = 3
    invert: bool = False
    rotations: bool = False
    """Each class also appears turned by 90, 180 and 270 degrees, as three more classes."""
    augmentation: Augmentation = Augmentation()
    note: str | None = None
    """Shown with every result."""

    def files(self) -> Iterable[Path]:
        """The files that `samples` reads. It is called again only after one of them changes."""
        return ()

    def samples(self) -> Iterable[Sample]:
        """Every image, in any order."""
        raise NotImplementedError
