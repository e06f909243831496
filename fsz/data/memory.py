"""Images that a Python caller holds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fsz.data.source import Picture, Sample, Source
from fsz.errors import InputError


class ImageList(Source):
    """Images without labels."""

    published = False

    def __init__(self, images: Sequence[Any]) -> None:
        if isinstance(images, str | Path) or not len(images):
            raise InputError("Pass a list of at least one image.")
        self.images = images
        self.on_disk = all(isinstance(image, str | Path) for image in images)

    def files(self) -> list[Path]:
        return [Path(image).expanduser().resolve() for image in self.images] if self.on_disk else []

    def samples(self) -> Iterator[Sample]:
        for place, image in enumerate(self.images):
            if isinstance(image, Sample):
                yield image
            elif isinstance(image, str | Path):
                yield Sample(Path(image).expanduser().read_bytes, "", str(image))
            else:
                yield Sample(as_picture(image), "", f"image {place}")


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
        names = getattr(self.dataset, "classes", ())
        for row in range(len(self.dataset)):
            image, label, *rest = self.dataset[row]
            indexes = len(names) and not isinstance(label, str) and label_text(label).isdigit()
            label = str(names[int(label)]) if indexes else label_text(label)
            yield Sample(
                as_picture(image), label, f"item {row}", label_text(rest[0]) if rest else None
            )


def as_picture(image: Any) -> Picture:
    """Tensors are `[C, H, W]` and arrays `[H, W, C]`; floats lie in 0..1."""
    if isinstance(image, bytes | Image.Image):
        return image
    if isinstance(image, torch.Tensor):
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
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


def label_text(label: Any) -> str:
    return str(label.item() if hasattr(label, "item") else label)
