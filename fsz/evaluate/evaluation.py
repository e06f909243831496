"""The step from a checkpoint to a result."""

import time
from datetime import UTC, datetime
from typing import Any

import numpy as np

from fsz.data.source import SPLITS
from fsz.errors import listed
from fsz.evaluate.evaluator import Evaluator
from fsz.evaluate.exhibits import collect_exhibits
from fsz.evaluate.scores import TasksHash
from fsz.model.checkpoint import Checkpoint
from fsz.plan.plan import Plan
from fsz.results.metrics import METRICS
from fsz.results.result import Confusion, Result, Seconds
from fsz.results.statistics import t_interval, wilson_interval

_CONFUSIONS = 6


def evaluate(plan: Plan, checkpoint: Checkpoint, evaluator: Evaluator | None = None) -> Result:
    """`evaluator` is one of this checkpoint's model, which may have features from earlier plans."""
    options, dataset, tasks = plan.options, plan.dataset, plan.tasks
    model, history = checkpoint.model, checkpoint.history
    started = time.perf_counter()
    scores = (evaluator or Evaluator(model, plan.device)).score(tasks)
    seconds = Seconds(
        data=plan.data_seconds,
        train=sum(stage.seconds for stage in history.stages),
        eval=time.perf_counter() - started,
    )

    by_image = plan.protocol.unit == "images"
    confusions = scores.confusions(_CONFUSIONS)
    names = [info.name for info in tasks.support.classes]
    thumbnails = dataset.public or options.thumbnails
    pairs = np.array([pair[:2] for pair in confusions], np.int64)
    exhibits = collect_exhibits(model, tasks, pairs, thumbnails, plan.device)
    metrics: dict[str, Any] = {metric.name: metric.measure(scores) for metric in METRICS}
    read_with = {"dataset": dataset.options, "protocol": plan.protocol_settings.options}
    return Result(
        method=history.method,
        label=history.label,
        dataset=dataset.name,
        trained_on=history.trained_on(dataset),
        tuned=history.tuned,
        split=options.split,
        protocol=plan.protocol_settings.name,
        holds_out=plan.protocol.holds_out,
        unit=plan.protocol.unit,
        ways=None if tasks.varies else tasks.ways,
        shots=tasks.shots,
        queries=tasks.queries,
        task_title=tasks.title,
        episodes=tasks.count,
        within_coarse=options.within_coarse,
        imbalance=options.imbalance,
        seed=options.seed,
        train_seed=history.train_seed,
        budget=history.budget,
        image_size=dataset.image_size,
        accuracy=scores.accuracy,
        ci95=t_interval(scores.image_scores if by_image else scores.episode_scores),
        ci95_images=wilson_interval(scores.accuracy, scores.distinct_queries),
        distinct_images=scores.distinct_images,
        confusions=[
            Confusion(true=names[true], predicted=names[taken], count=count)
            for true, taken, count in confusions
        ],
        levels=scores.levels(),
        published=plan.published,
        episodes_hash=str(TasksHash.of(plan.paired_tasks) if plan.paired_tasks else scores.hash),
        run_key=plan.run_key,
        recipe_key=history.recipe_key,
        data_key=dataset.digest,
        data_place=dataset.place,
        transductive=model.transductive,
        class_names=model.uses_names,
        pretraining=model.backbone.pretraining,
        parameters=sum(weight.numel() for weight in model.parameters()),
        device=plan.device.type,
        seconds=seconds,
        finished=datetime.now(UTC),
        stages=history.stages,
        notes=_notes(plan, checkpoint),
        drawn_split=_drawn_split(plan),
        dropped_classes=list(plan.division.dropped),
        left_out=dataset.reading.left_out,
        thumbnails=thumbnails,
        settings=history.settings.model_copy(update=read_with).stored(),
        versions=plan.versions,
        unsaved={"scores": scores.arrays(), "exhibits": exhibits},
        **metrics,
    )


def _notes(plan: Plan, checkpoint: Checkpoint) -> list[str]:
    model, notes = checkpoint.model, plan.dataset.reading.remarks()
    if (source := plan.division.train.dataset) is not plan.dataset:
        notes += [f"Training data: {remark}" for remark in source.reading.remarks()]
    if plan.tasks.note:
        notes.append(plan.tasks.note)
    if dropped := plan.division.dropped:
        notes.append(f"Left out classes too small for an episode: {listed(dropped, 4)}.")
    if paper := checkpoint.history.schedule_of:
        notes.append(f"The paper budget of {model.method} is the schedule of {paper}.")
    if untrained := model.untrained(checkpoint.history.trained):
        notes.append(f"Never trained: {listed(untrained)}.")
    if pretraining := model.backbone.pretraining:
        notes.append(f"The backbone was pretrained on {pretraining}, which may hold these classes.")
    return notes + model.notes(plan.tasks.support.taxonomy.coarse)


def _drawn_split(plan: Plan) -> dict[str, list[str]] | None:
    if not (plan.dataset.drawn_split and plan.protocol.holds_out == "classes"):
        return None
    return {split: [c.name for c in plan.dataset.classes if c.split == split] for split in SPLITS}
