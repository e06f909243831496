"""`fsz run`."""

from typing import TYPE_CHECKING, Any

import fsz
from fsz.cli.options import IntervalOption, for_api, with_run_options
from fsz.cli.output import AsJson, line, print_json, speaks, stdout_kept_clean
from fsz.settings.request import Interval

if TYPE_CHECKING:
    from fsz.results.result import Result


@with_run_options()
def run(interval: IntervalOption = "cautious", as_json: AsJson = False, **options: Any) -> None:
    """Train a method, evaluate it, and save the run."""
    fsz.tune_allocator()
    with stdout_kept_clean():
        result = fsz.run(progress=True, **for_api(options))
    if not speaks():
        return
    if as_json:
        print_json(result.model_dump(mode="json"))
    else:
        _print_result(result, interval)


def _print_result(result: "Result", interval: Interval) -> None:
    queries = f", {result.queries} queries a class" if result.queries else ""
    name = (
        f"{result.label}, trained on {result.trained_on},"
        if result.crosses_domains
        else result.label
    )
    line(f"{name} on {result.dataset} ({result.split}), {result.shape}{queries}")
    width, meaning = result.interval_as(interval)
    marked = result.marks and f", {result.marks}"
    low, high = result.accuracy - width, result.accuracy + width
    clipped = f" ({max(0, low):.2f} to {min(100, high):.2f})" if low < 0 or high > 100 else ""
    line(f"Accuracy {result.accuracy:.2f}% ± {width:.2f}{clipped}{marked}", "bold")
    if width == result.ci95 and result.unit == "episodes":
        scope = f"neither retraining nor images other than these {result.distinct_images:,}"
    else:
        scope = f"no retraining. The run used {result.distinct_images:,} distinct images"
    line(f"± is a {meaning}. It covers {scope}.", "dim")
    if (auroc := result.metric("auroc")) is not None:
        line(f"AUROC {auroc:.2f}% for telling the unknown queries from the known", "bold")
    if result.levels:
        line(str(result.levels))
    if published := result.published:
        line(f"Published: {published.accuracy:.2f}% ({published.source})")
        if published.differences:
            line(f"Unlike that procedure, this run has {', '.join(published.differences)}.", "dim")
    for note in result.notes:
        line(note)
    seconds = result.seconds
    reused = " (reused)" if result.stages and all(stage.reused for stage in result.stages) else ""
    line(
        f"On {result.device}: data {seconds.data:.1f} s, training {seconds.train:.1f} s{reused}, "
        f"evaluation {seconds.eval:.1f} s. Saved in {result.directory}",
        "dim",
    )
