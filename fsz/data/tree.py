"""Lists the files below a folder or in an archive."""

import io
import os
import tarfile
import tempfile
import threading
import unicodedata
import weakref
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from fsz.errors import InputError, encodable
from fsz.runtime.files import cache_dir, write_error

# Formats that cannot be read are listed too: such a photo is then refused, not left out.
IMAGE_ENDINGS = (
    ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif",
    ".ppm", ".pgm", ".pbm", ".jp2", ".avif", ".heic", ".heif",
)  # fmt: skip
LARGEST_MEMBER = 1 << 30
DEEPEST = 64
_MOST_VISITS = 16
_LARGEST_GROWTH = 200
_TAR_ENDINGS = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_LITTER = {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"}

Skipped = Callable[[str], None]
"""Is told the name of each hidden file or folder, and of whatever else is passed over."""


class File(NamedTuple):
    parts: tuple[str, ...]
    """The path below the root."""
    open: Callable[[], IO[bytes]]
    path: Path
    """As the system spells it, which for a file in an archive leads through the archive."""

    @property
    def name(self) -> str:
        return "/".join(self.parts)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS)


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith((".zip", *_TAR_ENDINGS)) and path.is_file()


def composed(text: str) -> str:
    """macOS writes `ü` as two code points, and people type one. Stray bytes become escapes."""
    return text if text.isascii() else unicodedata.normalize("NFC", encodable(text))


def files_below(root: Path, skipped: Skipped = lambda name: None) -> list[File]:
    """The files of a folder or of an archive."""
    if is_zip(root):
        return list(zip_members(root, skipped))
    if is_archive(root):
        return _tar_members(root, skipped)
    return [on_disk(path, root) for path in walk(root, skipped)]


def on_disk(path: Path, root: Path | None = None) -> File:
    parts = path.parts[len(root.parts) :] if root else path.parts
    return File(tuple(map(composed, parts)), lambda: path.open("rb"), path)


def walk(root: Path, skipped: Skipped = lambda name: None) -> Iterator[Path]:
    """Every file below `root`, sorted, through links but not round their loops."""
    visits: Counter[Path] = Counter()

    def below(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if (real := folder.resolve()) in above:
            skipped(composed(folder.relative_to(root).as_posix()))
            return
        visits[real] += 1
        if visits[real] > _MOST_VISITS:
            raise InputError(
                f"Links lead to '{real}' by more than {_MOST_VISITS} ways. Remove the links below "
                f"'{root}', or name a folder without them."
            )
        _require_shallow(len(above), root)
        for entry in _entries(folder):
            path = folder / entry.name
            # A link that leads nowhere stays, so that a lost image is refused by name.
            usable = path.is_file() or not path.exists() if entry.is_symlink() else entry.is_file()
            if not _is_litter(entry.name) and usable:
                yield path
            elif not _is_litter(entry.name) and entry.is_dir():
                yield from below(path, (*above, real))
            else:
                skipped(composed(path.relative_to(root).as_posix()))

    return below(root, ())


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot list '{folder}': {error.strerror}.") from None


def _require_shallow(depth: int, root: Path) -> None:
    if depth > DEEPEST:
        raise InputError(f"Folders lie more than {DEEPEST} deep in '{root}'. Flatten them.")


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _member_parts(name: str, archive: Path, skipped: Skipped) -> tuple[str, ...]:
    """Empty for a member that is passed over."""
    pieces = composed(name).replace("\\", "/").split("/")
    parts = tuple(piece for piece in pieces if piece not in ("", "."))
    _require_shallow(len(parts) - 1, archive)
    if any(map(_is_litter, parts)):
        skipped("/".join(parts))
        return ()
    return parts


def zip_members(archive: Path, skipped: Skipped = lambda name: None) -> Iterator[File]:
    """The files of a zip, which are read into memory and never unpacked to disk."""
    try:
        opened = zipfile.ZipFile(archive, metadata_encoding="utf-8")
    except UnicodeDecodeError:
        raise InputError(f"The names in '{archive}' are not UTF-8. Use it unpacked.") from None
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot open '{archive}': {error}. Replace or remove it.") from None
    for info in opened.infolist():
        is_file = not info.filename.endswith(("/", "\\"))
        if is_file and (parts := _member_parts(info.filename, archive, skipped)):
            yield File(parts, partial(_open_in_zip, opened, info), archive.joinpath(*parts))


def _open_in_zip(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    _require_small(info.file_size)
    return archive.open(info)


def _require_small(size: int) -> None:
    if size > LARGEST_MEMBER:
        raise InputError(f"it unpacks to more than the limit of {LARGEST_MEMBER >> 30} GiB")


class _Spool:
    """A nameless file for a tar's members, since a compressed tar cannot be read out of order."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile(dir=cache_dir("images"))  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def add(self, content: bytes) -> int:
        try:
            start = self.file.tell()
            self.file.write(content)
            self.file.flush()
        except OSError as error:
            raise write_error(cache_dir("images"), error) from error
        return start

    def open(self, start: int, size: int) -> IO[bytes]:
        _require_small(size)
        with self.lock:
            self.file.seek(start)
            return io.BytesIO(self.file.read(size))


def _tar_members(archive: Path, skipped: Skipped) -> list[File]:
    spool, files = _Spool(), []
    room = LARGEST_MEMBER + _LARGEST_GROWTH * archive.stat().st_size
    try:
        with tarfile.open(archive, "r|*") as opened:
            for member in opened:
                if (room := room - member.size) < 0:
                    raise InputError(
                        f"'{archive}' unpacks to more than {_LARGEST_GROWTH} times its size. Use "
                        "it unpacked."
                    )
                parts = () if member.isdir() else _member_parts(member.name, archive, skipped)
                if parts and member.isfile() and (content := opened.extractfile(member)):
                    start = spool.add(content.read() if member.size <= LARGEST_MEMBER else b"")
                    opener = partial(spool.open, start, member.size)
                    files.append(File(parts, opener, archive.joinpath(*parts)))
                elif parts:
                    skipped("/".join(parts))
    except (OSError, EOFError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"Cannot open '{archive}': {error}. Replace or remove it.") from None
    return sorted(files, key=lambda file: file.parts)
