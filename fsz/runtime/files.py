"""The cache's place, content keys, and writes that are whole or absent."""

import json
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
import xxhash
from filelock import FileLock

from fsz.errors import FszError, InputError

PARTIAL = ".partial"


def cache_root() -> Path:
    return Path(os.environ.get("FSZ_CACHE_DIR") or platformdirs.user_cache_dir("fsz")).expanduser()


def cache_dir(section: str) -> Path:
    folder = cache_root() / section
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(
            f"Cannot create the cache '{folder}': {error.strerror}. Set FSZ_CACHE_DIR to a "
            "folder that you can write to."
        ) from None
    return folder


def digest(*values: Any) -> str:
    """A key for JSON-like values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values, sort_keys=True, default=repr).encode())


def file_digest(path: Path) -> str:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def stamp(path: Path) -> tuple[str, int, int, int]:
    """Changes whenever the file does."""
    try:
        status = path.stat()
    except OSError:
        return str(path), 0, 0, 0  # whoever reads it will name it
    # The change time catches a replacement that keeps the size and the modification time.
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def locked(path: Path) -> FileLock:
    """A lock for `path` among processes. The system frees it when its holder dies."""
    return FileLock(path.with_name(path.name + ".lock"))


def write_error(path: Path, error: OSError) -> FszError:
    cached = path.is_relative_to(cache_root())
    advice = (
        " Run `fsz cache --clear all`, or set FSZ_CACHE_DIR to another place." if cached else ""
    )
    return FszError(f"Cannot write '{path}': {error.strerror or error}.{advice}")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` only if the block ends well."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{threading.get_ident()}{PARTIAL}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        partial.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
