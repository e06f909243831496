"""A finished model on disk, with all that is needed to use it and to keep it off seen data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from fsz.data.dataset import Subset
from fsz.data.images import Preprocessing
from fsz.engine.model import Model
from fsz.engine.recipe import Recipe, resolve_settings
from fsz.engine.tensors import DamagedFileError, below, load_tensors, prefixed, save_tensors
from fsz.errors import InputError, listed
from fsz.parts import Context
from fsz.registry import Registry
from fsz.results.result import FORMAT_VERSION, StageRecord
from fsz.results.store import MODEL, load_result, require_known_format


class History(BaseModel):
    """How a model came to be."""

    format_version: int = FORMAT_VERSION
    method: str
    label: str
    recipe_key: str
    budget: str
    train_seed: int
    protocol: str
    config: dict[str, Any]
    context: Context
    preprocessing: Preprocessing | None
    origin: str
    published: bool
    train_classes: list[str]
    """Those that it learnt from. Empty if it never trained."""
    val_classes: list[str]
    """Those that chose its weights."""
    trained: list[str]
    stages: list[StageRecord]

    def stage_settings(self) -> dict[str, Any]:
        """The part of `config` that is about training."""
        prefixes = {"stages", *self.config["stages"]}
        return {key: v for key, v in self.config.items() if key.partition(".")[0] in prefixes}


@dataclass(frozen=True)
class Checkpoint:
    history: History
    weights: Mapping[str, Tensor]
    seen_images: np.ndarray
    """The digests of its training images."""

    def save(self, directory: Path) -> None:
        seen = {"images": torch.from_numpy(self.seen_images.view(np.int64))}
        tensors = prefixed(model=self.weights, seen=seen)
        save_tensors(directory / MODEL, tensors, self.history.model_dump())

    @classmethod
    def load(cls, directory: Path) -> "Checkpoint":
        path = load_result(directory).directory / MODEL
        try:
            tensors, header = load_tensors(path)
        except DamagedFileError as error:
            raise InputError(f"{error} Restore it, or train again into another --out.") from None
        require_known_format(header.get("format_version"), path)
        seen = tensors["seen/images"].numpy().view(np.uint64)
        return cls(History(**header), below(tensors, "model"), seen)

    def recipe(self, registry: Registry, overrides: Mapping[str, Any]) -> Recipe:
        """Its parts, without the stages: their learners need not be installed."""
        spent = self.history.stage_settings()
        settings = {key: v for key, v in self.history.config.items() if key not in spent}
        former = {
            f"{part.key}.{option}": value
            for part in resolve_settings(registry, self.history.method, settings, overrides).parts
            if part.registered and settings.get(part.key, part.name) == part.name
            for option, value in getattr(part.target, "former_defaults", {}).items()
        }
        return resolve_settings(registry, self.history.method, former | settings, overrides)

    def model(self, recipe: Recipe, image_shape: tuple[int, ...] | None = None) -> Model:
        context = self.history.context
        shape = image_shape or context.image_shape
        model = Model(recipe, replace(context, image_shape=shape, restoring=True))
        if lacking := model.state_dict().keys() - model.inherit(dict(self.weights)):
            raise InputError(
                f"The checkpoint has no weights that fit {listed(sorted(lacking), 3)}, so that "
                "part would be untrained. Keep the parts and the image size that it trained with."
            )
        return model

    def refuse_seen(self, subset: Subset, supervised: bool) -> None:
        """Refuse to evaluate on what the model learnt from, or was chosen on."""
        history, dataset = self.history, subset.dataset
        same_origin = history.origin == dataset.origin
        # Benchmarks stay as published, with the odd image that two of their classes share.
        trusted = same_origin and history.published and dataset.published
        seen = np.isin(subset.contents, self.seen_images)
        if supervised and history.protocol == "supervised":
            if seen.any() and not trusted:
                raise InputError(
                    f"The checkpoint trained on {seen.sum()} of these images. Evaluate it on the "
                    "image split that it trained with."
                )
            return
        names = {*history.train_classes, *(history.val_classes if subset.name != "val" else ())}
        clash = {info.upright for info in subset.classes} & names if same_origin else set()
        if not trusted:
            clash |= {subset.classes[label].upright for label in np.unique(subset.labels[seen])}
        if clash:
            raise InputError(
                f"The checkpoint was trained or selected on {len(clash)} of the classes in the "
                f"{subset.name} split of {dataset.name}: {listed(sorted(clash), 4)}. Evaluate it "
                "on classes that it has not seen."
            )
