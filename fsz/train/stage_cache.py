"""Trains one stage, unless the cache has its weights under a key of all that produced them."""

from pathlib import Path
from typing import TYPE_CHECKING

from fsz import progress
from fsz.model.identity import settings_digest
from fsz.model.stages import Stage
from fsz.results.result import StageRecord
from fsz.runtime import ranks
from fsz.runtime.files import cache_dir, digest, locked
from fsz.runtime.provenance import code_digest
from fsz.runtime.tensors import load_cached, save_tensors, tensor_digest
from fsz.train.trainer import Report, Trainer, precision_of, unreported
from fsz.train.training_data import TrainingData

if TYPE_CHECKING:
    from fsz.plan.plan import Plan


def trained_stage(stage: Stage, plan: "Plan", report: Report = unreported) -> StageRecord:
    """Leaves the trained weights in the stage's model."""
    path = _cache_path(stage, plan)
    if path is None:
        return trainer_of(stage, plan, report=report).run()
    with ranks.held_by_first(locked(path)):
        if found := ranks.from_first(lambda: load_cached(path)):
            progress.say(f"Reusing the finished stage '{stage.name}'.")
            weights, record = found
            stage.model.inherit(weights)
            report(reused := StageRecord(**record | {"name": stage.name, "reused": True}))
            return reused
        snapshot = path.with_suffix(".resume")
        record = trainer_of(stage, plan, snapshot, report).run()

        def save() -> None:
            save_tensors(path, stage.model.learning_state(), record.model_dump())
            snapshot.unlink(missing_ok=True)

        ranks.from_first(save)
    return record


def trainer_of(
    stage: Stage, plan: "Plan", snapshot: Path | None = None, report: Report = unreported
) -> Trainer:
    learner, division, protocol = stage.learner, plan.division, plan.training_protocol
    seed = plan.options.train_seed
    data = TrainingData(stage.model, division.train, plan.device, seed, learner.augment)
    validation = None
    # A head over the training classes cannot score others.
    if not (stage.model.head.fixed_classes and protocol.holds_out == "classes"):
        validation = protocol.validation(
            division, learner.val_ways, learner.val_shots, learner.val_episodes
        )
    return Trainer(stage, data, validation, snapshot, report)


def _cache_path(stage: Stage, plan: "Plan") -> Path | None:
    parts = settings_digest(stage.model.settings.of_stage(stage.name))
    if parts is None:
        return None
    key = digest(
        parts,
        tensor_digest(stage.model.state_dict()),
        plan.data_key,
        plan.options.train_seed,
        precision_of(stage.learner, stage.model, plan.device),
        code_digest(__name__),
    )
    return cache_dir("models") / f"{key}.safetensors"
