"""What the rows of a report are called. They leave out what all of them share."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from fsz.results.result import Result
from fsz.settings.request import as_typed


class Names(NamedTuple):
    by_run_key: dict[str, str]
    shared: list[str]
    """What the names leave out, since every row has it."""


def name_rows(results: Sequence[Result]) -> Names:
    options = _shared_options(results)
    crossing = {run.label for run in results if run.crosses_domains}
    sources = {run.trained_on for run in results if run.trained_on}
    one_source = len(sources) == 1

    def name(run: Result) -> str:
        text = without(run.label, options)
        tells_source = run.label in crossing and run.trained_on and not one_source
        return f"{text} (trained on {run.trained_on})" if tells_source else text

    training = [f"training on {min(sources)}"] if crossing and one_source else []
    return Names({run.run_key: name(run) for run in results}, options + training)


def without(label: str, options: Sequence[str]) -> str:
    method, own = _pieces(label)
    kept = ", ".join(option for option in own if option not in options)
    return f"{method} [{kept}]" if kept else method


def _pieces(label: str) -> tuple[str, list[str]]:
    """A label's method, and the options that `RunOptions.label_from` put after it."""
    if not (found := re.fullmatch(r"(.+?) \[([\w.+-]+=.*)\]", label, re.DOTALL)):
        return label, []
    return found[1], re.split(r", (?=[\w.+-]+=)", found[2])


def _shared_options(results: Sequence[Result]) -> list[str]:
    labels = {run.label for run in results}
    candidates = dict.fromkeys(option for label in sorted(labels) for option in _pieces(label)[1])
    shared = [option for option in candidates if all(_has(run, option) for run in results)]
    shortened = {without(label, shared) for label in labels}
    return shared if len(shortened) == len(labels) > 1 else []


def _has(run: Result, option: str) -> bool:
    """A run with a label of the user's own shows its options only in its settings."""
    own = _pieces(run.label)[1]
    if own or run.label == run.method:
        return option in own
    key, _, value = option.partition("=")
    if key == "steps":
        return all(str(stage.steps) == value for stage in run.stages)
    stored = run.config.get(key)
    return value in (as_typed(stored), f"{stored:g}" if isinstance(stored, float) else None)
