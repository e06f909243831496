"""A finished model, with all that is needed to use it and to keep it off data that it has seen."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from fsz.data.dataset import Dataset
from fsz.data.features import Rescaling
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.errors import InputError, listed
from fsz.model.identity import settings_digest
from fsz.model.model import Model
from fsz.model.parts import Context
from fsz.model.recipe import restored_settings
from fsz.plugins.registry import Registry
from fsz.results.migrations import migrated_history
from fsz.results.result import FORMAT_VERSION, StageRecord, Tuned
from fsz.results.store import MODEL, holds_a_classifier, load_result, require_known_format
from fsz.runtime.tensors import DamagedFileError, below, load_tensors, prefixed, tensor_bytes
from fsz.settings.records import Settings
from fsz.settings.request import RunOptions
from fsz.settings.tables import Table


class History(BaseModel):
    """How a model came to be."""

    format_version: int = FORMAT_VERSION
    method: str
    label: str
    recipe_key: str
    budget: str
    schedule_of: str | None = None
    train_seed: int
    tuned: Tuned | None = None
    dataset: str | None = None
    """The name of the one that it learnt from. Read `trained_on`."""
    data_key: str | None = None
    protocol: str
    holds_out: Literal["classes", "images"]
    settings: Settings
    context: Context
    preprocessing: Preprocessing | Rescaling
    origin: str
    published: bool
    train_classes: list[str]
    """Those that it learnt from. Empty if it never trained."""
    val_classes: list[str]
    """Those that chose its weights."""
    trained: list[str]
    """The names of the weights that learnt."""
    stages: list[StageRecord]
    parents: list[str | None] = []
    """The coarse class of each of `context.classes`, if its head scores those."""
    above: dict[str, tuple[str, ...]] = {}
    """The ancestors of those coarse classes."""

    def trained_on(self, tested: Dataset) -> str | None:
        """The name of what it learnt from, which is that of `tested` only if it is that data."""
        if not self.train_classes:
            return None
        if self.data_key == tested.digest:
            return tested.name
        name = self.dataset or self.origin  # all that an earlier release stored
        return f"another {name}" if self.data_key and name == tested.name else name


@dataclass(frozen=True)
class Checkpoint:
    history: History
    model: Model
    train_images: np.ndarray
    val_images: np.ndarray
    """The digests of the images that it learnt from, and of those that chose its weights."""

    @classmethod
    def untrained(cls, model: Model, preprocessing: Preprocessing | Rescaling) -> Self:
        """For a model that is used as it came."""
        history = History(
            method=model.method,
            label=model.method,
            recipe_key=settings_digest(model.settings) or "",
            budget="quick",
            train_seed=0,
            protocol="",
            holds_out="classes",
            settings=model.settings.model_copy(update={"dataset": {}, "stages": {}}),
            context=model.context,
            preprocessing=preprocessing,
            origin="",
            published=False,
            train_classes=[],
            val_classes=[],
            trained=[],
            stages=[],
        )
        return cls(history, model, np.zeros(0, np.uint64), np.zeros(0, np.uint64))

    def up_to_date(self) -> Self:
        """With the options that its model has now, which may have been overridden."""
        kept = {"stages": self.history.settings.stages, "dataset": {}, "protocol": {}}
        settings = self.model.settings.model_copy(update=kept)
        return replace(self, history=self.history.model_copy(update={"settings": settings}))

    def to_bytes(self) -> bytes:
        return tensor_bytes(*self.contents())

    def contents(self) -> tuple[dict[str, Tensor], Any]:
        """Its file's tensors and header."""
        digests = {"images": self.train_images, "val_images": self.val_images}
        seen = {name: torch.from_numpy(array.view(np.int64)) for name, array in digests.items()}
        tensors = prefixed(model=self.model.state_dict(), seen=seen)
        return tensors, self.history.model_dump(mode="json")

    @classmethod
    def open(
        cls, directory: Path, registry: Registry, options: RunOptions, added: Table | None = None
    ) -> Self:
        """The model of a run or of a saved classifier, with what `options` change in it.

        `added` is as `method_settings` takes it.
        """
        saved = holds_a_classifier(directory)
        path = (directory.expanduser() if saved else load_result(directory).directory) / MODEL
        try:
            tensors, header = load_tensors(path)
        except DamagedFileError as error:
            raise InputError(f"{error} Restore it, or repeat the command that made it.") from None
        require_known_format(header.get("format_version"), path)
        history = History(**migrated_history(header))
        if options.method not in (None, history.method):
            raise InputError(
                f"The checkpoint holds {history.method}, not {options.method}. Leave out --method."
            )
        model = _restored(history, below(tensors, "model"), registry, options, added)
        seen = {name: t.numpy().view(np.uint64) for name, t in below(tensors, "seen").items()}
        return cls(history, model, seen["images"], seen.get("val_images", seen["images"][:0]))


def _restored(
    history: History,
    weights: dict[str, Any],
    registry: Registry,
    options: RunOptions,
    added: Table | None,
) -> Model:
    settings = restored_settings(registry, history.settings, options.overrides, added)
    context = replace(history.context, restoring=True)
    if options.image_size and isinstance(history.preprocessing, Preprocessing):
        side = options.image_size
        context = replace(context, image_shape=(history.preprocessing.channels, side, side))
    model = Model(history.method, settings, context)
    if lacking := model.state_dict().keys() - model.inherit(weights):
        raise InputError(
            f"The checkpoint has no weights that fit {listed(sorted(lacking), 3)}, so that part "
            "would be untrained. Keep the parts and the image size that it trained with."
        )
    return model
