"""`fsz run`: plan, train, evaluate, save."""

import re
from pathlib import Path
from typing import Any

from fsz import progress as bars
from fsz.evaluate.evaluation import evaluate
from fsz.evaluate.evaluator import Evaluator
from fsz.model.checkpoint import Checkpoint
from fsz.plan.plan import Plan
from fsz.plan.planning import make_plan
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry
from fsz.results.result import Result
from fsz.results.store import LOGS, claim, save_run
from fsz.runtime import ranks
from fsz.runtime.device import choose_device
from fsz.settings.request import RunOptions
from fsz.train.rehearsal import require_memory
from fsz.train.tracking import Tracking, tracker_classes
from fsz.train.trainer import Report
from fsz.train.training import steps_code, train

DEFAULT_PARENT = Path("runs")


def run(method: str | None = None, *, progress: bool = False, **options: Any) -> Result:
    """Train a method, evaluate it and save the run. `options` are those of `fsz run`."""
    parsed = RunOptions.parse({"method": method, **options})
    ranks.join(choose_device(parsed.device))
    with bars.showing(progress and not ranks.rank()):
        runner = Runner(Registry(parsed.plugins or ()))
        tracker_classes(parsed.track, runner.registry)  # a misspelt one is refused at once
        plan = runner.plan(parsed)
        return runner.carry_out(plan, parsed.out or DEFAULT_PARENT / directory_name(plan))


class Runner:
    """Runs that follow each other share their datasets, and the last model with its features."""

    def __init__(self, registry: Registry, shared: Shared | None = None) -> None:
        self.registry = registry
        self.shared = shared or Shared()
        self.last: dict[tuple[str, ...], tuple[Checkpoint, Evaluator]] = {}

    def plan(self, options: RunOptions) -> Plan:
        return make_plan(options, self.registry, self.shared, steps_code())

    def carry_out(self, plan: Plan, directory: Path) -> Result:
        directory = directory.expanduser()
        trackers = tracker_classes(plan.options.track, self.registry)
        with ranks.held_by_first(claim(directory, plan.run_key), tell=True) as stored:
            if stored:
                bars.say(f"This run is already finished in {directory}.")
                new = {n: t for n, t in trackers.items() if not (directory / LOGS / n).exists()}
                with Tracking(new, plan, directory) as tracking:
                    tracking.result = stored
                return stored
            require_memory(plan)
            with Tracking(trackers, plan, directory) as tracking:
                checkpoint, evaluator = self._trained(plan, tracking.report)
                result = evaluate(plan, checkpoint, evaluator)
                saved = ranks.from_first(lambda: save_run(directory, result, checkpoint.to_bytes()))
                tracking.result = saved
            return saved

    def _trained(self, plan: Plan, report: Report) -> tuple[Checkpoint, Evaluator]:
        source = plan.division.train.dataset
        key = plan.model_key, plan.label, source.name, source.digest
        if key not in self.last:
            self.last.clear()  # free its features first
            checkpoint = train(plan, report)
            self.last[key] = checkpoint, Evaluator(checkpoint.model, plan.device)
        return self.last[key]


def directory_name(plan: Plan) -> str:
    tasks = plan.tasks
    shape = f"{tasks.ways}w{tasks.shots}s" if tasks.queries else plan.protocol_settings.name
    names = (plan.model.method, plan.dataset.name, shape)
    safe = (re.sub(r"[^\w+-]+", "_", name).strip("_-")[:40] for name in names)
    return "-".join([*safe, plan.run_key[:8]])
