"""Datasets that a Python caller holds: torch datasets, and precomputed features."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from PIL import Image

from fsz.data.source import Picture, Sample, Source
from fsz.data.store import Index, Store
from fsz.data.tables import split_name
from fsz.errors import InputError


@dataclass(frozen=True, eq=False)
class Features:
    """Vectors `[N, D]` with a label each, and perhaps a coarse label and a split each."""

    vectors: Any
    labels: Sequence[Any]
    coarse: Sequence[Any] | None = None
    splits: Sequence[str] | None = None
    name: str = "features"


class FeatureStore(Store):
    def __init__(self, features: Features) -> None:
        self.vectors = as_vectors(features.vectors)
        self.shape = self.vectors.shape[1:]
        count = len(self.vectors)

        def column(name: str) -> list[Any]:
            values = getattr(features, name)
            if values is not None and len(values) != count:
                raise InputError(f"There are {count} vectors but {len(values)} {name}.")
            return [None] * count if values is None else [_text(value) for value in values]

        self.index = Index(
            label=column("labels"),
            name=[f"row {row}" for row in range(count)],
            coarse=column("coarse"),
            split=[split and split_name(split, "splits") for split in column("splits")],
            content=[xxhash.xxh3_64_intdigest(vector.data) for vector in self.vectors],
        )

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.vectors[rows]


def as_vectors(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().float().cpu()
    vectors = np.ascontiguousarray(values, np.float32)
    if vectors.ndim != 2 or not vectors.size:
        raise InputError(f"Features must have the shape [N, D], not {list(vectors.shape)}.")
    if not np.isfinite(vectors).all():
        row = np.isfinite(vectors).all(1).argmin()
        raise InputError(f"Row {row} of the features holds NaN or infinity.")
    return vectors


class TorchSource(Source):
    """Any dataset whose items are `(image, label)` or `(image, label, coarse label)`."""

    published = False

    def __init__(self, dataset: Any) -> None:
        if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
            raise InputError(
                "A dataset is a name, a path, fsz.Features, or a sequence of (image, label), "
                f"not {type(dataset).__name__}."
            )
        self.dataset = dataset

    def samples(self) -> Iterator[Sample]:
        names = getattr(self.dataset, "classes", None)
        for row in range(len(self.dataset)):
            image, label, *rest = self.dataset[row]
            label = _text(label)
            label = str(names[int(label)]) if names is not None and label.isdigit() else label
            yield Sample(as_picture(image), label, f"item {row}", _text(rest[0]) if rest else None)


def as_picture(image: Any) -> Picture:
    """Tensors are `[C, H, W]` and arrays `[H, W, C]`; floats lie in 0..1."""
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = image.permute(1, 2, 0) if image.ndim == 3 else image
    pixels = np.asarray(image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "fbiu":
        raise InputError(f"An image has two or three axes of numbers, not {pixels.shape}.")
    # learn2learn's datasets hold whole numbers up to 255 as floats.
    whole = pixels.dtype.kind in "iu" or (pixels.max() > 1 and not (pixels % 1).any())
    white = 255 if whole else 1
    if not (pixels.min() >= -1e-3 and pixels.max() <= white + 1e-3):
        raise InputError(
            f"Pixels must lie in 0..{white}, and these span {pixels.min():.3g} to "
            f"{pixels.max():.3g}. Leave normalisation out: the backbone does its own."
        )
    pixels = (pixels * (255.0 / white)).round().astype(np.uint8)
    return pixels[..., 0] if pixels.shape[2:] == (1,) else pixels


def _text(label: Any) -> str:
    return str(label.item() if hasattr(label, "item") else label)
