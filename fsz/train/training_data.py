"""The training data that a learner draws from."""

import sys
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from fsz.data.augment import augment
from fsz.data.dataset import Subset
from fsz.data.episodes import EpisodeSampler, Shape, nearest_shape
from fsz.errors import InputError
from fsz.evaluate.bank import FeatureBank, ImageBank
from fsz.evaluate.gathering import Classes
from fsz.evaluate.names import name_features
from fsz.model.model import Model
from fsz.model.parts import Episodes, Task
from fsz.runtime.device import upload

_EPISODE_STREAM, _BATCH_STREAM = 1, 3


class TrainingData:
    """The training images on the device. What a step draws depends on its number and the seed."""

    def __init__(
        self, model: Model, subset: Subset, device: torch.device, seed: int, strength: float
    ) -> None:
        self.model, self.subset, self.device = model, subset, device
        self.seed, self.strength = seed, strength
        self.generator = torch.Generator()
        """For augmentation. The trainer seeds it before each batch."""
        images = subset.dataset.store, subset.rows
        self.bank = (
            FeatureBank(model, *images, device) if model.frozen else ImageBank(*images, device)
        )
        names = name_features(model, subset.phrases, device)
        self.classes = Classes(model, subset.taxonomy, names, device)
        self._sampler = lru_cache(4)(self._new_sampler)
        self._order = lru_cache(2)(self._new_order)

    def __len__(self) -> int:
        return len(self.subset)

    def leave_the_device(self) -> bool:
        """Stream the images from now on. False if that frees nothing."""
        if not isinstance(self.bank, ImageBank) or self.bank.table is None:
            return False
        self.bank.table = None
        return True

    def inputs(self, indices: np.ndarray, augmented: bool = True) -> Tensor:
        """Images `[N, C, H, W]`, or features if the backbone is frozen."""
        inputs = self.bank.gather(indices)
        if self.bank.embedded or not augmented:
            return inputs
        return augment(inputs, self.subset.dataset.augmentation, self.generator, self.strength)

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
        classes, tree = self.classes, self.classes.tree
        mask = torch.zeros(1, len(classes.coarse), 0, dtype=torch.bool, device=self.device)
        empty = torch.zeros(*mask.shape, self.model.context.dim, device=self.device)
        coarse = upload(classes.coarse[None], self.device)
        names = None if classes.names is None else classes.names[None]
        return Task(empty, mask, empty, mask, coarse, len(tree.ancestors), names=names, tree=tree)

    def episodes(
        self, step: int, ways: int, shots: int, queries: int, count: int = 1
    ) -> tuple[Episodes, Tensor]:
        """Episodes, capped at what the data has, and their query labels `[E, Q]`."""
        sampler, places = self._sampler(ways, shots, queries)
        draw = sampler.draw(step * count, (step + 1) * count)
        support, query = places[draw.support], places[draw.query]
        inputs = self.inputs(np.concatenate([support.ravel(), query.ravel()]))
        episodes = self.classes.episodes(
            ways=self.subset.labels[support[..., 0]],
            support=inputs[: support.size].unflatten(0, support.shape),
            mask=draw.mask,
            query=inputs[support.size :].unflatten(0, query.shape),
            embedded=self.bank.embedded,
        )
        return episodes, upload(draw.labels, self.device)

    def _new_sampler(
        self, ways: int, shots: int, queries: int
    ) -> tuple[EpisodeSampler, np.ndarray]:
        fitting = nearest_shape(self.subset, Shape(ways, shots, queries))
        if not fitting:
            raise InputError(
                "Training on episodes needs two classes with two images each. Add images, or use "
                "a pretrained --backbone."
            )
        subset, shape = fitting
        places = np.searchsorted(self.subset.members, subset.members)
        return EpisodeSampler(subset, shape, sys.maxsize, self.seed, _EPISODE_STREAM), places
