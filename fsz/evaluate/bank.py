"""Images or their features, computed once, kept on the device if they fit, and gathered."""

import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.data.protocol import Draw
from fsz.data.store import Store
from fsz.evaluate.feature_file import FeatureFile
from fsz.model.identity import parts_digest
from fsz.model.model import Model
from fsz.model.parts import Episodes
from fsz.runtime.device import images_per_batch, inference, resident_bytes, upload
from fsz.runtime.files import cache_dir, digest
from fsz.runtime.provenance import code_digest
from fsz.runtime.tensors import tensor_digest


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


def episodes_of(draw: Draw, support: Bank, query: Bank, coarse: np.ndarray) -> Episodes:
    """The one way from indices to what a model takes. `coarse` holds each class's coarse index."""
    return Episodes(
        support=support.gather(draw.support),
        mask=upload(draw.mask, support.device),
        query=query.gather(draw.query),
        coarse=upload(coarse[draw.classes], support.device),
        coarse_count=int(coarse.max()) + 1,
        embedded=support.embedded,
    )


def as_input(rows: Tensor) -> Tensor:
    """A store's rows as a backbone takes them. Images come out channels-last at no cost."""
    return rows.permute(0, 3, 1, 2) / 255 if rows.dtype == torch.uint8 else rows


def embed(model: Model, rows: np.ndarray, device: torch.device) -> Tensor:
    """The features of a store's rows."""
    with inference(device):
        return model.embed(as_input(upload(rows, device)))


class ImageBank(Bank):
    def __init__(self, store: Store, store_rows: np.ndarray, device: torch.device) -> None:
        super().__init__(None, device, embedded=False)
        self.store, self.store_rows = store, store_rows
        fits = len(store_rows) * math.prod(store.shape) < resident_bytes(device)
        if fits and device.type != "cpu":  # on the CPU the memory map is as near as data can be
            blocks = np.array_split(store_rows, 1 + len(store_rows) // 4096)
            self.table = torch.cat([upload(store.read(block), device) for block in blocks])

    def rows(self, indices: np.ndarray) -> Tensor:
        if self.table is not None:
            return as_input(super().rows(indices))
        return as_input(upload(self.store.read(self.store_rows[indices]), self.device))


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
        self.model, self.store, self.store_rows = model, store, store_rows
        self.missing = np.ones(len(store_rows), bool)
        self.complete = False
        cached = model.frozen if cached is None else cached
        path = _cache_path(model, store, device) if cached else None
        self.file = FeatureFile(path, shape[1:]) if path or not fits else None

    def fetch(self, indices: np.ndarray) -> None:
        if self.complete:
            return
        wanted = np.zeros_like(self.missing)
        wanted[indices] = True
        wanted = np.flatnonzero(wanted & self.missing)
        size = images_per_batch(self.store.input_shape, self.device)
        with progress.track("Embedding", len(wanted)) as advance:
            for start in range(0, len(wanted), size):
                batch = wanted[start : start + size]
                features = self._features(self.store_rows[batch])
                if self.table is not None:
                    self.table[upload(batch, self.device)] = features.to(self.device)
                self.missing[batch] = False
                advance(len(batch))
        self.complete = not self.missing.any()

    def _features(self, rows: np.ndarray) -> Tensor:
        if self.file is None:
            return embed(self.model, self.store.read(rows), self.device)
        features, intact = self.file.read(rows)
        if not intact.all():
            fresh = embed(self.model, self.store.read(rows[~intact]), self.device).cpu().numpy()
            self.file.write(rows[~intact], fresh)
            features[~intact] = fresh
        return torch.from_numpy(features)

    def rows(self, indices: np.ndarray) -> Tensor:
        if not self.complete and self.missing[indices].any():
            self.fetch(indices)
        if self.table is not None:
            return super().rows(indices)
        assert self.file
        return upload(self.file.read_written(self.store_rows[indices]), self.device)


def _cache_path(model: Model, store: Store, device: torch.device) -> Path | None:
    if not (store.key and (backbone := parts_digest([model.settings.backbone]))):
        return None
    weights = tensor_digest(model.backbone.state_dict())
    key = digest(store.key, backbone, weights, model.needs_maps, device.type, code_digest(__name__))
    return cache_dir("features") / f"{key}.rows"


def bank_for(
    model: Model, store: Store, rows: np.ndarray, device: torch.device, cached: bool | None = None
) -> Bank:
    """Features, unless the model adapts its backbone to each task."""
    if model.embeds_once:
        return FeatureBank(model, store, rows, device, cached)
    return ImageBank(store, rows, device)
