"""Runs one stage: steps, selection on validation data, and snapshots to resume from."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from fsz import progress
from fsz.data.protocol import Tasks
from fsz.errors import FszError
from fsz.evaluate.evaluator import Evaluator
from fsz.model.learner import Learner
from fsz.model.model import Model
from fsz.model.stages import Stage
from fsz.results.result import StageRecord
from fsz.runtime import ranks
from fsz.runtime.device import has_fast_bfloat16, seed_of, seeded
from fsz.runtime.memory import is_out_of_memory
from fsz.runtime.signals import deferred_signals
from fsz.runtime.tensors import below, copied, load_cached, prefixed, save_tensors
from fsz.train.compiling import Compiled
from fsz.train.optimizers import Optimizers
from fsz.train.training_data import TrainingData

_LEAST_SECONDS_BETWEEN_SNAPSHOTS = 1.0
_SHARE_OF_TIME_FOR_SNAPSHOTS = 0.01
_LOSS_POINTS = 50
_MOST_STEPS_UNCHECKED = 500

Report = Callable[[StageRecord], None]
"""Gets a stage's record whenever its curves have grown."""


def unreported(record: StageRecord) -> None:
    pass


def precision_of(learner: Learner, model: Model, device: torch.device) -> str:
    """What the backbone computes in during this stage."""
    if model.frozen:  # its features are cached for evaluation too
        return "float32"
    if learner.precision == "auto":
        return "bfloat16" if has_fast_bfloat16(device) else "float32"
    return learner.precision


class Trainer:
    def __init__(
        self,
        stage: Stage,
        data: TrainingData,
        validation: Tasks | None = None,
        snapshot: Path | None = None,
        report: Report = unreported,
    ) -> None:
        self.model, self.learner, self.data = stage.model, stage.learner, data
        self.validation, self.snapshot, self.report = validation, snapshot, report
        self.record = StageRecord(
            name=stage.name,
            learner=self.model.settings.stages[stage.name].learner.name,
            steps=self.learner.steps,
            selected_step=self.learner.steps,
        )
        self.optimizers = Optimizers(self.learner, self.model)
        self.done = 0
        self.best: dict[str, Tensor] = {}
        self.loss_sum = torch.zeros((), device=data.device)
        self.bfloat16 = precision_of(self.learner, self.model, data.device) == "bfloat16"
        self.fresh_norms: dict[torch.nn.BatchNorm2d, float] = {}
        """The BatchNorm layers that start with no statistics, and their momentum."""
        if not self.model.backbone.pretraining:
            norms = (m for m in self.model.modules() if isinstance(m, torch.nn.BatchNorm2d))
            self.fresh_norms = {norm: norm.momentum or 0 for norm in norms}
        self.compiled: Compiled | None = None
        if self.learner.compile:
            # A graph's next replay would overwrite gradients that are still being summed.
            as_graphs = data.device.type == "cuda" and self.learner.accumulate == 1
            self.compiled = Compiled(self.model, as_graphs)

    def run(self) -> StageRecord:
        """Train, and leave the selected weights in the model."""
        with deferred_signals() as signals:
            started = time.monotonic()
            if not self._resume():
                with seeded(self.data.device, self.data.seed, "start"):
                    self.data.generator.manual_seed(seed_of(self.data.seed, "augment", "start"))
                    self.learner.start(self.model, self.data)
            self._take_steps(signals, started)
        for norm, momentum in self.fresh_norms.items():
            norm.momentum = momentum
        self.model.eval().zero_grad()
        if self.best:
            self.model.inherit(self.best)
        return self.record

    def _take_steps(self, signals: list[int], clock: float) -> None:
        steps, validations = self.learner.steps, self.learner.validations
        validated = {math.ceil(steps * (part + 1) / validations) for part in range(validations)}
        interval = min(math.ceil(steps / _LOSS_POINTS), _MOST_STEPS_UNCHECKED)
        snapshot_due = clock + _LEAST_SECONDS_BETWEEN_SNAPSHOTS
        with progress.track(f"Training ({self.record.name})", steps, self.done) as advance:
            while self.done < steps and not signals:
                self.step()
                if self.done % interval == 0 or self.done == steps or self.done in validated:
                    self._record_loss()
                    if self.validation and self.done in validated:
                        self._select(self.validate(self.validation))
                    self.report(self.record)
                advance(1, self._status())
                now = time.monotonic()
                self.record.seconds, clock = self.record.seconds + now - clock, now
                if signals or now > snapshot_due:
                    self._save()
                    pause = (time.monotonic() - now) / _SHARE_OF_TIME_FOR_SNAPSHOTS
                    snapshot_due = now + max(pause, _LEAST_SECONDS_BETWEEN_SNAPSHOTS)

    def step(self) -> None:
        for norm, momentum in self.fresh_norms.items():
            # Average the first batches, so that a short run's statistics are not the initial ones.
            norm.momentum = max(momentum, 1 / (self.done + 1))
        place, processes = (0, 1) if self.learner.sequential else (ranks.rank(), ranks.size())
        count = self.learner.accumulate
        first = (self.done * processes + place) * count
        loss = self._summed_gradients(range(first, first + count))
        gradients = [weight.grad for weight in self.optimizers.weights if weight.grad is not None]
        if count > 1 and gradients:
            torch._foreach_div_(gradients, count)
        if ranks.size() > 1:
            norms = (m for m in self.model.modules() if m.training and hasattr(m, "running_mean"))
            running = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
            ranks.average([loss, *gradients, *running])
        self.loss_sum += loss
        self.optimizers.step(self.done)
        self.done += 1

    def validate(self, tasks: Tasks) -> float:
        return Evaluator(self.model, self.data.device).score(tasks).accuracy

    def _summed_gradients(self, batches: range) -> Tensor:
        """Returns the mean loss. If memory runs out, the images first give up their room."""
        while True:
            self.model.zero_grad()
            try:
                return torch.stack([self._backward(batch) for batch in batches]).mean()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if not self.data.leave_the_device():
                name = self.record.name
                raise FszError(
                    f"One step of the stage '{name}' does not fit in the device's memory. "
                    f"{self.learner.how_to_need_less(name)}."
                )

    def _backward(self, batch: int) -> Tensor:
        self.data.generator.manual_seed(seed_of(self.data.seed, "augment", batch))
        self.model.train().mixed_precision = self.bfloat16
        # Each new momentum would be compiled anew.
        settled = all(norm.momentum == momentum for norm, momentum in self.fresh_norms.items())
        compiled = self.compiled.in_use() if self.compiled and settled else nullcontext()
        try:
            with torch.enable_grad(), seeded(self.data.device, self.data.seed, batch), compiled:
                return self.learner.backward(self.model, self.data, batch).detach()
        finally:
            self.model.mixed_precision = False

    def _record_loss(self) -> None:
        since = self.record.losses[-1][0] if self.record.losses else 0
        loss = float(self.loss_sum) / (self.done - since)
        if not math.isfinite(loss):
            name = self.record.name
            raise FszError(
                f"Training diverged: the loss is {loss} by step {self.done} of the stage "
                f"'{name}'. Lower {name}.lr with --set."
            )
        self.record.losses.append((self.done, loss))
        self.loss_sum.zero_()

    def _select(self, accuracy: float) -> None:
        if all(accuracy >= earlier for _, earlier in self.record.validation):
            self.best, self.record.selected_step = copied(self.model.learning_state()), self.done
        self.record.validation.append((self.done, accuracy))

    def _status(self) -> str:
        losses, scores = self.record.losses[-1:], self.record.validation[-1:]
        texts = [f"loss {loss:.3f}" for _, loss in losses]
        return "  ".join(texts + [f"validation {score:.2f}%" for _, score in scores])

    def _save(self) -> None:
        if self.snapshot and ranks.rank() == 0:
            tensors = prefixed(
                model=self.model.learning_state(),
                best=self.best,
                optimizers=self.optimizers.state(),
                learner=self.learner.state,
                trainer={"loss_sum": self.loss_sum},
            )
            save_tensors(self.snapshot, tensors, (self.done, self.record.model_dump()))

    def _resume(self) -> bool:
        if not (found := ranks.from_first(lambda: self.snapshot and load_cached(self.snapshot))):
            return False
        tensors, (self.done, record) = found
        self.record = StageRecord(**record)
        self.model.inherit(below(tensors, "model"))
        self.best = below(tensors, "best")
        self.optimizers.restore(below(tensors, "optimizers"))
        self.learner.state = {
            n: t.to(self.data.device) for n, t in below(tensors, "learner").items()
        }
        self.loss_sum.copy_(tensors["trainer/loss_sum"])
        progress.say(f"Resuming the stage '{self.record.name}' at step {self.done}.")
        return True
