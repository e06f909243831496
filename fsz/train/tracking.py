"""Passes a run's curves on to its trackers. One that fails is dropped, and the run goes on."""

import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from fsz.errors import InputError
from fsz.plan.plan import Plan
from fsz.plugins.registry import Registry
from fsz.results.result import Result, StageRecord
from fsz.results.store import LOGS
from fsz.runtime import ranks
from fsz.train.tracker import TrackedRun, Tracker


def tracker_classes(asked: Sequence[Any] | None, registry: Registry) -> dict[str, type[Tracker]]:
    """By name, from names or from a Python caller's classes."""
    found = {}
    for each in asked or ():
        if isinstance(each, str):
            found[each] = registry.load("trackers", each)
        elif isinstance(each, type) and issubclass(each, Tracker):
            found[each.__name__] = each
        else:
            raise InputError(f"track takes names, and subclasses of fsz.Tracker, not {each!r}.")
    return found


class Tracking:
    def __init__(self, classes: dict[str, type[Tracker]], plan: Plan, directory: Path) -> None:
        self.trackers: dict[str, Tracker] = {}
        self.sent: Counter[str] = Counter()
        """How many points of each stage."""
        self.result: Result | None = None
        for name, kind in classes.items() if ranks.rank() == 0 else ():
            folder = directory / LOGS / name
            folder.mkdir(parents=True, exist_ok=True)
            try:
                self.trackers[name] = kind(TrackedRun(plan.label, _config(plan), folder))
            except Exception:
                with suppress(OSError):
                    folder.rmdir()  # or else the run would count as tracked
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for record in self.result.stages if self.result else ():
            self.report(record)
        self._tell("close", self.result)

    def report(self, record: StageRecord) -> None:
        validation = dict(record.validation)
        for step, loss in record.losses[self.sent[record.name] :]:
            scored = {"validation": validation[step]} if step in validation else {}
            self._tell("log", record.name, step, {"loss": loss} | scored)
        self.sent[record.name] = len(record.losses)

    def _tell(self, event: str, *arguments: Any) -> None:
        for name, tracker in list(self.trackers.items()):
            try:
                getattr(tracker, event)(*arguments)
            except Exception as error:  # a lost connection is not worth the training
                warnings.warn(f"The tracker '{name}' stopped: {error!r}", stacklevel=2)
                del self.trackers[name]


def _config(plan: Plan) -> dict[str, Any]:
    options, tasks = plan.options, plan.tasks
    return plan.model.settings.stored().config() | {
        "method": plan.model.method,
        "dataset": plan.dataset.name,
        "protocol": plan.protocol_settings.name,
        "split": options.split,
        "ways": tasks.ways,
        "shots": tasks.shots,
        "seed": options.seed,
        "train_seed": options.train_seed,
    }
