"""One image or one label, as a Python caller holds it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from fsz.data.source import Picture
from fsz.data.taxonomy import Lineage, Parent, parents_of
from fsz.errors import InputError

CHANNELS = (1, 3, 4)
_LARGEST_NORMALISED = 8


def as_picture(image: Any, place: str) -> Picture | Callable[[], Picture]:
    """Tensors are `[C, H, W]` and arrays `[H, W, C]`, unless their shape says otherwise."""
    if isinstance(image, dict) and (image.get("bytes") or image.get("path")):  # Hugging Face's
        image = image.get("bytes") or image["path"]
    if isinstance(image, str | Path):
        return Path(image).expanduser().read_bytes
    if isinstance(image, bytes | Image.Image) or callable(image):
        return image
    pixels = as_array(image)
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "fbiu" or not pixels.size:
        raise InputError(
            f"{place} is {form_of(image)}, and an image is a path, a PIL image, or two or three "
            "axes of numbers. Give precomputed features as fsz.Features."
        )
    if pixels.ndim == 3:
        first, last = (length in CHANNELS for length in (pixels.shape[0], pixels.shape[2]))
        if (first and not last) or (first == last and isinstance(image, torch.Tensor)):
            pixels = np.moveaxis(pixels, 0, 2)
    if (
        pixels.dtype.kind == "f"
        and -_LARGEST_NORMALISED < pixels.min() < -1e-3
        and pixels.max() < _LARGEST_NORMALISED
    ):
        raise InputError(
            f"The pixels of {place} span {pixels.min():.3g} to {pixels.max():.3g}. Leave "
            "normalisation out: the backbone does its own."
        )
    return pixels * np.uint8(255) if pixels.dtype == bool else pixels


def as_array(value: Any) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    try:
        return np.asarray(value)
    except ValueError:  # ragged
        return np.empty(0, object)


def form_of(value: Any) -> str:
    """For messages: `a Tensor of the shape [3, 8]`."""
    shape = f" of the shape {list(value.shape)}" if hasattr(value, "shape") else ""
    return f"a {type(value).__name__}{shape}"


def as_label(value: Any, place: str, optional: bool = False) -> Any:
    """Text, a number or a truth value, as Python's own type. None if it is missing and may be."""
    if isinstance(value, str):
        missing = not value.strip()
    elif isinstance(value, list | tuple) or hasattr(value, "shape"):
        values = as_array(value)
        if values.size != 1:
            raise InputError(
                f"The label of {place} is {values.size} values. Give one label an image; for "
                "one-hot rows, that is their argmax."
            )
        item = values.item()
        return item if type(item) is type(value) else as_label(item, place, optional)
    else:
        missing = value is None or type(value).__name__ in ("NAType", "NaTType") or value != value
    if missing and not optional:
        raise InputError(f"The label of {place} is missing. Fill it in, or leave that one out.")
    if isinstance(value, dict | set):
        raise InputError(f"The label of {place} is {form_of(value)}. Give one label an image.")
    return None if missing else str(value) if isinstance(value, str) else value


def as_labels(values: Any, count: int, what: str = "labels", optional: bool = False) -> list[Any]:
    """One for each of `count` rows. A table of one column serves as that column."""
    rows = _rows_of(values, count, what)
    labels = [as_label(value, f"row {row}", optional) for row, value in enumerate(rows)]
    refuse_look_alike_types(labels)
    return labels


def as_parents(values: Any, count: int) -> list[Parent]:
    """For each of `count` rows a coarse class, or its ancestors from the top down to that."""
    if values is None:
        return [Parent()] * count
    rows = _rows_of(values, count, "coarse classes")
    lineages = [as_lineage(value, f"row {row}") for row, value in enumerate(rows)]
    parents = parents_of(lineages)
    return [parents[lineage] for lineage in lineages]


def as_lineage(value: Any, place: str) -> Lineage:
    several = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    names = (as_label(each, place, optional=True) for each in (value if several else [value]))
    return tuple(str(name) for name in names if name is not None)


def _rows_of(values: Any, count: int, what: str) -> list[Any]:
    if isinstance(values, str) or not hasattr(values, "__iter__"):
        raise InputError(f"The {what} are {form_of(values)}. Give a list, with one for each image.")
    values = values.to_numpy(object) if hasattr(values, "to_numpy") else values
    rows = values.tolist() if getattr(values, "ndim", 0) else list(values)
    if len(rows) != count:
        raise InputError(f"There are {count} images or vectors but {len(rows)} {what}.")
    return rows


def refuse_look_alike_types(labels: list[Any]) -> None:
    by_text: dict[str, Any] = {}
    for label in dict.fromkeys(labels):
        if (other := by_text.setdefault(str(label), label)) != label:
            raise InputError(f"The labels hold both {other!r} and {label!r}. Give them one type.")
