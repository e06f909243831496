"""A loaded dataset, and the subsets that training and evaluation draw from."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from fsz.data.features import Rescaling
from fsz.data.phrases import phrase_of
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.source import Augmentation, Reading
from fsz.data.store import Store
from fsz.data.taxonomy import Parent, Taxonomy
from fsz.errors import InputError, listed
from fsz.runtime.files import digest

_TEST_SHARE_OF_IMAGES = 0.1
_VAL_SHARE_OF_IMAGES = 0.2


class ClassInfo(NamedTuple):
    name: str
    coarse: str | None
    split: str
    upright: str
    """The name without its rotation."""
    above: tuple[str, ...] = ()
    """The ancestors above the coarse class, from the top."""

    @property
    def parent(self) -> Parent:
        return Parent(self.coarse, self.above)


@dataclass(frozen=True)
class Dataset:
    """Images are ordered by class, then by content, so no file name or listing order matters."""

    name: str
    origin: str
    published: bool
    public: bool
    store: Store
    classes: list[ClassInfo]
    rows: np.ndarray
    """Each image's row of the store."""
    labels: np.ndarray
    """Each image's index in `classes`."""
    image_splits: np.ndarray | None
    """Each image's split, where the source splits images and not classes."""
    preprocessing: Preprocessing | Rescaling
    augmentation: Augmentation
    drawn_split: bool
    """Whether fsz drew the class split."""
    reading: Reading
    options: dict[str, Any] = field(default_factory=dict)
    label_values: dict[str, Any] = field(default_factory=dict)
    """A Python caller's labels, by their classes' names."""
    texts: dict[str, str] = field(default_factory=dict)
    """What a class table calls a class, by its name."""
    place: str | None = None
    """A digest of the path that a user's data was read from."""

    @property
    def hierarchical(self) -> bool:
        return self.classes[0].coarse is not None

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self.store.input_shape

    @property
    def image_size(self) -> int | None:
        """None for precomputed features."""
        return self.preprocessing.size if isinstance(self.preprocessing, Preprocessing) else None

    @cached_property
    def digest(self) -> str:
        """Identifies the images, their classes, the hierarchy and the splits, at any image size."""
        splits = None if self.image_splits is None else self.image_splits.tolist()
        return digest(self.split("all").digest, self.classes, splits)

    @cached_property
    def contents(self) -> np.ndarray:
        """Each image's digest. Its rotations share it."""
        return np.array(self.store.index.content, np.uint64)[self.rows % len(self.store)]

    def split(self, name: str) -> "Subset":
        """The images of the classes in `train`, `val`, `test` or `all`."""
        chosen = np.array([name in ("all", info.split) for info in self.classes])
        return Subset(self, name, np.flatnonzero(chosen[self.labels]))

    def split_images(self, shots: int | None, validation: bool = True) -> dict[str, "Subset"]:
        """Every class in `train`, `val` and `test`, with at most `shots` in the first two.

        Without `validation`, `train` has those images too.
        """
        rank, size = self._ranks(np.ones(len(self.labels), bool))
        splits = self.image_splits
        if splits is None:
            splits = np.full(len(self.labels), "train")
        if not (splits == "test").any():
            drawn = rank < np.maximum(1, np.round(size * _TEST_SHARE_OF_IMAGES))
            splits = np.where(drawn & (splits == "train"), "test", splits)
        train, val = splits == "train", splits == "val"
        if not validation:
            train, val = train | val, np.zeros_like(val)
        if shots:
            train &= self._ranks(train)[0] < shots
        if validation and not val.any():
            rank, size = self._ranks(train)
            val = train & (rank < np.floor(size * _VAL_SHARE_OF_IMAGES))
            train &= ~val
        if empty := set(range(len(self.classes))) - set(self.labels[train].tolist()):
            names = listed(self.classes[label].name for label in sorted(empty))
            raise InputError(f"These classes have no image left to train on: {names}. Add images.")
        masks = {"train": train, "val": val, "test": splits == "test"}
        return {name: Subset(self, name, np.flatnonzero(mask)) for name, mask in masks.items()}

    def _ranks(self, chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each chosen image's place among the chosen of its class, and their number."""
        counts = np.bincount(self.labels[chosen], minlength=len(self.classes))
        starts = np.cumsum(counts) - counts
        return np.cumsum(chosen) - 1 - starts[self.labels], counts[self.labels]


class Subset:
    """Some of a dataset's images, numbered from 0 and grouped by class."""

    def __init__(self, dataset: Dataset, name: str, members: np.ndarray) -> None:
        self.dataset, self.name, self.members = dataset, name, members
        self.rows = dataset.rows[members]
        self.class_ids, self.labels, self.counts = np.unique(
            dataset.labels[members], return_inverse=True, return_counts=True
        )
        self.starts = np.cumsum(self.counts) - self.counts
        self.classes = [dataset.classes[class_id] for class_id in self.class_ids]

    def __len__(self) -> int:
        return len(self.members)

    @property
    def contents(self) -> np.ndarray:
        return self.dataset.contents[self.members]

    @cached_property
    def digest(self) -> str:
        """Identifies the images and their classes, at any image size."""
        names = [info.name for info in self.classes]
        return digest(names, self.counts.tolist(), xxhash.xxh3_128_hexdigest(self.contents.data))

    @property
    def coarse_names(self) -> tuple[str, ...]:
        return tuple(sorted({info.coarse for info in self.classes if info.coarse is not None}))

    @property
    def upright_names(self) -> list[str]:
        return sorted({info.upright for info in self.classes})

    @property
    def phrases(self) -> list[str]:
        """Its classes in words."""
        texts = self.dataset.texts
        return [texts.get(info.upright) or phrase_of(info.upright) for info in self.classes]

    def padded(self) -> tuple[np.ndarray, np.ndarray]:
        """All its images as one uneven support set: indices `[W, S]` and their mask."""
        return padded(self.counts)

    def where(self, chosen: np.ndarray) -> "Subset":
        return Subset(self.dataset, self.name, self.members[chosen])

    def with_at_least(self, images: int) -> "Subset":
        """Without the classes that have fewer images."""
        return self.where(self.counts[self.labels] >= images)

    def thinned(self, classes: int, images: int) -> "Subset":
        """At most this many classes, evenly spread, with at most this many images each."""
        kept = np.linspace(0, len(self.classes) - 1, min(classes, len(self.classes))).round()
        rank = np.arange(len(self)) - self.starts[self.labels]
        return self.where(np.isin(self.labels, kept) & (rank < images))

    @cached_property
    def taxonomy(self) -> Taxonomy:
        return Taxonomy([info.parent for info in self.classes])

    def coarse_ids(self, known: tuple[str, ...]) -> np.ndarray:
        return self.taxonomy.coarse_ids(known)


def padded(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Images grouped by class as one uneven support set: indices `[W, S]` and their mask."""
    shots = np.arange(counts.max())
    mask = shots < counts[:, None]
    return (np.cumsum(counts) - counts)[:, None] + shots * mask, mask
