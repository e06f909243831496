"""Carries out a plan: train, evaluate, save."""

import platform
import re
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from fsz import progress as bars
from fsz.data.dataset import Dataset, Subset
from fsz.data.loading import DataRequest
from fsz.data.source import SPLITS
from fsz.engine import ranks
from fsz.engine.checkpoint import Checkpoint, History
from fsz.engine.device import choose_device
from fsz.engine.evaluator import Evaluator
from fsz.engine.exhibits import collect_exhibits
from fsz.engine.outcome import describe_outcome
from fsz.engine.plan import Plan
from fsz.engine.tally import Tally
from fsz.files import digest
from fsz.registry import Registry
from fsz.request import RunOptions
from fsz.results.result import Result, Seconds
from fsz.results.store import claim, save_result

DEFAULT_PARENT = Path("runs")
_CONFUSIONS = 6
_PACKAGES = ("fsz", "torch", "numpy", "pillow", "timm")


def run(method: str | None = None, *, progress: bool = False, **options: Any) -> Result:
    """Train a method, evaluate it and save the run. `options` are those of `fsz run`."""
    parsed = RunOptions.parse({"method": method, **options})
    ranks.join(choose_device(parsed.device))
    with bars.showing(progress and not ranks.rank()):
        runner = Runner(Registry(parsed.plugins or ()))
        plan = runner.plan(parsed)
        return runner.execute(plan, parsed.out or DEFAULT_PARENT / directory_name(plan))


def directory_name(plan: Plan) -> str:
    shape = f"{plan.shape.ways}w{plan.shape.shots}s" if plan.shape else "supervised"
    names = (
        re.sub(r"[^\w+-]+", "_", name).strip("_-")[:40]
        for name in (plan.recipe.method, plan.dataset.name)
    )
    return "-".join([*names, shape, plan.run_key[:8]])


class Runner:
    """Runs that follow each other share their datasets, and the last model with its features."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.datasets: list[tuple[DataRequest, Dataset]] = []
        self.last: tuple[Any, Checkpoint, Evaluator] | None = None

    def plan(self, options: RunOptions) -> Plan:
        return Plan(options, self.registry, self.datasets)

    def execute(self, plan: Plan, directory: Path) -> Result:
        directory = directory.expanduser()
        with ranks.held_by_first(claim(directory, plan.run_key), tell=True) as stored:
            if stored:
                bars.say(f"This run is already finished in {directory}.")
                return stored
            key = plan.model_key, plan.label, plan.test.digest
            if not (self.last and self.last[0] == key):
                self.last = None  # free its features first
                checkpoint = _trained(plan)
                self.last = key, checkpoint, Evaluator(plan.model, plan.test, plan.device)
            _, checkpoint, evaluator = self.last

            started, options = time.perf_counter(), plan.options
            if plan.shape:
                tally = evaluator.episodes(plan.shape, options.episodes, options.seed)
            else:
                tally = evaluator.task(plan.train)
            seconds = Seconds(
                data=plan.data_seconds,
                train=sum(stage.seconds for stage in checkpoint.history.stages),
                eval=time.perf_counter() - started,
            )
            confusions = tally.confusions(_CONFUSIONS)
            result = Result(
                **describe_outcome(plan, checkpoint.history, tally, confusions),
                seconds=seconds,
                drawn_split=_drawn_split(plan),
                versions=self._versions(),
                directory=directory,
            )
            pairs = np.array([pair[:2] for pair in confusions], np.int64)

            def save() -> None:
                shown = collect_exhibits(
                    evaluator.model, tally.support, result.shots, pairs, plan.device
                )
                checkpoint.save(directory)
                save_result(result, scores=_scores(tally), exhibits=shown)

            ranks.from_first(save)
            return result

    def _versions(self) -> dict[str, str]:
        plugins = {
            plugin.name: plugin.version for plugin in self.registry.plugins if plugin.version
        }
        return {
            "python": platform.python_version(),
            **{p: version(p) for p in _PACKAGES},
            **plugins,
        }


def _trained(plan: Plan) -> Checkpoint:
    model, options = plan.model.to(plan.device), plan.options
    if earlier := plan.checkpoint:
        config = plan.recipe.settings() | earlier.history.stage_settings()
        changes: dict[str, Any] = {"config": config, "label": plan.label}
        changes |= {"context": model.context, "preprocessing": plan.dataset.preprocessing}
        if options.overrides or options.image_size:
            changes["recipe_key"] = digest(earlier.history.recipe_key, plan.recipe_key)
        history = earlier.history.model_copy(update=changes)
        return Checkpoint(history, model.state_dict(), earlier.seen_images)

    def upright(subset: Subset) -> list[str]:
        return sorted({info.upright for info in subset.classes})

    stages = plan.training.run()
    history = History(
        method=plan.recipe.method,
        label=plan.label,
        recipe_key=plan.recipe_key,
        budget=options.budget,
        train_seed=options.train_seed,
        protocol=options.protocol,
        config=plan.recipe.settings(),
        context=model.context,
        preprocessing=plan.dataset.preprocessing,
        origin=plan.dataset.origin,
        published=plan.dataset.published,
        train_classes=upright(plan.train) if plan.learns else [],
        val_classes=upright(plan.training.val) if any(s.validation for s in stages) else [],
        trained=sorted(plan.training.trained),
        stages=stages,
    )
    seen = np.unique(plan.train.contents) if plan.learns else np.zeros(0, np.uint64)
    return Checkpoint(history, model.state_dict(), seen)


def _drawn_split(plan: Plan) -> dict[str, list[str]] | None:
    if not plan.dataset.drawn_split or plan.supervised:
        return None
    return {split: [c.name for c in plan.dataset.classes if c.split == split] for split in SPLITS}


def _scores(tally: Tally) -> dict[str, np.ndarray]:
    counts = {"asked": tally.asked.astype(np.int32), "missed": tally.missed.astype(np.int32)}
    return {"episodes": tally.episode_scores, **counts}
