"""`fsz compare`: methods × datasets × episode shapes × training seeds, on identical episodes."""

import itertools
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsz import progress as bars
from fsz.api.running import DEFAULT_PARENT, Runner, directory_name
from fsz.data.loading import require_known_dataset
from fsz.data.protocol import ImpossibleTaskError
from fsz.errors import BrokenPluginError, FszError, InputError
from fsz.model.loading import ModelLoader
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry, Rows
from fsz.results.outline import Outline, save_outline
from fsz.results.result import Result
from fsz.results.store import RESULT, is_whole, load_result, pack_run, unpack_run
from fsz.runtime import ranks
from fsz.runtime.cluster import Workers
from fsz.settings.grid import Grid, expand_grid
from fsz.settings.request import RunOptions
from fsz.settings.tables import dotted
from fsz.train.tracking import tracker_classes

if TYPE_CHECKING:
    import pandas

Parcel = tuple[str, dict[str, bytes] | None]
"""A run's directory name, and its files unless the driver already has them."""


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
        return self.options.label_from()

    def end(self, outcome: Result | Exception) -> None:
        if isinstance(outcome, Result):
            self.result = outcome
        elif isinstance(outcome, ImpossibleTaskError):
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
            r.model_dump() | dotted(r.seconds.model_dump(), "seconds_") | {"tried": r.tried}
            for r in self.results
        ]
        nested = {
            key for r in records for key, value in r.items() if isinstance(value, list | dict)
        }
        return pandas.DataFrame(records).drop(columns=list(nested))


def compare(
    methods: str | Path | Sequence[str | Mapping[str, Any]] = (),
    *,
    progress: bool = False,
    ray: str | None = None,
    gpu_share: float = 1.0,
    watch: Callable[[Comparison], None] = lambda comparison: None,
    **options: Any,
) -> Comparison:
    """Run a grid. `methods` is a list of names or of option tables, or the path of a TOML grid.

    `options` are a run's, with lists for `ways` and `shots`, and those of a grid: `shapes`,
    `datasets`, `train_datasets`, `imbalances`, `train_seeds`, `baseline`, `title` and `latex`.
    `watch` is called whenever a cell ends. `ray` is the address of a Ray cluster, or "local"; each
    of its tasks then takes `gpu_share` of a GPU.
    """
    grid = expand_grid(methods, options)
    workers = Workers.joined(ray, gpu_share, grid.cells[0].device)
    with bars.showing(progress and not ranks.rank()):
        return run_grid(grid, workers, watch=watch)


def run_grid(
    grid: Grid,
    workers: Workers,
    rows: Rows | None = None,
    shared: Shared | None = None,
    watch: Callable[[Comparison], None] = lambda comparison: None,
) -> Comparison:
    """`rows` are methods besides the plugins'. `shared` has what earlier plans loaded."""
    comparison = Comparison(
        jobs=[Job(cell) for cell in grid.cells],
        directory=Path(grid.out or DEFAULT_PARENT / "comparison").expanduser(),
        outline=Outline(
            title=grid.title, baseline=grid.baseline, order=grid.labels, latex=grid.latex
        ),
    )
    runner = Runner(Registry(grid.cells[0].plugins or (), rows), shared)
    tracker_classes(grid.cells[0].track, runner.registry)
    for cell in {cell.label: cell for cell in grid.cells}.values():
        with suppress(BrokenPluginError):  # that fails only its own cells
            ModelLoader.of(cell, runner.registry)  # any other mistake stops all, before training
    for cell in () if workers.ray else grid.cells:  # Ray's workers may have paths that we lack
        require_known_dataset(cell.dataset, runner.registry)
        require_known_dataset(cell.train_dataset, runner.registry)
    watch(comparison)
    for job in _on_ray(comparison, workers, rows) if workers.ray else _in_turn(comparison, runner):
        if job.result:
            comparison.outline.latest.append(job.result.run_key)
            comparison.outline.datasets = list(dict.fromkeys(r.dataset for r in comparison.results))
            _save_outline(comparison)
        watch(comparison)
    causes = {job.impossible or str(job.error) for job in comparison.jobs}
    if not comparison.results and len(causes) == 1:
        raise comparison.jobs[0].error or InputError(causes.pop())
    return comparison


def _save_outline(comparison: Comparison) -> None:
    ranks.from_first(lambda: save_outline(comparison.directory, comparison.outline))


def _in_turn(comparison: Comparison, runner: Runner) -> Iterator[Job]:
    for job in comparison.jobs:
        try:
            plan = runner.plan(job.options)
            _save_outline(comparison)
            job.end(runner.carry_out(plan, comparison.directory / directory_name(plan)))
        except Exception as error:  # a plugin may raise anything, and the other cells go on
            traceback.clear_frames(error.__traceback__)  # they hold the failed cell's tensors
            job.end(error)
        yield job


def _on_ray(comparison: Comparison, workers: Workers, rows: Rows | None) -> Iterator[Job]:
    """Cells that share a model are one task. Runs come back as bytes, so no disk is shared."""
    directory = comparison.directory
    save_outline(directory, comparison.outline)
    stored = (load_result(path.parent) for path in directory.glob(f"*/{RESULT}"))
    finished = {result.directory.name for result in stored if is_whole(result)}
    by_model = itertools.groupby(comparison.jobs, _model_of)
    groups = [list(jobs) for _, jobs in by_model]
    cells = [[job.options for job in jobs] for jobs in groups]
    for place, answer in workers.on_ray(partial(_work, finished=finished, rows=rows), cells):
        for number, job in enumerate(groups[place]):
            parcel = answer if isinstance(answer, FszError) else answer[number]
            job.end(parcel if isinstance(parcel, FszError) else _received(parcel, directory))
            yield job


def _model_of(job: Job) -> tuple[str, int, int]:
    options = job.options
    source = options.dataset if options.train_dataset is None else options.train_dataset
    return job.label, id(source), options.train_seed


def _work(
    cells: Sequence[RunOptions], finished: set[str], rows: Rows | None
) -> list[Parcel | FszError]:
    runner = Runner(Registry(cells[0].plugins or (), rows))
    with tempfile.TemporaryDirectory() as folder:
        return [_parcel(runner, cell, finished, Path(folder)) for cell in cells]


def _parcel(
    runner: Runner, cell: RunOptions, finished: set[str], folder: Path
) -> Parcel | FszError:
    try:
        plan = runner.plan(cell)
        if (name := directory_name(plan)) in finished:
            return name, None
        return name, pack_run(runner.carry_out(plan, folder / name).directory)
    except FszError as error:
        return error
    except Exception as error:  # the driver may be unable to unpickle a plugin's own error
        return FszError(repr(error))


def _received(parcel: Parcel, directory: Path) -> Result:
    name, files = parcel
    place = directory / Path(name).name
    return load_result(place) if files is None else unpack_run(files, place)
