"""`fsz compare`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Group
from rich.live import Live

import fsz
from fsz import progress
from fsz.cli.grid_output import cells_so_far, end_with_problems, job_as_json, print_tables
from fsz.cli.options import (
    Baseline,
    Datasets,
    GpuShare,
    IntervalOption,
    Ray,
    Shots,
    Title,
    Ways,
    for_a_grid,
    in_panel,
    with_run_options,
)
from fsz.cli.output import (
    AsJson,
    line,
    print_json,
    speaks,
    stdout_kept_clean,
)
from fsz.errors import InputError

if TYPE_CHECKING:
    from fsz.api.comparing import Comparison


@with_run_options()
def compare(
    context: typer.Context,
    grid: Annotated[Path | None, typer.Argument(help="A TOML grid. Options override it.")] = None,
    method: Annotated[list[str] | None, in_panel("Method", "Repeat for each method.")] = None,
    checkpoint: Annotated[
        list[Path] | None, in_panel("Method", "Repeat for each finished run.")
    ] = None,
    dataset: Datasets = None,
    train_dataset: Annotated[
        list[str] | None, in_panel("Training", "Train on this, and only test on each --dataset.")
    ] = None,
    ways: Ways = None,
    shots: Shots = None,
    train_seeds: Annotated[int, in_panel("Training", "Trainings of each method.")] = 1,
    ray: Ray = None,
    gpu_share: GpuShare = 1.0,
    interval: IntervalOption = "cautious",
    baseline: Baseline = None,
    title: Title = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Run methods × datasets × ways × shots × seeds on identical episodes."""
    options |= {"train_seeds": train_seeds, "baseline": baseline, "title": title}
    options |= {"checkpoint": checkpoint, "ways": ways, "shots": shots}
    options |= {"dataset": dataset, "train_dataset": train_dataset}
    if grid and method:
        raise InputError("Give a grid or --method options, not both.")
    names = [name.strip() for names in method or () for name in names.split(",")]
    fsz.tune_allocator()
    bars = progress.new_bars()
    live = Live(console=bars.console, transient=True, redirect_stdout=False)

    def watch(so_far: "Comparison") -> None:
        if bars.console.is_terminal and speaks():
            live.update(Group(cells_so_far(so_far), bars))

    reporting = progress.reporting_to(bars) if speaks() else nullcontext()
    with stdout_kept_clean(), live, reporting:
        comparison = fsz.compare(
            grid or names, watch=watch, ray=ray, gpu_share=gpu_share, **for_a_grid(options, context)
        )
    if not speaks():
        return
    if as_json:
        print_json([job_as_json(job) for job in comparison.jobs])
    else:
        print_tables(comparison, interval)
        if comparison.results:
            folder = shlex.quote(str(comparison.directory))
            line(f"\nFor pictures: fsz report {folder} --output report.html")
    end_with_problems(comparison)
