"""Features on disk, by row of an image store."""

import tempfile
import time
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
import torch
import xxhash
from torch import Tensor

from fsz.runtime.files import cache_dir, write_error

_MOST_WAITING_BYTES, _MOST_WAITING_SECONDS = 64 << 20, 5


class FeatureFile:
    """Each row has a checksum, so that one which is torn or was never written shows.

    Only written rows are read through a memory map. Mapping a hole needs space on some file
    systems, and a full one would then kill the process.
    """

    def __init__(self, path: Path | None, shape: tuple[int, ...]) -> None:
        """Without a path, the file is nameless and goes with this object."""
        self.path = path or cache_dir("features")
        self.record = np.dtype([("checksum", "<u8"), ("features", "<f4", shape)])
        self.mapped = np.empty(0, self.record)
        # It stays open, so that clearing the cache cannot break a run that uses it.
        if path:
            path.touch()
            self.file = path.open("rb+", buffering=0)
        else:
            self.file = tempfile.TemporaryFile(buffering=0, dir=self.path)  # noqa: SIM115
        weakref.finalize(self, self.file.close)

    def read(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows' features, and which of them are intact."""
        records = np.zeros(len(rows), self.record)
        for row, record in zip(rows.tolist(), _bytes_of(records), strict=True):
            self.file.seek(row * self.record.itemsize)
            self.file.readinto(record)
        features = np.ascontiguousarray(records["features"])
        return features, records["checksum"] == _checksums(features)

    def read_written(self, rows: np.ndarray) -> np.ndarray:
        if len(self.mapped) <= rows.max(initial=-1):
            self.mapped = np.memmap(self.file, self.record, "r", shape=int(rows.max()) + 1)
        return np.ascontiguousarray(self.mapped["features"][rows])

    def write(self, rows: np.ndarray, features: np.ndarray) -> None:
        records = np.empty(len(rows), self.record)
        records["features"], records["checksum"] = features, _checksums(features)
        try:
            for row, record in zip(rows.tolist(), _bytes_of(records), strict=True):
                self.file.seek(row * self.record.itemsize)
                while len(record):
                    record = record[self.file.write(record) :]
        except OSError as error:
            raise write_error(self.path, error) from error


class LateWriter:
    """Fetches features from their device in large blocks, since it must wait for each, and writes
    them in a thread. At the end of its block all are written, also after an interruption."""

    def __init__(self, file: FeatureFile | None) -> None:
        self.file, self.thread = file, ThreadPoolExecutor(1)
        self.rows: list[np.ndarray] = []
        self.features: list[Tensor] = []
        self.writing: Future[None] | None = None
        self.bytes, self.since = 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self.thread:
            self._send()
            self._wait()

    def add(self, rows: np.ndarray, features: Tensor) -> None:
        if self.file is None:
            return
        self.rows.append(rows)
        self.features.append(features)
        self.bytes += features.nbytes
        overdue = time.monotonic() > self.since + _MOST_WAITING_SECONDS
        if overdue or self.bytes > _MOST_WAITING_BYTES:
            self._send()

    def _send(self) -> None:
        if not (self.file and self.rows):
            return
        block = np.concatenate(self.rows), torch.cat(self.features).cpu().numpy()
        self.rows, self.features, self.bytes, self.since = [], [], 0, time.monotonic()
        self._wait()
        self.writing = self.thread.submit(self.file.write, *block)

    def _wait(self) -> None:
        if self.writing:
            self.writing.result()


def _bytes_of(records: np.ndarray) -> np.ndarray:
    return records.view(np.uint8).reshape(len(records), -1)


def _checksums(features: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in features], np.uint64)
