"""From any ordinary image to the square of pixels that a model sees."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from PIL import Image, ImageOps, UnidentifiedImageError

from fsz.data.source import Picture, Sample
from fsz.errors import InputError, listed

_SAMPLES_PER_JOB = 32
_DRAFT_MARGIN = 2


@dataclass(frozen=True)
class Preprocessing:
    """Upright, on white, cropped to the central square, and resized to `size`."""

    size: int
    channels: int = 3
    invert: bool = False


class Decoded(NamedTuple):
    pixels: np.ndarray
    """`[side, side, C]`. A small image keeps its size until `enlarge`, which saves disk."""
    content: int
    """A digest of the image that does not depend on the preprocessing."""


def decode(picture: Picture, how: Preprocessing) -> Decoded:
    content = None
    if isinstance(picture, bytes):
        image: Image.Image = Image.open(io.BytesIO(picture))
        if image.format in ("JPEG", "MPO"):
            # Its pixels depend on the decoder and on the scale, so its bytes identify it.
            content = xxhash.xxh3_64_intdigest(picture)
            image.draft(None, (_DRAFT_MARGIN * how.size,) * 2)
    else:
        image = Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
    image = _opaque(ImageOps.exif_transpose(image))
    if content is None:
        content = xxhash.xxh3_64_intdigest(image.tobytes(), seed=image.width)
    side = min(how.size, *image.size)
    image = image.convert("L" if how.channels == 1 else "RGB")
    pixels = _array(ImageOps.fit(image, (side, side), Image.Resampling.LANCZOS))
    return Decoded(255 - pixels if how.invert else pixels, content)


def _array(image: Image.Image) -> np.ndarray:
    return np.atleast_3d(np.asarray(image))


def _opaque(image: Image.Image) -> Image.Image:
    """As 8-bit grey or RGB. Pillow's own conversion clips deep images and ignores transparency."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, np.float32)
        white = 1 if image.mode == "F" else 65535
        return Image.fromarray(
            (values * 255 / max(white, values.max())).clip(0).round().astype("B")
        )
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def enlarge(pixels: np.ndarray, size: int) -> np.ndarray:
    if len(pixels) == size:
        return pixels
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return _array(image.resize((size, size), Image.Resampling.BICUBIC))


def decode_all(
    samples: Iterable[Sample], how: Preprocessing, advance: Callable[[int], None]
) -> Iterator[tuple[Sample, Decoded]]:
    """Decode in parallel and in order. At the end, refuse if any was unreadable, naming them."""
    unreadable: list[str] = []

    def work(batch: list[Sample]) -> list[tuple[Sample, Decoded]]:
        done = []
        for sample in batch:
            try:
                picture = sample.image() if callable(sample.image) else sample.image
                done.append((sample, decode(picture, how)))
            except UnidentifiedImageError:
                unreadable.append(f"{sample.name} (not an image format that Pillow reads)")
            except Exception as error:  # decoders and archives raise a dozen unrelated types
                unreadable.append(f"{sample.name} ({error})")
        return done

    workers, remaining = torch.get_num_threads(), iter(samples)
    jobs: deque[Future[list[tuple[Sample, Decoded]]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        while (batch := list(islice(remaining, _SAMPLES_PER_JOB))) or jobs:
            if batch:
                jobs.append(pool.submit(work, batch))
            if not batch or len(jobs) > 2 * workers:
                done = jobs.popleft().result()
                advance(len(done))
                yield from done
    if unreadable:
        raise InputError(
            f"Cannot read these images: {listed(sorted(unreadable))}. Replace or remove them."
        )
