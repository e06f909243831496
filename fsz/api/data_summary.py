"""Describes a dataset: `fsz data info`."""

from collections import Counter
from pathlib import Path
from typing import Any

from fsz.data.contact_sheet import contact_sheet_of
from fsz.data.dataset import Dataset, Subset
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.source import SPLITS
from fsz.errors import listed
from fsz.plugins.registry import Registry
from fsz.runtime.outputs import Output
from fsz.settings.request import RunOptions
from fsz.settings.tables import dotted, nested

_USUAL_NEED = 6


def data_info(
    dataset: Any, contact_sheet: str | Path | None = None, overwrite: bool = False, **options: Any
) -> dict[str, Any]:
    """Classes, hierarchy, counts, the largest episodes, and problems. `options` are a run's."""
    sheet = Output(contact_sheet, [".png"], overwrite) if contact_sheet else None
    given = RunOptions.parse({"dataset": dataset, **options})
    own = nested({key.removeprefix("dataset."): v for key, v in dotted(given.overrides).items()})
    request = DataRequest(dataset, given.data_dir, given.classes, own, given.image_size)
    loaded = load_dataset(request, Registry(given.plugins or ()))
    everything = loaded.split("all")
    if sheet:
        sheet.write(contact_sheet_of(everything))
    sizes = list(zip(loaded.classes, everything.counts.tolist(), strict=True))
    problems = loaded.reading.problems()
    if small := [f"{info.name} ({count})" for info, count in sizes if count < _USUAL_NEED]:
        problems.append(f"Too few images for 5 shots and a query: {listed(small)}.")
    return {
        "name": loaded.name,
        "images": len(everything),
        "image_size": loaded.image_size,
        "class_split": "drawn by fsz" if loaded.drawn_split else "given",
        "image_splits": _image_splits(loaded),
        "splits": {name: _describe(loaded.split(name)) for name in (*SPLITS, "all")},
        "classes": [
            {"name": info.name, "coarse": info.coarse, "split": info.split, "images": count}
            | ({"above": list(info.above)} if info.above else {})
            for info, count in sizes
        ],
        "notes": [remark for remark in loaded.reading.remarks() if remark not in problems],
        "left_out": loaded.reading.left_out,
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
