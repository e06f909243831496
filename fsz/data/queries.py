"""The images to classify, in whatever form. They stream through, and leave nothing in the cache."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fsz.data import tree
from fsz.data.features import Features, Rescaling, as_vectors
from fsz.data.pixels.decoding import decode_all, refuse_unreadable
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.reading.arrays import CHANNELS, as_array, as_picture, form_of
from fsz.data.reading.contents import contents_of
from fsz.data.reading.objects import image_of_item, images_in_frame, is_frame
from fsz.data.reading.options import ReadingOptions
from fsz.data.source import NOT_IMAGES, UNREADABLE, Reading, Sample
from fsz.errors import InputError


class Queries:
    """`names` has a name for each row that `batches` has given, and `reading` what was left out."""

    def __init__(
        self,
        X: Any,
        how: Preprocessing | Rescaling,
        shape: tuple[int, ...],
        options: ReadingOptions,
        grey: bool = False,
    ) -> None:
        """`shape` is the model's input's. `grey` says that the support set has no colours."""
        self.how, self.options, self.reading = how, options, Reading()
        self.names: list[str] = []
        self.can_skip = False
        """Only files that were found in folders can be left out, since no label waits for them."""
        if isinstance(how, Rescaling):
            self.items: Any = as_vectors(X.vectors if isinstance(X, Features) else X, shape[0])
        else:
            self.items = self._listed(X, grey)
        if not len(self.items):
            raise InputError("Pass at least one image.")

    def __len__(self) -> int:
        return len(self.items)

    def batches(self, size: int) -> Iterator[np.ndarray | list[np.ndarray]]:
        """Vectors, or images that are not yet enlarged."""
        if isinstance(self.how, Rescaling):
            for start in range(0, len(self), size):
                yield self.how.apply(self.items[start : start + size])
            return
        unreadable: list[str] = []
        self.names = []
        decoded = decode_all(map(self._sample, range(len(self))), self.how, unreadable)
        while batch := list(islice(decoded, size)):
            self.names += [sample.name for sample, _ in batch]
            yield [image.pixels for _, image in batch]
        if not (self.can_skip and self.options.skip_unreadable and self.names):
            refuse_unreadable(unreadable, self.can_skip and bool(self.names))
        self.reading.leave_out(UNREADABLE, sorted(unreadable))

    def _sample(self, place: int) -> Sample:
        item = self.items[place]
        if isinstance(item, Sample):
            return item
        image = image_of_item(item, self.options)
        name = str(image) if isinstance(image, str | Path) else f"image {place}"
        return Sample(as_picture(image, name), "", name)

    def _listed(self, X: Any, grey: bool) -> Any:
        if isinstance(X, str | Path):
            X = Paths([Path(X).expanduser()])
        if isinstance(X, Paths):
            self.can_skip = True
            return [sample for path in X for sample in self._at(path)]
        if is_frame(X):
            return images_in_frame(X, self.options)
        if isinstance(X, Image.Image | bytes | Mapping) or _is_one_array(X, grey):
            return [X]
        if hasattr(X, "to_numpy") or not (hasattr(X, "__len__") and hasattr(X, "__getitem__")):
            if not hasattr(X, "__iter__"):
                raise InputError(f"Pass an image, a list of them or a folder, not {form_of(X)}.")
            return list(X)
        return X

    def _at(self, path: Path) -> list[Sample]:
        if not path.exists():
            raise InputError(f"There is no image or folder '{path}'.")
        if not (path.is_dir() or tree.is_archive(path)):
            return [Sample(path.read_bytes, "", str(path))]
        found = Reading()
        _, images, others = contents_of(path, found)
        if not images:
            raise InputError(f"There are no images in '{path}'.")
        found.leave_out(NOT_IMAGES, [file.name for file in others])
        for reason, names in found.left_out.items():
            self.reading.leave_out(reason, [str(path / name) for name in names])
        return [Sample(file.read, "", str(file.path)) for file in images]


class Paths(list[Path]):
    """Images, folders and archives, as the command line names them."""


def _is_one_array(X: Any, grey: bool) -> bool:
    """Whether an array is one image, and not several grey ones."""
    shape: Any = getattr(X, "shape", ())
    if len(shape) not in (2, 3) or str(X.dtype).startswith(("object", "<U")):
        return False
    if len(shape) == 2 or shape[2] in CHANNELS:
        return True
    if shape[0] not in CHANNELS:
        return False
    planes = as_array(X)
    return not grey or bool((planes[:3] == planes[0]).all())
