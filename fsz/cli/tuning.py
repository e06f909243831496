"""`fsz tune`."""

import shlex
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

import fsz
from fsz.cli.grid_output import end_with_problems, job_as_json
from fsz.cli.options import (
    Datasets,
    GpuShare,
    Overwrite,
    Ray,
    Shots,
    Ways,
    for_a_grid,
    in_panel,
    with_run_options,
)
from fsz.cli.output import (
    AsJson,
    console,
    errors,
    line,
    print_json,
    speaks,
    stdout_kept_clean,
    table,
)
from fsz.errors import listed
from fsz.progress import plain
from fsz.settings.request import as_typed

if TYPE_CHECKING:
    from fsz.api.tuning import Tuning

_SHOWN_TRIALS = 8


@with_run_options(first="search", hidden=("checkpoint", "label"))
def tune(
    context: typer.Context,
    search: Annotated[
        list[str] | None,
        in_panel("Search", "KEY=A,B,C or KEY=LOW..HIGH, for any key of --set. Repeatable."),
    ] = None,
    trials: Annotated[int, in_panel("Search", "The most settings to try.")] = 30,
    name: Annotated[
        str | None, in_panel("Search", "The winner's name. Default: HEAD-tuned.")
    ] = None,
    metric: Annotated[
        Literal["accuracy", "auroc"], in_panel("Search", "What to raise.")
    ] = "accuracy",
    parallel: Annotated[int, in_panel("Search", "Trials proposed at a time, for Ray.")] = 4,
    dataset: Datasets = None,
    ways: Ways = None,
    shots: Shots = None,
    train_seeds: Annotated[int, in_panel("Training", "Trainings of the winner.")] = 1,
    ray: Ray = None,
    gpu_share: GpuShare = 1.0,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Search a method's options on validation data, and test the winner."""
    from fsz.settings.options import split_assignments

    plugins, source = options["plugins"] or [], options.pop("train_dataset")
    options |= {"dataset": dataset, "ways": ways, "shots": shots, "train_seeds": train_seeds}
    fsz.tune_allocator()
    with stdout_kept_clean():
        tuning = fsz.tune(
            search=split_assignments(search or (), "--search", "head.scale=0.1..10"),
            trials=trials,
            name=name,
            metric=metric,
            parallel=parallel,
            ray=ray,
            gpu_share=gpu_share,
            overwrite=overwrite,
            progress=True,
            train_dataset=source,
            **for_a_grid(options, context),
        )
    if not speaks():
        return
    if as_json:
        print_json(_as_json(tuning))
    else:
        _print_trials(tuning, metric)
        line("\nThe winner, on test data", "bold")
        for result in tuning.test.results:
            line(result)
        files = " ".join(f"--plugin {shlex.quote(str(file))}" for file in (*plugins, tuning.file))
        line(f"\nThe winner is now a method: {files} --method {tuning.name}")
    if failed := [trial for trial in tuning.trials if trial.error]:
        causes = listed(dict.fromkeys(trial.error for trial in failed), 3)
        errors.print(
            plain(f"Failed trials, {len(failed)}: {causes}"), style="yellow", soft_wrap=True
        )
    end_with_problems(tuning.test)


def _as_json(tuning: "Tuning") -> dict[str, Any]:
    shown = {"settings", "score", "error"}
    return {
        "name": tuning.name,
        "file": str(tuning.file),
        "winner": tuning.winner.model_dump(mode="json", include=shown),
        "trials": [trial.model_dump(mode="json", include=shown) for trial in tuning.trials],
        "test": [job_as_json(job) for job in tuning.test.jobs],
    }


def _print_trials(tuning: "Tuning", metric: str) -> None:
    scored = [trial for trial in tuning.trials if trial.score is not None]
    best = sorted(scored, key=lambda trial: -(trial.score or 0))[:_SHOWN_TRIALS]
    line(f"The best of {len(tuning.trials)} settings, on validation data", "bold")
    rows = ([*map(as_typed, trial.settings.values()), f"{trial.score:.2f}"] for trial in best)
    console.print(table([*tuning.winner.settings, metric], rows))
    if len(scored) > 1 and len({trial.score for trial in scored}) == 1:
        line("Every setting scored the same, so the winner is merely the first.")
