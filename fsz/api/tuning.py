"""`fsz tune`: search on validation data, write the winner as a registry row, and test only that."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import tomli_w

from fsz import progress as bars
from fsz.api.comparing import Comparison, run_grid
from fsz.api.running import DEFAULT_PARENT
from fsz.errors import FszError, InputError, require_within
from fsz.plugins.registry import Registry
from fsz.results.outline import Outline, save_outline
from fsz.runtime import ranks
from fsz.runtime.cluster import Workers
from fsz.runtime.outputs import Output
from fsz.search.choices import (
    checked_space,
    defaults_within,
    row_of,
    with_choice,
    without_the_method,
)
from fsz.search.proposals import Proposals
from fsz.search.rounds import Search
from fsz.search.trials import Trial
from fsz.settings.grid import Grid, expand_grid
from fsz.settings.options import checked
from fsz.settings.request import RunOptions
from fsz.settings.space import Range, Space, parse_space
from fsz.settings.tables import Table

if TYPE_CHECKING:
    import pandas

Metric = Literal["accuracy", "auroc"]
_MOST_TRIALS = 2000


@dataclass
class Tuning:
    name: str
    """Of the winner, as a method."""
    file: Path
    """The `registry.toml` that has its row."""
    trials: list[Trial]
    """In the order in which they were proposed."""
    winner: Trial
    test: Comparison
    """The winner's runs on the test data."""

    def to_dataframe(self) -> "pandas.DataFrame":
        """One row for each trial."""
        import pandas

        return pandas.DataFrame(
            trial.settings | {"score": trial.score, "error": trial.error} for trial in self.trials
        )


def tune(
    method: str | None = None,
    search: Mapping[str, Any] | None = None,
    *,
    trials: int = 30,
    name: str | None = None,
    metric: Metric = "accuracy",
    parallel: int = 4,
    ray: str | None = None,
    gpu_share: float = 1.0,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Tuning:
    """`search` gives each key of `set` a list of values, or a range such as `"0.1..10"`.

    `options` are those of `compare`, for one method. A trial's score is its mean over their
    datasets and shapes. `parallel` trials are proposed at a time.
    """
    space, metric = parse_space(search or {}), checked("--metric", metric, Metric)
    require_within("--trials", checked("--trials", trials, int), 1, _MOST_TRIALS)
    require_within("--parallel", checked("--parallel", parallel, int), 1, _MOST_TRIALS)
    grid = _grid(method, options)
    first = grid.cells[0]
    workers = Workers.joined(ray, gpu_share, first.device)
    registry = Registry(first.plugins or ())
    space = checked_space(space, first, registry)
    name = _free_name(name, first, registry)
    directory = Path(grid.out or DEFAULT_PARENT / name).expanduser()
    ranks.from_first(lambda: save_outline(directory, Outline()))  # refuses a place that is taken
    file = Output(directory / "registry.toml", [".toml"], overwrite)

    with bars.showing(progress and not ranks.rank()), workers.staying_connected():
        # Further training seeds are for the winner alone.
        cells = [cell for cell in grid.cells if cell.train_seed == first.train_seed]
        searching = Search(cells, metric, directory / "trials", workers)
        proposals = Proposals(space, trials, defaults_within(space, first, registry))
        tried = searching.run(proposals, parallel)
        winner = _best(tried)

        chosen = with_choice(replace(first, image_size=options.get("image_size")), winner.settings)
        row = {
            "summary": f"{chosen.method}, with the best of {len(tried)} settings",
            **row_of(chosen, registry),
            "search": _record(space, len(tried), winner, metric),
        }
        ranks.from_first(lambda: file.write(tomli_w.dumps({"methods": {name: row}})))
        tests = [without_the_method(cell, name) for cell in grid.cells]
        grid = grid._replace(cells=tests, labels=[name], out=directory)
        test = run_grid(grid, workers, {name: row}, searching.here.shared)
    return Tuning(name, file.path, tried, winner, test)


def _grid(method: str | None, options: Table) -> Grid:
    if options.get("checkpoint"):
        raise InputError(
            "A search ends in a registry row, which cannot hold a --checkpoint. Name its --method "
            "and options instead; the stages that it trained are reused from the cache."
        )
    if options.get("label"):
        raise InputError("The winner's label is its name. Pass --name.")
    split = options.pop("split", None)
    if split == "test":
        raise InputError(
            "A search never chooses on test data. Leave out --split: it chooses on val, and tests "
            "the winner on test."
        )
    grid = expand_grid([{"method": method}], options | ({"split": split} if split == "all" else {}))
    if any(cell.split != "test" and not cell.crosses_domains for cell in grid.cells):
        raise InputError(
            "The winner's test would hold the classes that chose it. Leave out --split; or pass "
            "--train-dataset, whose validation classes then choose."
        )
    return grid


def _free_name(name: str | None, options: RunOptions, registry: Registry) -> str:
    name = name or f"{options.head or options.method or 'method'}-tuned".replace("+", "-")
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"Pass a --name of letters, digits, dots and hyphens, not '{name}'.")
    if name in registry.names("methods"):
        raise InputError(f"There is a method '{name}' already. Pass another --name.")
    return name


def _best(trials: list[Trial]) -> Trial:
    """Of equals, the first."""
    scored = [trial for trial in trials if trial.score is not None]
    if not scored:
        raise FszError(f"Every trial failed. The first said: {trials[0].error}")
    return max(scored, key=lambda trial: trial.score or 0)


def _record(space: Space, tried: int, winner: Trial, metric: str) -> Table:
    assert winner.data
    return {
        "tried": tried,
        f"validation_{metric}": round(winner.score or 0, 2),
        "space": {key: str(v) if isinstance(v, Range) else v for key, v in space.items()},
        **winner.data.model_dump(include={"datasets", "classes"}),
    }
