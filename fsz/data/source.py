"""The contract of a dataset plugin."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from fsz.errors import listed

SPLITS = ("train", "val", "test")
# Reasons for leaving something out. The first three are no cause for worry.
HIDDEN = "hidden and system files"
NOT_IMAGES = "files that are not images"
REDUNDANT_TABLES = "tables that say nothing more"
UNREADABLE = "unreadable images"

Picture = bytes | np.ndarray | Image.Image
"""An encoded file, an array `[H, W]` or `[H, W, C]`, or a PIL image."""


class Sample(NamedTuple):
    image: Picture | Callable[[], Picture]
    """A callable is called in a worker thread."""
    label: str
    name: str
    """How messages refer to this image."""
    coarse: str | None = None
    split: str | None = None
    """`train`, `val` or `test`. Where these all hold the same classes, they split images."""
    above: tuple[str, ...] = ()
    """The ancestors above the coarse class, from the top."""
    photo: str | None = None
    """Images of one class that share this are versions of one photo."""


@dataclass(frozen=True)
class Index:
    """The table of samples: one entry for each row of a store."""

    label: list[str] = field(default_factory=list)
    name: list[str] = field(default_factory=list)
    coarse: list[str | None] = field(default_factory=list)
    above: list[tuple[str, ...]] = field(default_factory=list)
    split: list[str | None] = field(default_factory=list)
    content: list[int] = field(default_factory=list)
    """A digest, which copies share."""
    photo: list[int] = field(default_factory=list)
    """The row that stands for the photo that this one is a version of."""

    def add(self, sample: Sample, content: int) -> None:
        self.photo.append(len(self.label))
        self.label.append(sample.label)
        self.name.append(sample.name)
        self.coarse.append(sample.coarse)
        self.above.append(sample.above)
        self.split.append(sample.split)
        self.content.append(content)


@dataclass
class Reading:
    """How a source understood its files, and what it left out."""

    layout: str = ""
    left_out: dict[str, list[str]] = field(default_factory=dict)
    """The name of each file or row, by the reason."""
    notes: list[str] = field(default_factory=list)
    origin: str = ""
    """In place of the source's own, if these files do not name their classes as it does."""
    understood: str = ""
    """The layout, the classes and the split, in a line."""

    def leave_out(self, reason: str, names: list[str]) -> None:
        if names:
            self.left_out.setdefault(reason, []).extend(names)

    def problems(self) -> list[str]:
        """What was left out and may have been wanted."""
        harmless = (HIDDEN, NOT_IMAGES, REDUNDANT_TABLES)
        return [self._sentence(reason) for reason in self.left_out if reason not in harmless]

    def remarks(self) -> list[str]:
        """All that a user should hear."""
        left_out = [self._sentence(reason) for reason in self.left_out if reason != HIDDEN]
        return list(filter(None, [self.understood, *self.notes, *left_out]))

    def _sentence(self, reason: str) -> str:
        names = self.left_out[reason]
        return f"Left out {reason} ({len(names):,}): {listed(names, 4)}."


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
    find_versions: bool = True
    """If it is not `published`, so are further versions of a photo."""
    skip_unreadable: bool = False
    """Leave such images out on record, and do not refuse the dataset."""
    can_skip: bool = False
    """It has that as the option `skip_unreadable`, which a refusal may then offer."""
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
        """Every image, in any order. It may be called twice, if some have more than 8 bits."""
        raise NotImplementedError

    def reading(self) -> Reading:
        """Called after `samples`, and cached with the images."""
        return Reading()
