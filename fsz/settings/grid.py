"""From a comparison's options, or its TOML file, to the options of each of its runs."""

import itertools
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fsz.errors import InputError, require_within, unknown
from fsz.settings.options import checked
from fsz.settings.request import RunOptions
from fsz.settings.tables import Table, nested, overlay

_MOST_SEEDS, _MOST_IMBALANCES, _MOST_CELLS = 1000, 20, 100_000
_PATHS = ("data_dir", "classes", "checkpoint", "out")
_PER_METHOD = (
    "method",
    "label",
    "backbone",
    "prototypes",
    "head",
    "set",
    "checkpoint",
    "budget",
    "steps",
    "image_size",
    "imbalances",
)


class Grid(NamedTuple):
    cells: list[RunOptions]
    labels: list[str]
    title: str | None
    baseline: str | None
    out: Path | None


def expand_grid(methods: str | Path | Sequence[str | Mapping[str, Any]], options: Table) -> Grid:
    """`methods` is a list, or the path of a grid, which `options` then override."""
    grid = _read(Path(methods)) if isinstance(methods, str | Path) else {"methods": methods}
    if options.keys() & {"ways", "shots"} and (shapes := grid.pop("shapes", None)):
        ways, shots = zip(*checked("shapes", shapes, list[tuple[int, int]]), strict=True)
        grid |= {"ways": sorted(set(ways)), "shots": sorted(set(shots))}
    grid = _merged(grid, options)
    datasets = _pop_datasets(grid, named="dataset" in options)
    entries, shapes, seeds = _pop_entries(grid), _pop_shapes(grid), _pop_seeds(grid)
    require_within(
        "The number of runs",
        len(datasets) * len(entries) * len(shapes) * len(seeds),
        1,
        _MOST_CELLS,
    )
    title = checked("title", grid.pop("title", None), str | None)
    baseline = checked("baseline", grid.pop("baseline", None), str | None)
    out = checked("--out", grid.pop("out", None), Path | None)

    cells, labels = [], []
    for entry in entries:
        own = _merged(grid, entry)
        imbalances = _pop_imbalances(own, named="imbalance" in options)
        if (label := RunOptions.parse(own).label_from()) in labels:
            raise InputError(f"'{label}' is in the comparison twice. Remove or label one.")
        labels.append(label)
        # Shapes come innermost, so that they share one model and its features.
        for dataset, seed in itertools.product(datasets, [0] if own.get("checkpoint") else seeds):
            for imbalance, (ways, shots) in itertools.product(imbalances, shapes):
                cell = {"ways": ways, "shots": shots, "train_seed": seed, "label": label}
                cell |= {"dataset": dataset, "imbalance": imbalance}
                cells.append(RunOptions.parse(own | cell))
    return Grid(cells, labels, title, baseline and _baseline_label(baseline, cells, labels), out)


def _pop_entries(grid: Table) -> list[Table]:
    methods = checked("methods", grid.pop("methods"), list[str | dict[str, Any]])
    entries = [{"method": each} if isinstance(each, str) else each for each in methods]
    checkpoints = _as_list(grid.pop("checkpoint", None) or [])
    if len(checkpoints) == 1 and entries:  # the entries are variants of it
        grid["checkpoint"] = checkpoints[0]
    else:
        entries += [{"checkpoint": checkpoint} for checkpoint in checkpoints]
    if not entries:
        raise InputError(
            "There is nothing to compare. Name each with --method or --checkpoint, or give a grid."
        )
    for entry in entries:
        if strange := entry.keys() - set(_PER_METHOD):
            raise unknown("option for one method of a grid", min(strange), _PER_METHOD)
    return entries


def _pop_datasets(grid: Table, named: bool) -> list[Any]:
    """A `dataset` that the caller `named` replaces the grid's list."""
    several = checked("datasets", grid.pop("datasets", []), list[Any])
    one = grid.pop("dataset", None)
    if several and one is not None and not named:
        raise InputError("A grid has datasets, or else a dataset. Remove one.")
    return several if several and one is None else [one]


def _pop_imbalances(options: Table, named: bool) -> list[float | None]:
    kind = Annotated[list[float | Literal["none"]], Field(max_length=_MOST_IMBALANCES)]
    several = checked("imbalances", options.pop("imbalances", []), kind)
    if named or not several:
        return [options.get("imbalance")]
    return [None if each == "none" else each for each in dict.fromkeys(several)]


def _pop_shapes(grid: Table) -> list[tuple[Any, ...]]:
    shapes = checked("shapes", grid.pop("shapes", []), list[tuple[int, int]])
    ways, shots = (_as_list(grid.pop(name, None)) or [None] for name in ("ways", "shots"))
    if shapes and (ways, shots) != ([None], [None]):
        raise InputError("A grid has shapes, or else ways and shots. Remove one.")
    require_within("The number of shapes", len(ways) * len(shots), 1, _MOST_CELLS)
    return list(dict.fromkeys(shapes or itertools.product(ways, shots)))


def _pop_seeds(grid: Table) -> range:
    count = checked("--train-seeds", grid.pop("train_seeds", 1), int)
    require_within("--train-seeds", count, 1, _MOST_SEEDS)
    first = checked("--train-seed", grid.pop("train_seed", 0), int)
    return range(first, first + count)


def _baseline_label(baseline: str, cells: list[RunOptions], labels: list[str]) -> str:
    if baseline in labels:
        return baseline
    # Options such as --steps add to every label, and the plain name must still serve.
    named = {cell.label_from() for cell in cells if cell.method == baseline}
    if len(named) != 1:
        raise unknown("baseline", baseline, labels)
    return named.pop()


def _read(file: Path) -> Table:
    try:
        grid = tomllib.loads(file.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the grid '{file}': {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"'{file}' is not TOML in UTF-8: {error}") from None
    grid = _settled(grid, file.parent)
    entries = _as_list(grid.get("methods", []))
    return grid | {"methods": [_settled(entry, file.parent) for entry in entries]}


def _settled(table: Any, folder: Path) -> Any:
    """Keys may be spelt as options are, and paths start from the grid's folder."""
    if not isinstance(table, dict):
        return table
    table = {key.replace("-", "_"): value for key, value in table.items()}
    table |= {key: folder / Path(str(table[key])).expanduser() for key in _PATHS if key in table}
    if "plugins" in table:
        table["plugins"] = [
            folder / path for path in checked("plugins", table["plugins"], list[str])
        ]
    if "dataset" in table:
        table["dataset"] = _name_or_path(table["dataset"], folder)
    if "datasets" in table:
        table["datasets"] = [_name_or_path(each, folder) for each in _as_list(table["datasets"])]
    return table


def _name_or_path(dataset: Any, folder: Path) -> Any:
    name = str(dataset)
    is_path = name.startswith(".") or "/" in name or Path(name).suffix
    return folder / Path(name).expanduser() if is_path else dataset


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Table:
    lower, upper = (nested(checked("set", table.get("set") or {}, Table)) for table in (base, over))
    return {**base, **over, "set": overlay(lower, upper)}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]
