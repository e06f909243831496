"""Decoded images on disk, written once and then memory-mapped."""

import json
from collections.abc import Sized
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fsz import progress
from fsz.data.images import Preprocessing, decode_all, enlarge
from fsz.data.source import Sample, Source
from fsz.errors import InputError
from fsz.runtime.files import cache_dir, digest, file_digest, locked, replacing, stamp, write_whole
from fsz.runtime.provenance import code_digest

_LARGEST_VERIFIED = 2 << 30


@dataclass(frozen=True)
class Index:
    """One entry a row of the store, as its `Sample` described it."""

    label: list[str]
    name: list[str]
    coarse: list[str | None]
    split: list[str | None]
    content: list[int]

    def add(self, sample: Sample, content: int) -> None:
        self.label.append(sample.label)
        self.name.append(sample.name)
        self.coarse.append(sample.coarse)
        self.split.append(sample.split)
        self.content.append(content)


class Store:
    """Rows of pixels or of features. Row `r + k * len(store)` is row `r` after k quarter turns."""

    index: Index
    shape: tuple[int, ...]
    key: str | None = None
    """Identifies the rows' values, where they are worth caching features for."""

    def __len__(self) -> int:
        return len(self.index.label)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """`[C, H, W]`, or `[D]`."""
        return (*self.shape[-1:], *self.shape[:-1])

    def read(self, rows: np.ndarray) -> np.ndarray:
        """uint8 `[N, H, W, C]`, or float32 `[N, D]`."""
        raise NotImplementedError


class ImageStore(Store):
    def __init__(self, pixels: Path, header: dict[str, Any], how: Preprocessing) -> None:
        self.index = Index(**header["index"])
        self.sides = np.array(header["sides"])
        self.offsets = np.concatenate([[0], np.cumsum(self.sides**2 * how.channels)])
        self.pixels = np.asarray(np.memmap(pixels, np.uint8, "r"))
        self.checksum = header["checksum"]
        self.channels = how.channels
        self.resize(how.size)

    def resize(self, size: int) -> None:
        self.shape = (size, size, self.channels)
        self.uniform = bool((self.sides == size).all())
        self.key = digest(self.checksum, self.shape)

    def read(self, rows: np.ndarray) -> np.ndarray:
        turns, rows = np.divmod(rows, len(self))
        if self.uniform:
            images = self.pixels.reshape(-1, *self.shape)[rows]
        else:
            images = np.stack([enlarge(self._stored(row), self.shape[0]) for row in rows])
        for turn in np.unique(turns[turns > 0]):
            images[turns == turn] = np.rot90(images[turns == turn], turn, (1, 2))
        return images

    def _stored(self, row: int) -> np.ndarray:
        side = self.sides[row]
        return self.pixels[self.offsets[row] : self.offsets[row + 1]].reshape(side, side, -1)


def open_store(source: Source, identity: Any, how: Preprocessing) -> ImageStore:
    """The source's images, decoded now unless an intact copy is in the cache.

    A source without an `identity` is always decoded, over the last one like it.
    """
    code = code_digest(type(source), __name__)
    key = digest(identity, asdict(how), code, sorted(map(stamp, source.files())))
    pixels = cache_dir("images") / f"{key}.pixels"
    with locked(pixels):
        header = (identity and _intact_header(pixels)) or _build(source, how, pixels)
        return ImageStore(pixels, header, how)


def _intact_header(pixels: Path) -> dict[str, Any] | None:
    try:
        seal, text = pixels.with_suffix(".index").read_text("utf-8").split("\n")
        header, size = json.loads(text), pixels.stat().st_size
    except (OSError, ValueError):
        return None
    intact = seal == digest(text) and size == header["bytes"]
    if intact and (size > _LARGEST_VERIFIED or file_digest(pixels) == header["checksum"]):
        return header
    return None


def _build(source: Source, how: Preprocessing, pixels: Path) -> dict[str, Any]:
    samples = source.samples()
    index, sides = Index([], [], [], [], []), []
    total = len(samples) if isinstance(samples, Sized) else None
    with (
        progress.track("Decoding", total) as advance,
        replacing(pixels) as partial,
        partial.open("wb") as file,
    ):
        for sample, decoded in decode_all(samples, how, advance):
            file.write(decoded.pixels.tobytes())
            sides.append(len(decoded.pixels))
            index.add(sample, decoded.content)
        if not sides:
            raise InputError("The dataset has no images.")
    size, checksum = pixels.stat().st_size, file_digest(pixels)
    header = {"index": vars(index), "sides": sides, "bytes": size, "checksum": checksum}
    text = json.dumps(header)
    write_whole(pixels.with_suffix(".index"), f"{digest(text)}\n{text}")
    return header
