"""The step from a plan to a checkpoint."""

import copy
from dataclasses import replace

import numpy as np
import torch

from fsz.data.pixels.preprocessing import Preprocessing
from fsz.evaluate.evaluation import evaluate
from fsz.evaluate.kept_banks import KeptBanks
from fsz.model.checkpoint import Checkpoint, History
from fsz.model.stages import stages_of
from fsz.plan.plan import Plan
from fsz.results.result import StageRecord
from fsz.runtime.files import digest
from fsz.runtime.provenance import code_digest
from fsz.settings.records import Settings
from fsz.train.stage_cache import trained_stage
from fsz.train.studying import fit_transforms, study_classes
from fsz.train.trainer import Report, precision_of, unreported


def steps_code() -> str:
    """Identifies the code that carries a plan out."""
    return code_digest(__name__, evaluate.__module__)


def train(plan: Plan, report: Report = unreported, kept: KeptBanks | None = None) -> Checkpoint:
    """Take a copy of the plan's model through its stages. A finished model stays as it is."""
    if plan.checkpoint:
        return _continued(plan, plan.checkpoint)
    model = copy.deepcopy(plan.model) if plan.learns else plan.model
    settings, trained = model.settings, set()
    records: list[StageRecord] = []
    # Stages train on fitted features where they can: when the backbone will not change.
    if model.frozen:
        trained |= fit_transforms(model, plan, kept)
    earlier: dict[str, torch.Tensor] = {}
    for stage in stages_of(model, plan.options.train_seed):
        if stage.model is not model:  # its head may be an earlier stage's too
            stage.model.to(plan.device).inherit(earlier | model.state_dict())
        elif records and not model.frozen:
            fit_transforms(model, plan, kept)
        records.append(trained_stage(stage, plan, report))
        earlier |= stage.model.state_dict()
        model.inherit(stage.model.state_dict())
        trained |= stage.trains
        precision = precision_of(stage.learner, stage.model, plan.device)
        settings = _with_precision(settings, stage.name, precision)
    if not model.frozen:
        trained |= fit_transforms(model, plan, kept)
    study_classes(model, plan, kept)

    source = plan.division.train.dataset
    nothing = plan.division.train.where(np.zeros(0, np.int64))
    learnt_from = plan.division.train if plan.learns else nothing
    chosen_on = plan.division.val if any(record.validation for record in records) else nothing
    history = History(
        method=model.method,
        label=plan.label,
        recipe_key=plan.recipe_key,
        budget=plan.options.budget,
        schedule_of=plan.schedule_of,
        train_seed=plan.options.train_seed,
        tuned=plan.tuned,
        dataset=source.name if plan.learns else None,
        data_key=source.digest if plan.learns else None,
        protocol=plan.training_protocol_name,
        holds_out=plan.training_protocol.holds_out,
        settings=settings.model_copy(update={"dataset": {}, "protocol": {}}),
        context=model.context,
        preprocessing=source.preprocessing,
        origin=source.origin,
        published=source.published,
        train_classes=learnt_from.upright_names,
        val_classes=chosen_on.upright_names,
        trained=sorted(trained),
        stages=records,
        parents=[info.coarse for info in learnt_from.classes] if model.head.fixed_classes else [],
        above=learnt_from.taxonomy.above if model.head.fixed_classes else {},
    )
    return Checkpoint(
        history, model, np.unique(learnt_from.contents), np.unique(chosen_on.contents)
    )


def _continued(plan: Plan, earlier: Checkpoint) -> Checkpoint:
    """The same weights, with this run's overrides."""
    history = earlier.up_to_date().history
    how = plan.dataset.preprocessing
    if isinstance(how, Preprocessing) and isinstance(history.preprocessing, Preprocessing):
        how = replace(how, invert=history.preprocessing.invert)  # a benchmark's own is not kept
    changes = {
        "label": plan.label,
        "context": plan.model.context,
        "preprocessing": how,
    }
    if plan.options.overrides or plan.options.image_size:
        changes["recipe_key"] = digest(history.recipe_key, plan.recipe_key)
    history = history.model_copy(update=changes)
    return Checkpoint(history, plan.model, earlier.train_images, earlier.val_images)


def _with_precision(settings: Settings, name: str, precision: str) -> Settings:
    """With the precision that the stage really used, in place of `auto`."""
    stage = settings.stages[name]
    options = stage.learner.options | {"precision": precision}
    used = stage.model_copy(
        update={"learner": stage.learner.model_copy(update={"options": options})}
    )
    return settings.model_copy(update={"stages": settings.stages | {name: used}})
