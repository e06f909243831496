"""Runs methods × episode shapes × training seeds on identical episodes."""

import itertools
import tomllib
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from fsz import progress as bars
from fsz.engine.cluster import run_groups
from fsz.engine.plan import ImpossibleEpisodeError, label_of, resolve
from fsz.engine.recipe import flatten
from fsz.engine.runner import DEFAULT_PARENT, Runner, directory_name
from fsz.errors import BrokenPluginError, InputError, unknown
from fsz.options import checked
from fsz.registry import Registry
from fsz.request import RunOptions
from fsz.results.result import Result
from fsz.results.store import Outline, save_outline

if TYPE_CHECKING:
    import pandas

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
)


@dataclass
class Job:
    """One cell of a grid for one training seed. At most one of its last three fields is set."""

    options: RunOptions
    result: Result | None = None
    impossible: str | None = None
    """Why the dataset cannot fill this episode."""
    error: Exception | None = None

    @property
    def label(self) -> str:
        return label_of(self.options)

    def end(self, outcome: Result | Exception) -> None:
        if isinstance(outcome, Result):
            self.result = outcome
        elif isinstance(outcome, ImpossibleEpisodeError):
            self.impossible = str(outcome)
        else:
            self.error = outcome


@dataclass
class Comparison:
    jobs: list[Job]
    directory: Path
    outline: Outline

    @property
    def results(self) -> list[Result]:
        return [job.result for job in self.jobs if job.result]

    @property
    def failures(self) -> list[Job]:
        return [job for job in self.jobs if job.error]

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each finished run, with every scalar of its result."""
        import pandas

        records = [
            r.model_dump() | flatten(r.seconds.model_dump(), "seconds_") for r in self.results
        ]
        nested = {
            key for r in records for key, value in r.items() if isinstance(value, list | dict)
        }
        return pandas.DataFrame(records).drop(columns=list(nested))


def compare(
    methods: str | Path | Sequence[str | Mapping[str, Any]],
    *,
    progress: bool = False,
    ray: str | None = None,
    gpu_share: float = 1.0,
    watch: Callable[[Comparison], None] = lambda comparison: None,
    **options: Any,
) -> Comparison:
    """Run a grid. `methods` is a list of names or of option tables, or the path of a TOML grid.

    `options` are a run's, with lists for `ways` and `shots`, and those of a grid: `shapes`,
    `train_seeds`, `baseline` and `title`. `watch` is called whenever a cell ends. `ray` is the
    address of a Ray cluster, or "local"; each of its tasks then takes `gpu_share` of a GPU.
    """
    grid = _read_grid(Path(methods)) if isinstance(methods, str | Path) else {"methods": methods}
    if options.keys() & {"ways", "shots"} and (shapes := grid.pop("shapes", None)):
        ways, shots = zip(*checked("shapes", shapes, list[tuple[int, int]]), strict=True)
        grid |= {"ways": sorted(set(ways)), "shots": sorted(set(shots))}
    comparison = _expand(_merged(grid, options))
    runner = Runner(Registry(comparison.jobs[0].options.plugins or ()))
    for job in comparison.jobs:
        with suppress(BrokenPluginError):  # that fails only its own cells
            resolve(runner.registry, job.options)
    with bars.showing(progress):
        watch(comparison)
        for _ in _on_ray(comparison, ray, gpu_share) if ray else _in_turn(comparison, runner):
            watch(comparison)
    causes = {job.impossible or str(job.error) for job in comparison.jobs}
    if not comparison.results and len(causes) == 1:
        raise comparison.jobs[0].error or InputError(causes.pop())
    return comparison


def _in_turn(comparison: Comparison, runner: Runner) -> Iterator[Job]:
    for job in comparison.jobs:
        try:
            plan = runner.plan(job.options)
            save_outline(comparison.directory, comparison.outline)
            job.end(runner.execute(plan, comparison.directory / directory_name(plan)))
        except Exception as error:  # a plugin may raise anything, and the other cells go on
            traceback.clear_frames(error.__traceback__)  # they hold the failed cell's tensors
            job.end(error)
        yield job


def _on_ray(comparison: Comparison, address: str, gpu_share: float) -> Iterator[Job]:
    checked("--gpu-share", gpu_share, Annotated[float, Field(gt=0, le=1)])
    by_model = itertools.groupby(comparison.jobs, lambda job: (job.label, job.options.train_seed))
    groups = [list(jobs) for _, jobs in by_model]
    save_outline(comparison.directory, comparison.outline)
    cells = [[job.options for job in jobs] for jobs in groups]
    for place, outcomes in run_groups(address, gpu_share, cells, comparison.directory):
        for job, outcome in zip(groups[place], outcomes, strict=True):
            job.end(outcome)
            yield job


def _read_grid(file: Path) -> dict[str, Any]:
    try:
        grid = tomllib.loads(file.expanduser().read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the grid '{file}': {error.strerror}.") from None
    except ValueError as error:
        raise InputError(f"'{file}' is not TOML in UTF-8: {error}") from None

    def settled(table: Any) -> Any:
        """Keys may be spelt as options are, and paths start from the grid's folder."""
        if not isinstance(table, dict):
            return table
        table = {key.replace("-", "_"): value for key, value in table.items()}
        table |= {
            key: file.parent / Path(str(table[key])).expanduser() for key in _PATHS if key in table
        }
        if "plugins" in table:
            table["plugins"] = [
                file.parent / path for path in checked("plugins", table["plugins"], list[str])
            ]
        name = str(table.get("dataset", ""))
        if name.startswith(".") or "/" in name or Path(name).suffix:
            table["dataset"] = file.parent / Path(name).expanduser()
        return table

    grid = settled(grid)
    return grid | {"methods": [settled(entry) for entry in _as_list(grid.get("methods", []))]}


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    sets = [flatten(checked("set", t.get("set") or {}, dict[str, Any])) for t in (base, over)]
    return {**base, **over, "set": sets[0] | sets[1]}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _expand(grid: dict[str, Any]) -> Comparison:
    entries = checked("methods", grid.pop("methods"), list[str | dict[str, Any]])
    if not entries:
        raise InputError("There is nothing to compare. Name each with --method, or give a grid.")
    sides = [dict.fromkeys(_as_list(grid.pop(name, None)) or [None]) for name in ("ways", "shots")]
    shapes = checked("shapes", grid.pop("shapes", []), list[tuple[int, int]])
    seeds = checked("--train-seeds", grid.pop("train_seeds", 1), PositiveInt)
    first_seed = checked("--train-seed", grid.pop("train_seed", 0), int)
    title, baseline = (
        checked(key, grid.pop(key, None), str | None) for key in ("title", "baseline")
    )
    directory = Path(grid.pop("out", None) or DEFAULT_PARENT / "comparison").expanduser()
    jobs, labels = [], []
    for entry in ({"method": e} if isinstance(e, str) else e for e in entries):
        for key in entry.keys() - set(_PER_METHOD):
            raise unknown("option for one method of a grid", key, _PER_METHOD)
        own = _merged(grid, entry)
        labels.append(label := label_of(RunOptions.parse(own)))
        # Shapes come innermost, so that they share one model and its features.
        for seed in [0] if own.get("checkpoint") else range(first_seed, first_seed + seeds):
            for ways, shots in shapes or itertools.product(*sides):
                cell = {"ways": ways, "shots": shots, "train_seed": seed, "label": label}
                jobs.append(Job(RunOptions.parse(own | cell)))
    if twice := {label for label in labels if labels.count(label) > 1}:
        raise InputError(f"'{min(twice)}' is in the comparison twice. Remove or label one.")
    if baseline and baseline not in labels:
        # Options such as --steps add to every label, and the plain name must still serve.
        named = {job.label for job in jobs if job.options.method == baseline}
        if len(named) != 1:
            raise unknown("baseline", baseline, labels)
        baseline = named.pop()
    return Comparison(jobs, directory, Outline(title=title, baseline=baseline, order=labels))
