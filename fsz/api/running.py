"""`fsz run`: plan, train, evaluate, save."""

import re
from pathlib import Path
from typing import Any

from fsz import progress as bars
from fsz.evaluate.evaluation import evaluate
from fsz.evaluate.evaluator import Evaluator
from fsz.model.checkpoint import Checkpoint
from fsz.plan.plan import Plan
from fsz.plan.planning import Loaded, make_plan
from fsz.plugins.registry import Registry
from fsz.results.result import Result
from fsz.results.store import claim, save_run
from fsz.runtime import ranks
from fsz.runtime.device import choose_device
from fsz.runtime.provenance import code_digest
from fsz.settings.request import RunOptions
from fsz.train.rehearsal import require_memory
from fsz.train.training import train

DEFAULT_PARENT = Path("runs")


def run(method: str | None = None, *, progress: bool = False, **options: Any) -> Result:
    """Train a method, evaluate it and save the run. `options` are those of `fsz run`."""
    parsed = RunOptions.parse({"method": method, **options})
    ranks.join(choose_device(parsed.device))
    with bars.showing(progress and not ranks.rank()):
        runner = Runner(Registry(parsed.plugins or ()))
        plan = runner.plan(parsed)
        return runner.carry_out(plan, parsed.out or DEFAULT_PARENT / directory_name(plan))


class Runner:
    """Runs that follow each other share their datasets, and the last model with its features."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.datasets: Loaded = []
        self.last: dict[tuple[str, str], tuple[Checkpoint, Evaluator]] = {}

    def plan(self, options: RunOptions) -> Plan:
        steps_code = code_digest(train.__module__, evaluate.__module__)
        return make_plan(options, self.registry, self.datasets, steps_code)

    def carry_out(self, plan: Plan, directory: Path) -> Result:
        directory = directory.expanduser()
        with ranks.held_by_first(claim(directory, plan.run_key), tell=True) as stored:
            if stored:
                bars.say(f"This run is already finished in {directory}.")
                return stored
            require_memory(plan)
            checkpoint, evaluator = self._trained(plan)
            result = evaluate(plan, checkpoint, evaluator)
            return ranks.from_first(lambda: save_run(directory, result, checkpoint.to_bytes()))

    def _trained(self, plan: Plan) -> tuple[Checkpoint, Evaluator]:
        key = plan.model_key, plan.label
        if key not in self.last:
            self.last.clear()  # free its features first
            checkpoint = train(plan)
            self.last[key] = checkpoint, Evaluator(checkpoint.model, plan.device)
        return self.last[key]


def directory_name(plan: Plan) -> str:
    tasks = plan.tasks
    shape = f"{tasks.ways}w{tasks.shots}s" if tasks.queries else plan.protocol_settings.name
    names = (plan.model.method, plan.dataset.name, shape)
    safe = (re.sub(r"[^\w+-]+", "_", name).strip("_-")[:40] for name in names)
    return "-".join([*safe, plan.run_key[:8]])
