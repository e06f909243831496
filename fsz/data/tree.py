"""Lists the files below a folder or in a zip, without the litter that systems leave there."""

import os
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fsz.errors import InputError, encodable

# Formats that Pillow may lack are listed too: such a photo is then refused, not left out.
IMAGE_ENDINGS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif"),
)
LARGEST_MEMBER = 1 << 30
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}


class File(NamedTuple):
    parts: tuple[str, ...]
    """The path below the root."""
    read: Callable[[], bytes]
    path: Path
    """As the system spells it, which for a file in a zip leads through the zip."""

    @property
    def name(self) -> str:
        return "/".join(self.parts)


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def composed(text: str) -> str:
    """macOS writes `ü` as two code points, and people type one. Stray bytes become escapes."""
    return unicodedata.normalize("NFC", encodable(text))


def _is_litter(name: str) -> bool:
    return (name.startswith(".") and name != ".") or name.lower() in _LITTER


def walk(root: Path, _above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file below `root`, sorted, through links but not round their loops."""
    if (real := root.resolve()) in _above:
        return
    try:
        entries = sorted(os.scandir(root), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list '{root}': {error.strerror}.") from None
    for entry in entries:
        if _is_litter(entry.name):
            continue
        if entry.is_dir():
            yield from walk(root / entry.name, (*_above, real))
        else:
            yield root / entry.name


def on_disk(path: Path, root: Path) -> File:
    return File(tuple(map(composed, path.parts[len(root.parts) :])), path.read_bytes, path)


def zip_members(archive: Path) -> Iterator[File]:
    """The files of a zip, which are read into memory and never unpacked to disk."""
    try:
        opened = zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise InputError(f"The names in '{archive}' are not UTF-8. Use it unpacked.") from None
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot open '{archive}': {error}. Replace or remove it.") from None
    for info in opened.infolist():
        parts = tuple(composed(info.filename).replace("\\", "/").removeprefix("./").split("/"))
        if parts[-1] and not any(map(_is_litter, parts)):
            yield File(
                parts, partial(_read_member, opened, info), archive / info.filename.lstrip("/")
            )


def _read_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    if info.file_size > LARGEST_MEMBER:
        raise InputError(f"it unpacks to more than the limit of {LARGEST_MEMBER >> 30} GiB")
    return archive.read(info)


def images_below(root: Path) -> list[File]:
    found = zip_members(root) if is_zip(root) else (on_disk(path, root) for path in walk(root))
    return [file for file in found if is_image(file.parts[-1])]
