"""Reads the pickles that benchmarks come in, and never runs code from them."""

import pickle
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

import fsz

_ALLOWED = {
    "numpy.ndarray": np.ndarray,
    "numpy.dtype": np.dtype,
    "numpy.core.multiarray._reconstruct": np.zeros(0).__reduce__()[0],
    "numpy.core.multiarray.scalar": np.int64(0).__reduce__()[0],
    "numpy.core.numeric._frombuffer": np.zeros(1).__reduce_ex__(5)[0],
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 spells bytes
    "__builtin__.bytes": lambda: b"",
    "collections.OrderedDict": dict,
}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get(f"{module.replace('._core', '.core')}.{name}")
        if found is None:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not plain data")
        return found


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a damaged or unexpected file into a message."""
    unpacking = (pickle.UnpicklingError, tarfile.TarError, zlib.error, OSError, EOFError)
    try:
        yield
    except fsz.InputError:
        raise
    except (*unpacking, LookupError, ValueError, TypeError, AttributeError) as error:
        raise fsz.InputError(
            f"Cannot read '{path}' ({type(error).__name__}: {error}). Replace or remove it."
        ) from error


def load_pickle(path: Path, opened: IO[bytes] | None = None) -> Any:
    with reading(path), opened or path.open("rb") as file:
        return _with_text(_ArrayUnpickler(file, encoding="latin1").load())


def _with_text(value: Any) -> Any:
    """Keys that came from Python 2 may be bytes."""
    if not isinstance(value, dict):
        return value
    return {as_text(key): _with_text(item) for key, item in value.items()}


def as_text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
