"""From a comparison's options to the options of each of its runs."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fsz.errors import InputError, require_within, unknown
from fsz.settings.grid_datasets import merged, pop_datasets, with_source_options
from fsz.settings.grid_file import read_grid
from fsz.settings.options import checked
from fsz.settings.request import RunOptions, same_data
from fsz.settings.tables import Table, as_list

_MOST_SEEDS, _MOST_IMBALANCES, _MOST_CELLS = 1000, 20, 100_000
_PER_METHOD = (
    "method",
    "label",
    "backbone",
    "prototypes",
    "head",
    "set",
    "checkpoint",
    "train_dataset",
    "train_classes",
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
    latex: dict[str, str]
    """What stands for a label or a dataset's name in LaTeX."""


def expand_grid(methods: str | Path | Sequence[str | Mapping[str, Any]], options: Table) -> Grid:
    """`methods` is a list, or the path of a grid, which `options` then override."""
    grid = read_grid(Path(methods)) if isinstance(methods, str | Path) else {"methods": methods}
    grid = _overridden(grid, options)
    datasets = pop_datasets(grid)
    entries, shapes, seeds = _pop_entries(grid), _pop_shapes(grid), _pop_seeds(grid)
    entries = _for_each_source(entries, grid)
    require_within(
        "The number of runs",
        len(datasets) * len(entries) * len(shapes) * len(seeds),
        1,
        _MOST_CELLS,
    )
    title = checked("title", grid.pop("title", None), str | None)
    baseline = checked("baseline", grid.pop("baseline", None), str | None)
    out = checked("--out", grid.pop("out", None), Path | None)
    latex = checked("latex", grid.pop("latex", {}), dict[str, str])

    cells: list[RunOptions] = []
    rows: list[tuple[str, Any]] = []
    for entry in entries:
        own = merged(grid, entry)
        imbalances = _pop_imbalances(own, named="imbalance" in options)
        label, source = RunOptions.parse(own).label_from(), own.get("train_dataset")
        if any(label == other and same_data(source, its) for other, its in rows):
            raise InputError(f"'{label}' is in the comparison twice. Remove or label one.")
        rows.append((label, source))
        own = with_source_options(own, datasets)
        # Shapes come innermost, so that they share one model and its features.
        for seed, dataset in itertools.product([0] if own.get("checkpoint") else seeds, datasets):
            on_dataset = merged(merged(own, dataset), entry)
            on_dataset.pop("imbalances", None)
            for imbalance, (ways, shots) in itertools.product(imbalances, shapes):
                cell = {"ways": ways, "shots": shots, "imbalance": imbalance}
                cells.append(
                    RunOptions.parse(on_dataset | cell | {"train_seed": seed, "label": label})
                )
    labels = list(dict.fromkeys(label for label, _ in rows))
    baseline = baseline and _baseline_label(baseline, cells, labels)
    return Grid(cells, labels, title, baseline, out, latex)


def _overridden(grid: Table, options: Table) -> Table:
    """An option replaces its whole axis, in whichever form the grid has that."""
    if options.keys() & {"ways", "shots"} and (shapes := grid.pop("shapes", None)):
        ways, shots = zip(*checked("shapes", shapes, list[tuple[int, int]]), strict=True)
        grid |= {"ways": sorted(set(ways)), "shots": sorted(set(shots))}
    for forms in ({"dataset", "datasets"}, {"train_dataset", "train_datasets"}):
        if options.keys() & forms:
            grid = {key: value for key, value in grid.items() if key not in forms}
    return merged(grid, options)


def _for_each_source(entries: list[Table], grid: Table) -> list[Table]:
    sources = checked("train_datasets", grid.pop("train_datasets", []), list[Any])
    if not sources:
        return entries
    if grid.get("train_dataset") is not None:
        raise InputError("A grid has train_datasets, or else a train_dataset. Remove one.")
    return [{"train_dataset": source} | entry for entry in entries for source in sources]


def _pop_entries(grid: Table) -> list[Table]:
    methods = checked("methods", grid.pop("methods"), list[str | dict[str, Any]])
    entries = [{"method": each} if isinstance(each, str) else each for each in methods]
    checkpoints = as_list(grid.pop("checkpoint", None) or [])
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


def _pop_imbalances(options: Table, named: bool) -> list[float | None]:
    kind = Annotated[list[float | Literal["none"]], Field(max_length=_MOST_IMBALANCES)]
    several = checked("imbalances", options.pop("imbalances", []), kind)
    if named or not several:
        return [options.get("imbalance")]
    return [None if each == "none" else each for each in dict.fromkeys(several)]


def _pop_shapes(grid: Table) -> list[tuple[Any, ...]]:
    shapes = checked("shapes", grid.pop("shapes", []), list[tuple[int, int]])
    ways, shots = (as_list(grid.pop(name, None)) or [None] for name in ("ways", "shots"))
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
