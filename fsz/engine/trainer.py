"""Runs one stage: steps, selection on validation data, and snapshots to resume from."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from fsz import progress
from fsz.engine import ranks
from fsz.engine.device import has_fast_bfloat16, own_randomness, reseed
from fsz.engine.learner import Learner, TrainingData
from fsz.engine.model import Model
from fsz.engine.optimizers import Optimizers
from fsz.engine.tensors import below, copied, load_cached, prefixed, save_tensors
from fsz.errors import FszError
from fsz.results.result import StageRecord

_LEAST_SECONDS_BETWEEN_SNAPSHOTS = 1.0
_SHARE_OF_TIME_FOR_SNAPSHOTS = 0.01
_LOSS_POINTS = 50
_MOST_STEPS_UNCHECKED = 500


def uses_bfloat16(learner: Learner, device: torch.device) -> bool:
    if learner.precision == "auto":
        return has_fast_bfloat16(device)
    return learner.precision == "bfloat16"


class Trainer:
    def __init__(
        self,
        model: Model,
        learner: Learner,
        data: TrainingData,
        record: StageRecord,
        validate: Callable[[], float] | None = None,
        snapshot: Path | None = None,
    ) -> None:
        self.model, self.learner, self.data, self.record = model, learner, data, record
        self.validate, self.snapshot = validate, snapshot
        self.optimizers = Optimizers(learner, model)
        self.done = 0
        self.best: dict[str, Tensor] = {}
        self.loss_sum = torch.zeros((), device=data.device)
        self.bfloat16 = uses_bfloat16(learner, data.device)
        norms = (layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d))
        self.fresh_norms = {} if model.backbone.pretraining else {n: n.momentum or 0 for n in norms}

    def run(self) -> StageRecord:
        """Train, and leave the selected weights in the model."""
        steps, parts = self.learner.steps, self.learner.validations
        checkpoints = {math.ceil(steps * (part + 1) / parts) for part in range(parts)}
        interval = min(math.ceil(steps / _LOSS_POINTS), _MOST_STEPS_UNCHECKED)
        with own_randomness(self.data.device), _deferred_signals() as signals:
            clock = time.monotonic()
            due = clock + _LEAST_SECONDS_BETWEEN_SNAPSHOTS
            if not self._resume():
                reseed(self.data.device, self.data.seed, "start")
                self.learner.start(self.model, self.data)
            with progress.track(f"Training ({self.record.name})", steps, self.done) as advance:
                while self.done < steps and not signals:
                    self.step()
                    if self.done % interval == 0 or self.done in (steps, *checkpoints):
                        self._record_loss()
                    if self.validate and self.done in checkpoints:
                        self._select(self.validate())
                    advance(1, self._status())
                    now = time.monotonic()
                    self.record.seconds, clock = self.record.seconds + now - clock, now
                    if signals or now > due:
                        self._save()
                        pause = (time.monotonic() - now) / _SHARE_OF_TIME_FOR_SNAPSHOTS
                        due = now + max(pause, _LEAST_SECONDS_BETWEEN_SNAPSHOTS)
        for norm, momentum in self.fresh_norms.items():
            norm.momentum = momentum
        self.model.eval().zero_grad()
        if self.best:
            self.model.load_state_dict(self.best)
        return self.record

    def step(self) -> None:
        self.model.zero_grad()
        for norm, momentum in self.fresh_norms.items():
            # Average the first batches, so that a short run's statistics are not the initial ones.
            norm.momentum = max(momentum, 1 / (self.done + 1))
        place, processes = (0, 1) if self.learner.sequential else (ranks.rank(), ranks.size())
        count = self.learner.accumulate
        first = (self.done * processes + place) * count
        loss = torch.stack([self._backward(batch) for batch in range(first, first + count)]).mean()
        gradients = [weight.grad for weight in self.optimizers.weights if weight.grad is not None]
        for gradient in gradients if count > 1 else ():
            gradient /= count
        if ranks.size() > 1:
            norms = (m for m in self.model.modules() if m.training and hasattr(m, "running_mean"))
            running = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
            ranks.average([loss, *gradients, *running])
        self.loss_sum += loss
        self.optimizers.step(self.done)
        self.done += 1

    def _backward(self, batch: int) -> Tensor:
        reseed(self.data.device, self.data.seed, batch)
        self.model.train().mixed_precision = self.bfloat16
        try:
            with torch.enable_grad():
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
            self.best, self.record.selected_step = copied(self.model.state_dict()), self.done
        self.record.validation.append((self.done, accuracy))

    def _status(self) -> str:
        losses, scores = self.record.losses[-1:], self.record.validation[-1:]
        texts = [f"loss {loss:.3f}" for _, loss in losses]
        return "  ".join(texts + [f"validation {score:.2f}%" for _, score in scores])

    def _save(self) -> None:
        if self.snapshot and ranks.rank() == 0:
            tensors = prefixed(
                model=self.model.state_dict(),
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
        self.model.load_state_dict(below(tensors, "model"))
        self.best = below(tensors, "best")
        self.optimizers.restore(below(tensors, "optimizers"))
        self.learner.state = {
            n: t.to(self.data.device) for n, t in below(tensors, "learner").items()
        }
        self.loss_sum.copy_(tensors["trainer/loss_sum"])
        progress.say(f"Resuming the stage '{self.record.name}' at step {self.done}.")
        return True


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Hold Ctrl-C and SIGTERM until the block ends, so that a step is never cut in half."""
    caught: list[int] = []
    on_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if on_main else ()
    previous = {number: signal.getsignal(number) for number in numbers}
    previous = {
        n: handler for n, handler in previous.items() if handler not in (None, signal.SIG_IGN)
    }

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    def hold(number: int, frame: object) -> None:
        caught.append(number)
        restore()  # a second signal acts at once

    for number in previous:
        signal.signal(number, hold)
    try:
        yield caught
    finally:
        restore()
    if caught:
        signal.raise_signal(caught[0])
        raise KeyboardInterrupt  # the handler returned, but the stage is unfinished
