"""Words a tally as the fields of a result."""

import json
from typing import Any

from fsz.engine.checkpoint import History
from fsz.engine.plan import Plan
from fsz.engine.recipe import flatten, method_row
from fsz.engine.tally import Tally
from fsz.errors import listed
from fsz.results.result import Confusion, Published
from fsz.results.statistics import t_interval, wilson_interval


def describe_outcome(
    plan: Plan, history: History, tally: Tally, confusions: list[tuple[int, int, int]]
) -> dict[str, Any]:
    options, model, dataset, shape = plan.options, plan.model, plan.dataset, plan.shape
    names = [info.name for info in tally.support.classes]
    units = tally.episode_scores if shape else 100.0 - 100 * tally.missed
    return {
        "method": history.method,
        "label": history.label,
        "dataset": dataset.name,
        "split": options.split,
        "protocol": options.protocol,
        "ways": shape.ways if shape else len(names),
        "shots": shape.shots if shape else options.shots,
        "queries": shape and shape.queries,
        "episodes": len(tally.episode_scores),
        "within_coarse": options.within_coarse,
        "imbalance": options.imbalance,
        "seed": options.seed,
        "train_seed": history.train_seed,
        "budget": history.budget,
        "image_size": dataset.preprocessing and dataset.preprocessing.size,
        "accuracy": tally.accuracy,
        "ci95": t_interval(units),
        "ci95_images": wilson_interval(tally.accuracy, tally.distinct_queries),
        "distinct_images": tally.distinct_images,
        "coarse_accuracy": tally.coarse_accuracy if dataset.hierarchical else None,
        "mistakes_within_coarse": tally.mistakes_within_coarse if dataset.hierarchical else None,
        "calibration_error": tally.calibration_error,
        "confusions": [
            Confusion(true=names[true], predicted=names[taken], count=count)
            for true, taken, count in confusions
        ],
        "published": _published(plan),
        "episodes_hash": tally.hasher.hexdigest(),
        "run_key": plan.run_key,
        "recipe_key": history.recipe_key,
        "transductive": model.transductive,
        "pretraining": model.backbone.pretraining,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "device": plan.device.type,
        "stages": history.stages,
        "notes": _notes(plan, history),
        "dropped_classes": plan.dropped,
        "config": json.loads(json.dumps(history.config, default=repr)),
    }


def _notes(plan: Plan, history: History) -> list[str]:
    model, notes = plan.model, list(plan.dataset.notes)
    if plan.dropped:
        notes.append(f"Left out classes too small for an episode: {listed(plan.dropped, 4)}.")
    if untrained := model.untrained(history.trained):
        notes.append(f"Never trained: {listed(untrained)}.")
    if model.backbone.pretraining:
        notes.append(
            f"The backbone was pretrained on {model.backbone.pretraining}, which may hold these "
            "classes."
        )
    unseen = any(info.coarse not in model.context.coarse for info in plan.test.classes)
    parts = model.parts()
    return notes + list(filter(None, (parts[f"wrappers.{n}"].note(unseen) for n in model.wrappers)))


def _published(plan: Plan) -> Published | None:
    """The paper's figure, if this run has the paper's data, episodes and parts."""
    options, shape = plan.options, plan.shape
    stages = {stage.learner.key for stage in plan.recipe.stages}
    changed = {key.partition(".")[0] for key in flatten(options.overrides)} - stages
    departs = options.image_size or options.within_coarse or options.imbalance or plan.dropped
    if (
        not shape
        or changed
        or departs
        or plan.checkpoint
        or not plan.learns
        or options.split != "test"
    ):
        return None
    figures = method_row(plan.registry, plan.recipe.method).get("published", {})
    figures = figures.get(plan.dataset.name, {})
    accuracy = figures.get(f"{shape.ways}w{shape.shots}s")
    return accuracy and Published(accuracy=accuracy, source=figures.get("source", ""))
