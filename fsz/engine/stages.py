"""Takes a model through its stages. Each stage's weights are cached under what produced them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fsz import progress
from fsz.data.dataset import Subset
from fsz.engine import ranks
from fsz.engine.bank import FeatureBank
from fsz.engine.evaluator import Evaluator
from fsz.engine.learner import Learner, TrainingData, capped
from fsz.engine.model import Model
from fsz.engine.recipe import Stage
from fsz.engine.tensors import load_cached, save_tensors, tensor_digest
from fsz.engine.trainer import Trainer, uses_bfloat16
from fsz.files import cache_dir, digest, locked
from fsz.provenance import engine_digest
from fsz.results.result import StageRecord

_VALIDATION_STREAM = 2
_VALIDATION_IMAGES = 6000
_VALIDATION_CLASSES = 300
_FITTING_IMAGES = 20_000


@dataclass
class Training:
    """A model's training, checked and ready to run."""

    model: Model
    train: Subset
    val: Subset
    supervised: bool
    seed: int
    device: torch.device
    stages: list[tuple[Stage, Learner, Model]] = field(init=False, default_factory=list)
    trained: set[str] = field(init=False, default_factory=set)
    """The names of the weights that the stages reach."""

    def __post_init__(self) -> None:
        own = dict(self.model.named_parameters())
        for stage in self.model.recipe.stages:
            learner: Learner = stage.learner.target(**stage.learner.options)
            if not learner.steps:
                continue
            model = self.model
            if stage.head:
                model = Model(self.model.recipe.of_stage(stage), self.model.context, self.seed)
            learner.check(model)
            chosen = {weight for weight in learner.parameters(model) if weight.requires_grad}
            names = {name for name, weight in model.named_parameters() if weight in chosen}
            if kept := names & own.keys():
                self.stages.append((stage, learner, model))
                self.trained |= kept

    @property
    def learns(self) -> bool:
        return bool(self.stages or self.model.declaring("fitted"))

    def data_identity(self) -> Any:
        """What decides the outcome, besides the parts, their first weights and the seed."""
        dataset = self.train.dataset
        return (
            [
                (part.digest, [info.coarse for info in part.classes])
                for part in (self.train, self.val)
            ],
            (dataset.preprocessing, dataset.augmentation, self.supervised, ranks.size()),
            (
                self.device.type,
                torch.__version__,
                engine_digest("engine/*.py", "data/*.py", "parts.py"),
            ),
        )

    def run(self) -> list[StageRecord]:
        records = []
        # Stages train on fitted features where they can: when the backbone will not change.
        if frozen := self.model.to(self.device).frozen:
            self._fit_transforms()
        for stage, learner, model in self.stages:
            model.to(self.device).inherit(self.model.state_dict())
            records.append(self._cached(stage, learner, model))
            self.model.inherit(model.state_dict())
        if not frozen:
            self._fit_transforms()
        return records

    def _cached(self, stage: Stage, learner: Learner, model: Model) -> StageRecord:
        name = stage.learner.key
        record = StageRecord(
            name=name, learner=stage.learner.name, steps=learner.steps, selected_step=learner.steps
        )

        def train(snapshot: Any = None) -> StageRecord:
            data = TrainingData(model, self.train, self.device, self.seed, learner.augment)
            return Trainer(
                model, learner, data, record, self._validator(learner, model), snapshot
            ).run()

        code = self.model.recipe.of_stage(stage).identity()
        if code is None:
            return train()
        how = self.seed, uses_bfloat16(learner, self.device)
        key = digest(code, tensor_digest(model.state_dict()), self.data_identity(), how)
        path = cache_dir("models") / f"{key}.safetensors"
        with ranks.held_by_first(locked(path)):
            if found := ranks.from_first(lambda: load_cached(path)):
                progress.say(f"Reusing the finished stage '{name}'.")
                model.load_state_dict(found[0])
                return StageRecord(**found[1] | {"name": name, "reused": True})
            record = train(path.with_suffix(".resume"))

            def save() -> None:
                save_tensors(path, model.state_dict(), record.model_dump())
                path.with_suffix(".resume").unlink(missing_ok=True)

            ranks.from_first(save)
        return record

    def _validator(self, learner: Learner, model: Model) -> Callable[[], float] | None:
        """None where the validation data cannot score this model. The last weights then stay."""
        if self.supervised:
            if not len(self.val):
                return None
            return lambda: Evaluator(model, self.val, self.device).task(self.train).accuracy
        classes = min(len(self.val.classes), _VALIDATION_CLASSES)
        images = max(_VALIDATION_IMAGES // max(1, classes), learner.val_shots + 15)
        fitting = capped(self.val.thinned(classes, images), learner.val_ways, learner.val_shots, 15)
        if not fitting or model.head.fixed_classes:
            return None
        subset, shape = fitting
        episodes = (shape, learner.val_episodes, 0, _VALIDATION_STREAM)
        return lambda: Evaluator(model, subset, self.device).episodes(*episodes).accuracy

    def _fit_transforms(self) -> None:
        if not self.model.declaring("fitted"):
            return
        spread = np.linspace(0, len(self.train), min(len(self.train), _FITTING_IMAGES), False)
        features = FeatureBank(self.model, self.train, self.device).gather(spread.astype(np.int64))
        with torch.no_grad():
            for name, transform in self.model.parts().items():
                if name.startswith("transforms."):
                    transform.fit(features)
                    features = transform(features)
                    self.trained.add(f"{name}.fitted")
