"""The contract of a learner, and the training data that it draws from."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fsz.data.augment import augment
from fsz.data.dataset import Subset
from fsz.data.episodes import Sampler, Shape
from fsz.engine.bank import FeatureBank, ImageBank
from fsz.engine.device import upload
from fsz.engine.model import Model
from fsz.errors import InputError
from fsz.parts import Episodes, Task

_EPISODE_STREAM, _BATCH_STREAM = 1, 3


def capped(subset: Subset, ways: int, shots: int, queries: int) -> tuple[Subset, Shape] | None:
    """The nearest shape that most classes can fill, and those classes. None if there is none."""
    usable = subset.counts[subset.counts > 1]
    if len(usable) < 2:
        return None
    images = min(shots + queries, int(np.sort(usable)[(len(usable) - 1) // 2]))
    shots = min(shots, images - 1)
    subset = subset.with_at_least(images)
    return subset, Shape(min(ways, len(subset.classes)), shots, images - shots)


class TrainingData:
    """The training images on the device. What a step draws depends on its number and the seed."""

    def __init__(
        self, model: Model, subset: Subset, device: torch.device, seed: int, strength: float
    ) -> None:
        self.model, self.subset, self.device = model, subset, device
        self.seed, self.strength = seed, strength
        self.bank = (
            FeatureBank(model, subset, device) if model.frozen else ImageBank(subset, device)
        )
        self.coarse = subset.coarse_ids(model.context.coarse)
        self._sampler = lru_cache(4)(self._new_sampler)
        self._order = lru_cache(2)(self._new_order)

    def __len__(self) -> int:
        return len(self.subset)

    def inputs(self, indices: np.ndarray, augmented: bool = True) -> Tensor:
        """Images `[N, C, H, W]`, or features if the backbone is frozen."""
        inputs = self.bank.gather(indices)
        if self.bank.embedded or not augmented:
            return inputs
        return augment(inputs, self.subset.dataset.augmentation, self.strength)

    def features(self, indices: np.ndarray, augmented: bool = True) -> Tensor:
        inputs = self.inputs(indices, augmented)
        return inputs if self.bank.embedded else self.model.embed(inputs)

    def labels(self, indices: np.ndarray) -> Tensor:
        """Each image's index in `Context.classes`."""
        return upload(self.subset.labels[indices], self.device)

    def batch(self, step: int, size: int) -> np.ndarray:
        """Indices of a batch. An epoch, of `steps_per_epoch`, visits each image at most once."""
        epoch, place = divmod(step, self.steps_per_epoch(size))
        return self._order(epoch)[place * size : (place + 1) * size]

    def steps_per_epoch(self, size: int) -> int:
        return max(1, len(self) // size)

    def _new_order(self, epoch: int) -> np.ndarray:
        return np.random.PCG64((self.seed, _BATCH_STREAM, epoch)).random_raw(len(self)).argsort()

    def all_classes(self) -> Task:
        """A task over all training classes with no support set, for a head with fixed classes."""
        mask = torch.zeros(1, len(self.coarse), 0, dtype=torch.bool, device=self.device)
        empty = torch.zeros(*mask.shape, self.model.context.dim, device=self.device)
        coarse = upload(self.coarse[None], self.device)
        return Task(empty, mask, empty, mask, coarse, int(self.coarse.max()) + 1)

    def episodes(
        self, step: int, ways: int, shots: int, queries: int, count: int = 1
    ) -> tuple[Episodes, Tensor]:
        """Episodes, capped at what the data has, and their query labels `[E, Q]`."""
        sampler, places = self._sampler(ways, shots, queries)
        draw = sampler.draw(step * count, (step + 1) * count)
        support, query = places[draw.support], places[draw.query]
        inputs = self.inputs(np.concatenate([support.ravel(), query.ravel()]))
        episodes = Episodes(
            support=inputs[: support.size].unflatten(0, support.shape),
            mask=upload(draw.mask, self.device),
            query=inputs[support.size :].unflatten(0, query.shape),
            coarse=upload(self.coarse[self.subset.labels[support[..., 0]]], self.device),
            coarse_count=int(self.coarse.max()) + 1,
        )
        return replace(episodes, embedded=self.bank.embedded), upload(draw.labels, self.device)

    def _new_sampler(self, ways: int, shots: int, queries: int) -> tuple[Sampler, np.ndarray]:
        fitting = capped(self.subset, ways, shots, queries)
        if not fitting:
            raise InputError(
                "Training on episodes needs two classes with two images each. Add images, or use "
                "a pretrained --backbone."
            )
        subset, shape = fitting
        places = np.searchsorted(self.subset.members, subset.members)
        return Sampler(subset, shape, self.seed, _EPISODE_STREAM), places


@dataclass(kw_only=True)
class Learner:
    """One stage of training. Subclass it as a dataclass: its fields are the stage's options.

    The trainer seeds torch before each step, so a stage that keeps whatever else it must remember
    in `state` resumes exactly.
    """

    sequential: ClassVar[bool] = False
    """Its batches must come one after another, so processes cannot share them out."""

    steps: NonNegativeInt = 1000
    optimizer: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    """`muon` orthogonalises the updates of convolution kernels, and uses AdamW for the rest."""
    lr: PositiveFloat = 0.01
    muon_lr: PositiveFloat = 0.04
    pretrained_lr_factor: NonNegativeFloat = 0.01
    """Scales the learning rates of a pretrained backbone that is fine-tuned."""
    momentum: NonNegativeFloat = 0.9
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["triangle", "linear", "cosine", "halving", "constant"] = "triangle"
    """`triangle` is `linear` decay after a warm-up over 5% of the steps."""
    halve_every: PositiveInt = 10_000
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm. 0 does not clip."""
    accumulate: PositiveInt = 1
    """Batches whose gradients each process averages into one step."""
    augment: NonNegativeFloat = 1.0
    """Scales the dataset's augmentation. 0 turns it off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    head: str | None = None
    """Train this head in place of the method's, as a warm start for the backbone and wrappers."""
    validations: NonNegativeInt = 4
    """How often to score the model on validation data. The best one is kept."""
    val_ways: PositiveInt = 20
    val_shots: PositiveInt = 5
    val_episodes: PositiveInt = 200
    state: dict[str, Tensor] = field(default_factory=dict, init=False)

    def check(self, model: Model) -> None:
        """Raise `fsz.InputError` if this learner cannot train the model. Runs before any stage."""

    def parameters(self, model: Model) -> Iterable[nn.Parameter]:
        """What this stage trains."""
        return model.parameters()

    def start(self, model: Model, data: TrainingData) -> None:
        """Runs once, before the first step."""

    def backward(self, model: Model, data: TrainingData, step: int) -> Tensor:
        """Add one batch's gradients to the parameters', and return its loss. `step` numbers it."""
        raise NotImplementedError
