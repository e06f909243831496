"""Opens an image file, whatever its name says. Content decides what is an image."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from PIL import Image, UnidentifiedImageError

from fsz.errors import InputError

LARGEST_IMAGE = 1 << 28
"""In pixels. A phone's 200-megapixel photo fits."""
# Not all of Pillow's: some have no signature, and one starts another program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_RARE_FORMATS = ("ICO", "PSD", "QOI", "DDS", "PCX", "TGA", "SGI")
_TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH, _PNG_KIND = 24, 25
_ORIENTATION = 274
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_users_of_own_limit: list[int | None] = []
_lock = threading.Lock()


@contextmanager
def own_pixel_limit() -> Iterator[None]:
    """Pillow's limit belongs to the process, so it returns when the last thread is done."""
    with _lock:
        _users_of_own_limit.append(Image.MAX_IMAGE_PIXELS)
        Image.MAX_IMAGE_PIXELS = LARGEST_IMAGE
    try:
        yield
    finally:
        with _lock:
            Image.MAX_IMAGE_PIXELS = _users_of_own_limit.pop()


def holds_an_image(file: IO[bytes]) -> bool:
    head = file.read(1 << 16)
    if head.startswith((*_TIFF, b"\xff\xd8\xff", b"\x89PNG")) or _is_heic(head):
        return True
    if head[:4] == b"RIFF":
        return head[8:12] == b"WEBP"
    if head[4:8] == b"ftyp":
        return head[8:12] in (b"avif", b"avis")
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # decoders raise anything
        return bool(Image.open(io.BytesIO(head), formats=_known(*_FORMATS, *_RARE_FORMATS[:4])))
    return False


def _is_heic(content: bytes) -> bool:
    return content[4:8] == b"ftyp" and content[8:11] in (b"hei", b"hev", b"mif", b"msf")


def _known(*formats: str) -> list[str]:
    Image.init()
    return [name for name in formats if name in Image.OPEN]


def open_image(content: bytes, full_depth: bool) -> Image.Image | np.ndarray:
    """With `full_depth`, an image that Pillow would cut to 8 bits comes as an array `[H, W, C]`."""
    if full_depth and content.startswith(_TIFF) and _is_deep_tiff(content):
        return _tiff_values(content)
    try:
        image = Image.open(io.BytesIO(content), formats=_known(*_FORMATS, *_RARE_FORMATS))
    except UnidentifiedImageError:
        if content.startswith(_TIFF):
            return _tiff_values(content)
        if _is_heic(content):
            return _open_heic(content)
        raise InputError("not an image format that fsz reads") from None
    _require_within_limit(image.width * image.height)
    if full_depth and image.format == "PNG" and content[_PNG_DEPTH] == 16 and content[_PNG_KIND]:
        import imagecodecs

        values = imagecodecs.png_decode(content)
        colours = 1 if values.shape[2] == 2 else 3
        if (values[..., colours:] == 65535).all():  # with transparency, it is no measurement
            return _turned(values[..., :colours], _orientation(image))
    return image


def _open_heic(content: bytes) -> Image.Image:
    import pillow_heif

    heif = pillow_heif.open_heif(content)
    _require_within_limit(heif.size[0] * heif.size[1])
    return heif.to_pillow()


def _is_deep_tiff(content: bytes) -> bool:
    import tifffile

    with suppress(Exception), tifffile.TiffFile(io.BytesIO(content)) as tiff:  # Pillow may manage
        page = tiff.pages.first
        return bool(np.max(page.bitspersample) > 8 or page.samplesperpixel > 4)
    return False


def _require_within_limit(pixels: int) -> None:
    if pixels > LARGEST_IMAGE:
        raise InputError(f"its {pixels:,} pixels exceed the limit of {LARGEST_IMAGE:,}")


def _tiff_values(content: bytes) -> np.ndarray:
    """Every axis but height and width counts as bands. Alpha is dropped."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as tiff:
        series = tiff.series[0]
        _require_within_limit(series.size // 3)
        rows_and_columns = series.axes.index("Y"), series.axes.index("X")
        values = np.moveaxis(series.asarray(maxworkers=1), rows_and_columns, (0, 1))
        values = values.reshape(*values.shape[:2], -1)
        has_alpha = tuple(series.keyframe.extrasamples) in ((1,), (2,))
        orientation = series.keyframe.tags.valueof(_ORIENTATION)
    # Writers mark the fourth of any four bands as alpha, so only one that looks like it goes.
    if has_alpha and np.mean(values[..., -1] == values[..., -1].max()) > 0.1:
        values = values[..., :-1]
    return _turned(values, orientation)


def upright(image: Image.Image) -> Image.Image:
    """Turned as its EXIF data says. Data that cannot be read says nothing."""
    image.load()  # this turns a TIFF, and removes its tag
    turn = _UPRIGHT.get(_orientation(image) or 1)
    return image if turn is None else image.transpose(turn)


def _orientation(image: Image.Image) -> int | None:
    with suppress(Exception):  # Pillow raises half a dozen types for damaged EXIF data
        return int(image.getexif()[_ORIENTATION])
    return None


def _turned(values: np.ndarray, orientation: int | None) -> np.ndarray:
    if (turn := _UPRIGHT.get(orientation or 1)) is None:
        return values
    bands = (Image.fromarray(band.astype(np.float32)) for band in np.moveaxis(values, 2, 0))
    return np.dstack([np.asarray(band.transpose(turn)) for band in bands])
