"""Describes a dataset: `fsz data info`."""

import io
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fsz.data.dataset import Dataset, Subset
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.source import SPLITS
from fsz.data.thumbnails import first_images, thumbnails
from fsz.errors import InputError, listed
from fsz.files import require_output, write_whole
from fsz.registry import Registry
from fsz.request import RunOptions

_USUAL_NEED = 6
_SHEET_CLASSES, _SHEET_IMAGES, _CELL, _CAPTION = 40, 10, 64, 280


def data_info(
    dataset: Any, contact_sheet: str | Path | None = None, **options: Any
) -> dict[str, Any]:
    """Classes, hierarchy, counts, the largest episodes, and problems. `options` are a run's."""
    sheet = require_output(contact_sheet, [".png"]) if contact_sheet else None
    given = RunOptions.parse({"method": "any", "dataset": dataset, **options})
    own = {key.removeprefix("dataset."): value for key, value in given.overrides.items()}
    request = DataRequest(dataset, given.data_dir, given.classes, own, given.image_size)
    loaded = load_dataset(request, Registry(given.plugins or ()))
    everything = loaded.split("all")
    if sheet:
        write_whole(sheet, _contact_sheet(everything))
    sizes = list(zip(loaded.classes, everything.counts.tolist(), strict=True))
    problems = [] if loaded.published else list(loaded.notes)
    if small := [f"{info.name} ({count})" for info, count in sizes if count < _USUAL_NEED]:
        problems.append(f"Too few images for 5 shots and a query: {listed(small)}.")
    return {
        "name": loaded.name,
        "images": len(everything),
        "image_size": loaded.preprocessing and loaded.preprocessing.size,
        "class_split": "drawn by fsz" if loaded.drawn_split else "given",
        "image_splits": _image_splits(loaded),
        "splits": {name: _describe(loaded.split(name)) for name in (*SPLITS, "all")},
        "classes": [
            {"name": info.name, "coarse": info.coarse, "split": info.split, "images": count}
            for info, count in sizes
        ],
        "notes": loaded.notes if loaded.published else [],
        "problems": problems,
    }


def _image_splits(dataset: Dataset) -> dict[str, int] | None:
    return None if dataset.image_splits is None else dict(Counter(dataset.image_splits.tolist()))


def _describe(subset: Subset) -> dict[str, int]:
    return {
        "classes": len(subset.classes),
        "coarse_classes": len(subset.coarse_names),
        "images": len(subset),
        "largest_ways": len(subset.classes),
        "largest_shots_plus_queries": int(subset.counts.min()) if len(subset) else 0,
        "largest_class": int(subset.counts.max(initial=0)),
    }


def _contact_sheet(subset: Subset) -> bytes:
    from matplotlib.font_manager import findfont

    if not subset.dataset.preprocessing:
        raise InputError("Precomputed features have no images for a contact sheet.")
    subset = subset.thinned(_SHEET_CLASSES, _SHEET_IMAGES)
    rows = thumbnails(subset, first_images(subset, np.arange(len(subset.classes)), _SHEET_IMAGES))
    step = _CELL + 2
    sheet = Image.new("RGB", (_CAPTION + step * _SHEET_IMAGES, step * len(rows)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.truetype(findfont("DejaVu Sans"), 13)
    for row, (info, images) in enumerate(zip(subset.classes, rows, strict=True)):
        caption = f"{info.name[:36]}\n{', '.join(filter(None, (info.coarse, info.split)))[-36:]}"
        pen.text((8, row * step + 16), caption, "black", font)
        for column, image in enumerate(images[: subset.counts[row]]):
            sheet.paste(
                Image.fromarray(image).resize((_CELL, _CELL)),
                (_CAPTION + column * step, row * step),
            )
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG")
    return buffer.getvalue()
