"""Refuses a run that cannot fit in memory, by rehearsing it on tensors that hold no data."""

import copy
import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from fsz.errors import InputError
from fsz.evaluate.evaluator import Evaluator
from fsz.model.model import Model
from fsz.model.stages import Stage, stages_of
from fsz.plan.plan import Plan
from fsz.runtime import memory
from fsz.train.trainer import precision_of
from fsz.train.training_data import TrainingData

_META = torch.device("meta")
_MOST_BYTES_PER_PIXEL = 32 << 10
"""Generous. Work that fits even so is not rehearsed, which saves a second or two."""
_MOST_OPERATORS = 30_000
_COPIES_OF_WEIGHTS = 3
"""Themselves, and an optimiser's two moments."""


def require_memory(plan: Plan) -> None:
    model, free = plan.model, memory.free_bytes(plan.device)
    if model.frozen:
        return
    # The largest number of images that needs no rehearsal.
    few = free // (_MOST_BYTES_PER_PIXEL * math.prod(model.context.image_shape[1:]))
    if not model.embeds_once and plan.tasks.images_per_task > few:
        _require(
            _counted(partial(_evaluate_one, plan)),
            plan,
            f"One episode of {model.method}",
            "Lower --ways, --shots or --image-size",
        )
    for stage in stages_of(model, plan.options.train_seed) if plan.learns else ():
        needed = _counted(partial(_take_a_step, stage, plan, few))
        if precision_of(stage.learner, stage.model, plan.device) == "bfloat16":
            needed //= 2
        advice = stage.learner.how_to_need_less(stage.name)
        _require(needed, plan, f"One step of the stage '{stage.name}'", advice)


def _require(needed: int, plan: Plan, what: str, advice: str) -> None:
    needed += _COPIES_OF_WEIGHTS * sum(weight.nbytes for weight in plan.model.parameters())
    # A GPU also needs room for its kernels' workspaces.
    room = memory.free_bytes(plan.device) * (1 if plan.device.type == "cpu" else memory.USABLE)
    if needed > room:
        raise InputError(
            f"{what} takes at least {needed / 2**30:.1f} GiB, and the {plan.device.type} device "
            f"has room for {room / 2**30:.1f}. {advice}; or choose a smaller --backbone."
        )


def _counted(work: Callable[[], Callable[[], object]]) -> int:
    """`work` prepares what is counted."""
    try:
        return memory.peak_bytes(work(), _MOST_OPERATORS)
    except Exception:  # it is small, or a part needs real values: the run itself will tell
        return 0


def _evaluate_one(plan: Plan) -> Callable[[], object]:
    evaluator = Evaluator(_without_data(plan.model), _META)
    return partial(evaluator.predict, plan.tasks, plan.tasks.draw(0, 1))


def _take_a_step(stage: Stage, plan: Plan, few: int) -> Callable[[], object]:
    model = _without_data(stage.model).train()
    data = _LargeDrawsOnly(model, plan.division.train, _META, seed=0, strength=0)
    data.few = few
    learner = copy.deepcopy(stage.learner).at_its_smallest()
    return partial(torch.enable_grad()(learner.backward), model, data, 0)


class _Small(Exception):
    pass


class _LargeDrawsOnly(TrainingData):
    few = 0

    def inputs(self, indices: np.ndarray, augmented: bool = True) -> Tensor:
        if len(indices) <= self.few:
            raise _Small
        return super().inputs(indices, augmented)


def _without_data(model: Model) -> Model:
    stand_ins: dict[int, Tensor] = {id(b): b.to(_META) for b in model.buffers()}
    stand_ins |= {id(w): nn.Parameter(w.to(_META), w.requires_grad) for w in model.parameters()}
    return copy.deepcopy(model, stand_ins)
