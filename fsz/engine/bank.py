"""A subset's images or features, computed once, kept on the device if they fit, and gathered."""

import math
import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
import xxhash
from torch import Tensor

from fsz import progress
from fsz.data.dataset import Subset
from fsz.engine.device import images_per_batch, inference, resident_bytes, upload
from fsz.engine.model import Model
from fsz.engine.recipe import identity
from fsz.engine.tensors import tensor_digest
from fsz.files import cache_dir, digest, locked
from fsz.provenance import engine_digest


class Bank:
    embedded = False

    def __init__(self, subset: Subset, device: torch.device) -> None:
        self.subset, self.device = subset, device

    def fetch(self, indices: np.ndarray) -> None:
        """Announce indices that will be gathered, so that work is done in large batches."""

    def rows(self, indices: np.ndarray) -> Tensor:
        raise NotImplementedError

    def gather(self, indices: np.ndarray) -> Tensor:
        """Indices `[...]` into the subset to float32 `[..., *F]` on the device."""
        return self.rows(indices.reshape(-1)).unflatten(0, indices.shape)


def as_input(rows: Tensor) -> Tensor:
    """A store's rows as a backbone takes them. Images come out channels-last at no cost."""
    return rows.permute(0, 3, 1, 2) / 255 if rows.dtype == torch.uint8 else rows


class ImageBank(Bank):
    def __init__(self, subset: Subset, device: torch.device, resident: bool = True) -> None:
        super().__init__(subset, device)
        self.table = None
        store = subset.dataset.store
        # On the CPU the memory map is as near as the data can be.
        fits = len(subset) * math.prod(store.shape) < resident_bytes(device)
        if resident and fits and device.type != "cpu":
            blocks = np.array_split(subset.rows, 1 + len(subset) // 4096)
            self.table = torch.cat([upload(store.read(block), device) for block in blocks])

    def rows(self, indices: np.ndarray) -> Tensor:
        if self.table is not None:
            return as_input(self.table.index_select(0, upload(indices, self.device)))
        pixels = self.subset.dataset.store.read(self.subset.rows[indices])
        return as_input(upload(pixels, self.device))


class FeatureBank(Bank):
    """Embeds each image when it is first needed, and never again."""

    embedded = True

    def __init__(self, model: Model, subset: Subset, device: torch.device) -> None:
        super().__init__(subset, device)
        self.model, self.images = model, ImageBank(subset, device, resident=False)
        self.missing = np.ones(len(subset), bool)
        self.complete = False
        shape = (len(subset), *model.feature_shape)
        self.table = None
        if 4 * math.prod(shape) < resident_bytes(device):
            self.table = torch.empty(shape, device=device)
        self.file: FeatureFile | None = None
        path = _cache_path(model, subset, device)
        if path or self.table is None:
            self.file = FeatureFile(path, int(subset.rows.max()) + 1, shape[1:])

    def fetch(self, indices: np.ndarray) -> None:
        if self.complete:
            return
        wanted = np.zeros_like(self.missing)
        wanted[indices] = True
        wanted = np.flatnonzero(wanted & self.missing)
        size = images_per_batch(self.subset.dataset.input_shape, self.device)
        with inference(self.device), progress.track("Embedding", len(wanted)) as advance:
            for start in range(0, len(wanted), size):
                batch = wanted[start : start + size]
                features = self._features(batch)
                if self.table is not None:
                    self.table[upload(batch, self.device)] = features.to(self.device)
                self.missing[batch] = False
                advance(len(batch))
        self.complete = not self.missing.any()

    def _features(self, indices: np.ndarray) -> Tensor:
        def embed(chosen: np.ndarray | slice) -> Tensor:
            return self.model.embed(self.images.rows(indices[chosen]))

        return self.file.get(self.subset.rows[indices], embed) if self.file else embed(slice(None))

    def rows(self, indices: np.ndarray) -> Tensor:
        if not self.complete and self.missing[indices].any():
            self.fetch(indices)
        if self.table is not None:
            return self.table.index_select(0, upload(indices, self.device))
        assert self.file
        return upload(self.file.read(self.subset.rows[indices]), self.device)


class FeatureFile:
    """Features on disk by row of the store. Each row has a checksum, so a torn one is redone."""

    def __init__(self, path: Path | None, count: int, shape: tuple[int, ...]) -> None:
        """Without a path, the file is nameless and goes with this object."""
        self.record = np.dtype([("checksum", "<u8"), ("features", "<f4", shape)])
        if path:
            path.touch()
        # It stays open, so that clearing the cache cannot break a run that uses it.
        self.file = path.open("rb+") if path else tempfile.TemporaryFile(dir=cache_dir("features"))  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        with locked(path) if path else nullcontext():
            if self.file.seek(0, os.SEEK_END) < count * self.record.itemsize:
                self.file.truncate(count * self.record.itemsize)  # sparse until written
        self.records = np.memmap(self.file, self.record, "r", shape=count)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(self.records["features"][rows])

    def get(self, rows: np.ndarray, embed: Callable[[np.ndarray], Tensor]) -> Tensor:
        features = self.read(rows)
        stale = np.flatnonzero(self.records["checksum"][rows] != _checksums(features))
        if len(stale):
            features[stale] = embed(stale).cpu().numpy()
            fresh = np.empty(len(stale), self.record)
            fresh["features"], fresh["checksum"] = features[stale], _checksums(features[stale])
            # Written, not mapped: a full disk is then an error and not a bus fault.
            for row, record in zip(rows[stale].tolist(), fresh, strict=True):
                self.file.seek(row * self.record.itemsize)
                self.file.write(record.tobytes())
            self.file.flush()
        return torch.from_numpy(features)


def _checksums(features: np.ndarray) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in features], np.uint64)


def _cache_path(model: Model, subset: Subset, device: torch.device) -> Path | None:
    """Only a frozen backbone's features are worth keeping."""
    images = subset.dataset.store.key
    if not (model.frozen and images and (code := identity([model.recipe.backbone]))):
        return None
    weights = tensor_digest(model.backbone.state_dict())
    engine = engine_digest("engine/*.py", "parts.py"), torch.__version__, device.type
    return cache_dir("features") / f"{digest(images, code, weights, model.needs_maps, engine)}.rows"


def bank_for(model: Model, subset: Subset, device: torch.device) -> Bank:
    """What evaluation gathers from."""
    return FeatureBank(model, subset, device) if model.embeds_once else ImageBank(subset, device)
