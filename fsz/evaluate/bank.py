"""Images or their features, computed once, kept on the device if they fit, and gathered."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.data.store import ImageStore, Store, as_input
from fsz.evaluate.embedding import Embedder, Rows, on_device
from fsz.evaluate.feature_file import FeatureFile, LateWriter, cached_features
from fsz.model.model import Model
from fsz.runtime.device import upload
from fsz.runtime.memory import images_per_batch, resident_bytes
from fsz.runtime.provenance import code_digest
from fsz.runtime.threads import ahead, host_threads

_ROWS_PER_READ = 256
_MOST_READERS = 4


class Bank:
    """Rows on the device: features if `embedded`, and images otherwise."""

    def __init__(self, table: Tensor | None, device: torch.device, embedded: bool) -> None:
        self.table, self.device, self.embedded = table, device, embedded

    def fetch(self, indices: np.ndarray) -> None:
        """Announce indices that will be gathered, so that work is done in large batches."""

    def rows(self, indices: np.ndarray) -> Tensor:
        assert self.table is not None
        return self.table.index_select(0, upload(indices, self.device))

    def gather(self, indices: np.ndarray) -> Tensor:
        """Indices `[...]` to float32 `[..., *F]`."""
        return self.rows(indices.reshape(-1)).unflatten(0, indices.shape)

    def whole(self, count: int) -> Tensor:
        """All its `count` rows, and not as a copy if it has them at hand."""
        self.fetch(everything := np.arange(count))
        return self.table if self.embedded and self.table is not None else self.rows(everything)


def _read(store: Store, rows: np.ndarray, device: torch.device) -> Rows:
    return store.read(rows) if device.type == "cpu" else store.read_unenlarged(rows)


class ImageBank(Bank):
    def __init__(self, store: Store, store_rows: np.ndarray, device: torch.device) -> None:
        super().__init__(None, device, embedded=False)
        self.store, self.store_rows = store, store_rows
        # On the CPU the memory map is as near as data can be.
        on_gpu = device.type in ("cuda", "mps")
        if on_gpu and len(store_rows) * math.prod(store.shape) < resident_bytes(device):
            size = images_per_batch(store.input_shape, device)
            first = self._uploaded(store_rows[:1])
            self.table = first.new_empty(len(store_rows), *store.shape)
            for start in range(0, len(store_rows), size):
                self.table[start : start + size] = self._uploaded(store_rows[start : start + size])

    def _uploaded(self, rows: np.ndarray) -> Tensor:
        return on_device(_read(self.store, rows, self.device), self.store.input_shape, self.device)

    def rows(self, indices: np.ndarray) -> Tensor:
        if self.table is not None:
            return as_input(super().rows(indices))
        return as_input(self._uploaded(self.store_rows[indices]))


class FeatureBank(Bank):
    """Embeds each image when it is first needed, and never again.

    With `cached`, the features also go to the cache. By default a frozen backbone's do.
    """

    def __init__(
        self,
        model: Model,
        store: Store,
        store_rows: np.ndarray,
        device: torch.device,
        cached: bool | None = None,
    ) -> None:
        shape = (len(store_rows), *model.feature_shape)
        fits = 4 * math.prod(shape) < resident_bytes(device)
        super().__init__(torch.empty(shape, device=device) if fits else None, device, embedded=True)
        self.embedder, self.store, self.store_rows = Embedder(model, device), store, store_rows
        self.missing = np.ones(len(store_rows), bool)
        self.complete = False
        cached = model.frozen if cached is None else cached
        path = _cache_path(model, store, device) if cached else None
        self.file = FeatureFile(path, shape[1:]) if path or not fits else None
        self.keys = store_rows.astype(np.uint64)
        """In the cache an image goes by its pixels, so that it is found again in any dataset."""
        self.by_pixels = path is not None

    def fetch(self, indices: np.ndarray) -> None:
        if self.complete:
            return
        asked = np.zeros_like(self.missing)
        asked[indices] = True
        wanted = np.flatnonzero(asked & self.missing)
        if self.by_pixels and isinstance(self.store, ImageStore):
            self.keys[wanted] = self.store.keys(self.store_rows[wanted])
        if self.file:
            self._load(self.file, wanted)
        if len(wanted := wanted[self.missing[wanted]]):
            self._embed(wanted)
        self.complete = not self.missing.any()

    def _load(self, file: FeatureFile, indices: np.ndarray) -> None:
        for start in range(0, len(indices), _ROWS_PER_READ):
            batch = indices[start : start + _ROWS_PER_READ]
            features, intact = file.read(self.keys[batch])
            if intact.any():
                self._keep(batch[intact], upload(features[intact], self.device))

    def _embed(self, indices: np.ndarray) -> None:
        """Threads read the next batches, and write the last ones, while the device computes."""
        size = self.embedder.batch_size
        batches = [indices[start : start + size] for start in range(0, len(indices), size)]

        def read(batch: np.ndarray) -> Rows:
            return _read(self.store, self.store_rows[batch], self.device)

        # A CPU's cores are busy with the network, unless there are small images to enlarge.
        alone = len(batches) == 1 or (self.device.type == "cpu" and self.store.uniform)
        readers = min(host_threads(), _MOST_READERS)
        inputs = map(read, batches) if alone else ahead(read, batches, readers)
        with progress.track("Embedding", len(indices)) as advance, LateWriter(self.file) as writer:
            for batch, rows in zip(batches, inputs, strict=True):
                features = self.embedder(rows)
                writer.add(self.keys[batch], features)
                self._keep(batch, features)
                advance(len(batch))

    def _keep(self, indices: np.ndarray, features: Tensor) -> None:
        if self.table is not None:
            self.table[upload(indices, self.device)] = features
        self.missing[indices] = False

    def rows(self, indices: np.ndarray) -> Tensor:
        if not self.complete and self.missing[indices].any():
            self.fetch(indices)
        if self.table is not None:
            return super().rows(indices)
        assert self.file
        return upload(self.file.read_written(self.keys[indices]), self.device)


def _cache_path(model: Model, store: Store, device: torch.device) -> Path | None:
    if not isinstance(store, ImageStore):
        return None
    how = store.shape, model.needs_maps, model.settings.precision, device.type
    return cached_features(model, how, code_digest(__name__))


def bank_for(
    model: Model, store: Store, rows: np.ndarray, device: torch.device, cached: bool | None = None
) -> Bank:
    """Features, unless the model adapts its backbone to each task."""
    if model.embeds_once:
        return FeatureBank(model, store, rows, device, cached)
    return ImageBank(store, rows, device)
