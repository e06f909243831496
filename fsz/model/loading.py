"""The one way from options to a model, for runs and predictions alike."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fsz.data.dataset import Subset
from fsz.data.features import as_features
from fsz.data.loading import DataRequest
from fsz.data.store import Store, as_input
from fsz.errors import InputError
from fsz.model.checkpoint import Checkpoint
from fsz.model.model import Model
from fsz.model.parts import Context
from fsz.model.precision import TRIAL_IMAGES, chosen_precision
from fsz.model.recipe import image_size_of, method_settings
from fsz.plugins.registry import Registry
from fsz.runtime.device import choose_device
from fsz.settings.records import PartSettings, Settings
from fsz.settings.request import RunOptions
from fsz.settings.tables import Table


@dataclass(frozen=True)
class ModelLoader:
    """It has two halves, since the model decides how data is read, and the data its shapes."""

    options: RunOptions
    settings: Settings
    checkpoint: Checkpoint | None
    device: torch.device

    @classmethod
    def of(cls, options: RunOptions, registry: Registry, added: Table | None = None) -> Self:
        """`added` is as `method_settings` takes it."""
        device = choose_device(options.device)
        if options.checkpoint:
            checkpoint = Checkpoint.open(options.checkpoint, registry, options, added)
            return cls(options, checkpoint.model.settings, checkpoint, device)
        if not options.method:
            raise InputError("Name a --method (see `fsz list methods`) or a --checkpoint.")
        wanted = options
        if as_features(options.dataset) and "backbone" not in options.overrides:
            wanted = replace(options, backbone=registry.default("backbone_for_features"))
        settings = method_settings(registry, wanted, added)
        size = options.image_size or image_size_of(registry, options)
        return cls(replace(options, image_size=size), settings, None, device)

    def data_request(self) -> DataRequest:
        """The options' data, read as this model takes it."""
        options, history = self.options, self.checkpoint and self.checkpoint.history
        backbone = self.settings.backbone
        own_size = None if history else _own_size(backbone)
        request = DataRequest(
            dataset=options.dataset,
            data_dir=options.data_dir,
            classes=options.classes,
            options=self.settings.dataset,
            image_size=options.image_size or own_size,
            preprocessing=history.preprocessing if history else None,
            # A caller's network may have learnt the features' own units.
            rescale=backbone.identified,
            whole_images=any(getattr(b.target, "whole_images", False) for b in backbone.leaves()),
            name=options.dataset_name,
        )
        if options.train_dataset is None or options.crosses_domains:
            return request
        return replace(  # it is the training data too
            request,
            classes=options.classes or options.train_classes,
            options=self.settings.train_dataset | self.settings.dataset,
            name=options.dataset_name or options.train_dataset_name,
        )

    def training_request(self) -> DataRequest:
        """The same for `train_dataset`."""
        return replace(
            self.data_request(),
            dataset=self.options.train_dataset,
            classes=self.options.train_classes,
            options=self.settings.train_dataset,
            name=self.options.train_dataset_name,
        )

    def model(
        self,
        store: Store,
        rows: np.ndarray,
        train: Subset | None = None,
        earlier: Iterable[Model] = (),
    ) -> Model:
        """The checkpoint's, or a new one for these rows of a store and these training classes."""

        def some_images() -> Tensor:
            spread = rows[:: math.ceil(len(rows) / TRIAL_IMAGES)]
            return as_input(torch.from_numpy(store.read(spread)))

        return self._ready(self._built(store.input_shape, train, earlier), some_images)

    def finished(self) -> Checkpoint:
        """The checkpoint, with its model ready for images that are yet to come."""
        assert self.checkpoint
        model = self.checkpoint.model
        self._ready(model, lambda: torch.zeros(0, *model.context.image_shape))
        return self.checkpoint

    def _ready(self, model: Model, some_images: Callable[[], Tensor]) -> Model:
        model.to(self.device)
        precision = chosen_precision(model, self.options.precision, some_images, self.device)
        model.settings = model.settings.model_copy(update={"precision": precision})
        return model

    def _built(
        self, input_shape: tuple[int, ...], train: Subset | None, earlier: Iterable[Model]
    ) -> Model:
        if self.checkpoint:
            shape = self.checkpoint.model.context.image_shape
            if shape != input_shape:
                raise InputError(
                    f"The checkpoint takes inputs of the shape {list(shape)}, and these have "
                    f"{list(input_shape)}. Give it features like those that it trained on."
                )
            return self.checkpoint.model
        context = Context(input_shape, (), ())
        if train:
            classes, how = tuple(info.name for info in train.classes), train.dataset.augmentation
            context = Context(input_shape, classes, train.coarse_names, augmentation=how)
        method, seed = self.options.method or "", self.options.train_seed
        return Model(method, self.settings, context, seed, earlier)


def _own_size(backbone: PartSettings) -> int | None:
    """The image size that it was made for. Of joined ones, the first that has one."""
    for member in backbone.leaves():
        image_size = getattr(member.target, "image_size", None)
        if callable(image_size) and (size := image_size(**member.options)):
            return size
    return None
