"""The datasets of a comparison, each with its own options and a name that no other has."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsz.errors import InputError, unknown
from fsz.settings.options import checked
from fsz.settings.request import same_data
from fsz.settings.tables import Table, nested, overlay

_PER_DATASET = ("dataset", "dataset_name", "data_dir", "classes", "split", "image_size", "set")


def pop_datasets(grid: Table) -> list[Table]:
    several = checked("datasets", grid.pop("datasets", []), list[Any])
    one = grid.pop("dataset", None)
    if several and one is not None:
        raise InputError("A grid has datasets, or else a dataset. Remove one.")
    if len(several) > 1 and grid.get("dataset_name"):
        raise InputError("Several datasets cannot share --dataset-name. Name each in a grid.")
    entries = [_entry(each) for each in several] or [_entry(one)]
    by_name = defaultdict(list)
    for entry in entries:
        by_name[entry.get("dataset_name") or _plain_name(entry["dataset"])].append(entry)
    for name, namesakes in by_name.items():
        if len(namesakes) > 1:
            _tell_apart(name, namesakes)
    return entries


def _entry(given: Any) -> Table:
    if not (isinstance(given, Mapping) and "dataset" in given):
        return {"dataset": given}
    if strange := given.keys() - set(_PER_DATASET):
        raise unknown("option for one dataset of a grid", str(min(strange)), _PER_DATASET)
    return dict(given)


def _plain_name(dataset: Any) -> str:
    if isinstance(dataset, str | Path):
        return _full(dataset).name
    name = getattr(dataset, "name", None)
    return name if isinstance(name, str) else type(dataset).__name__


def _tell_apart(name: str, namesakes: list[Table]) -> None:
    """Paths by the folders above them, and Python objects by a number."""
    data = [entry["dataset"] for entry in namesakes]
    names = [f"{name} {number + 1}" for number in range(len(data))]
    if all(isinstance(each, str | Path) for each in data):
        paths = [_full(each).parts for each in data]
        for length in range(2, max(map(len, paths)) + 1):
            names = ["/".join(parts[-length:]) for parts in paths]
            if len(set(names)) == len(names):
                break
    repeated = any(same_data(a, b) for place, a in enumerate(data) for b in data[:place])
    if repeated or len(set(names)) < len(names) or any("dataset_name" in e for e in namesakes):
        raise InputError(
            f"The dataset '{name}' is in the comparison twice. Remove one, "
            "or give each its own dataset_name in a grid."
        )
    for entry, own in zip(namesakes, names, strict=True):
        if not same_data(entry["dataset"], name):  # which may be a benchmark's name
            entry["dataset_name"] = own


def _full(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()


def with_source_options(options: Table, datasets: list[Table]) -> Table:
    """If its training data is among the `datasets`, it is read as it is there."""
    source = options.get("train_dataset")
    found = [each for each in datasets if source is not None and same_data(each["dataset"], source)]
    if not found:
        return options
    there = merged(options, found[0])
    reading = {f"train_{key}": there.get(key) for key in ("classes", "dataset_name")}
    return merged(reading | {"set": {"train_dataset": there["set"].get("dataset", {})}}, options)


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    """Two tables of a run's options, with their `set` laid over each other."""
    lower, upper = (nested(checked("set", table.get("set") or {}, Table)) for table in (base, over))
    return {**base, **over, "set": overlay(lower, upper)}
