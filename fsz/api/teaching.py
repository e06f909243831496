"""From options and labelled images to a taught model, and on to one with more images or fewer."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from fsz.api import saved
from fsz.data.assembly import Part
from fsz.data.examples import Examples, read_examples
from fsz.data.features import Features, holds_vectors
from fsz.data.loading import DataRequest
from fsz.data.phrases import phrase_of
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.reading.class_table import read_class_table
from fsz.data.reading.names import looks
from fsz.data.reading.objects import is_pair
from fsz.errors import InputError, listed, unknown
from fsz.evaluate.bank import bank_for
from fsz.evaluate.taught import Shown, Taught
from fsz.model.checkpoint import Checkpoint
from fsz.model.loading import ModelLoader
from fsz.plugins.registry import Registry
from fsz.settings.request import RunOptions
from fsz.settings.tables import Table, as_table

_FOR_ANY_IMAGE = ("skip_unreadable", "versions")
"""The reading options that a saved classifier keeps. Others describe one folder's layout."""


@dataclass(frozen=True)
class Teacher:
    """A model, and how it reads images."""

    checkpoint: Checkpoint
    device: torch.device
    request: DataRequest
    inputs: saved.Inputs

    @classmethod
    def first(cls, options: RunOptions, X: Any, y: Any, coarse: Any) -> tuple[Self, Examples]:
        """The examples come first, since they decide the model's shapes."""
        registry = Registry(options.plugins or ())
        if not (options.checkpoint or options.method):
            options = replace(options, method=registry.default("method_for_fit"))
        if not options.checkpoint and "backbone" not in options.overrides and _are_vectors(X, y):
            options = replace(options, backbone=registry.default("backbone_for_features"))
        loader = _loader(options, registry, as_table(registry.default("wrapper_for_fit")))
        request = loader.data_request()
        examples = read_examples(X, y, coarse, request, registry)
        model = loader.model(examples.store, examples.rows)
        checkpoint = loader.checkpoint or Checkpoint.untrained(model, examples.preprocessing)
        _refuse_unready(checkpoint, registry)
        sample = examples.store.read(examples.rows[:: 1 + len(examples.rows) // 8])
        inputs = saved.Inputs(
            preprocessing=examples.preprocessing,
            options={name: v for name, v in request.options.items() if name in _FOR_ANY_IMAGE},
            grey=bool((sample == sample[..., :1]).all()),
        )
        return cls(checkpoint, loader.device, request, inputs), examples

    @classmethod
    def stored(cls, options: RunOptions) -> tuple[Self, Taught]:
        """The saved classifier that `options` name as their checkpoint."""
        loader = _loader(options, Registry(options.plugins or ()))
        assert options.checkpoint
        checkpoint, request = loader.finished(), loader.data_request()
        taught, inputs = saved.load(options.checkpoint.expanduser(), checkpoint, loader.device)
        request = replace(request, options={**inputs.options, **request.options})
        return cls(checkpoint, loader.device, request, inputs), taught

    @classmethod
    def of_own_classes(cls, options: RunOptions) -> tuple[Self, Taught] | None:
        """None unless the checkpoint's head scores its training classes."""
        registry = Registry(options.plugins or ())
        loader = _loader(options, registry)
        checkpoint = loader.finished()
        model, history = checkpoint.model, checkpoint.history
        if not model.head.fixed_classes or (model.wrappers and not history.parents):
            return None
        _refuse_unready(checkpoint, registry)
        inputs = saved.Inputs(preprocessing=history.preprocessing, options={}, grey=False)
        no_features = torch.zeros(0, *model.feature_shape, device=loader.device)
        nothing = Shown(no_features, [], [], [], np.zeros(0, np.uint64), np.zeros(0, np.uint64))
        teacher = cls(checkpoint, loader.device, loader.data_request(), inputs)
        return teacher, Taught(checkpoint, nothing, {}, {})

    def further(self, X: Any, y: Any, coarse: Any, part: Part = "more") -> tuple[Self, Examples]:
        """More examples, or test images, read as the first were."""
        request = replace(self.request, preprocessing=self.inputs.preprocessing, part=part)
        if part == "test" or y is not None:
            request = replace(request, classes=None)
        examples = read_examples(X, y, coarse, request, Registry())
        shape, added = self.checkpoint.model.context.image_shape, examples.store.input_shape
        if added != shape:
            raise InputError(f"The model takes {shape[0]} features, not {added[0]}.")
        # The first deep images set their scale.
        inputs = self.inputs.model_copy(update={"preprocessing": examples.preprocessing})
        return replace(self, inputs=inputs), examples

    def shown(self, examples: Examples) -> Shown:
        model, rows = self.checkpoint.model, examples.rows
        bank = bank_for(model, examples.store, rows, self.device, cached=examples.on_disk)
        inputs = bank.whole(len(rows))
        labels, parents = examples.labels, examples.parents
        return Shown(inputs, labels, parents, examples.paths, examples.contents, examples.photos)

    def teach(
        self, examples: Examples | None, names: Mapping[Any, str], earlier: Taught | None
    ) -> Taught:
        """With `examples`, or the `earlier` images, or both."""
        known = {*(examples.labels if examples else ()), *(earlier.shown.labels if earlier else ())}
        if strange := [label for label in names if label not in known]:
            raise InputError(f"`names` has labels that no image has: {listed(strange)}.")
        texts = {label: phrase_of(name) for label, name in names.items()}
        if earlier is None:
            assert examples
            return Taught(self.checkpoint, self.shown(examples), examples.texts | texts, {})
        shown = self._added(earlier.shown, examples) if examples else earlier.shown
        texts = earlier.texts | self._texts_in_the_table(known) | texts
        return Taught(self.checkpoint, shown, texts, earlier.names)

    def _added(self, shown: Shown, examples: Examples) -> Shown:
        if examples.folder and not self.request.options.get("case_sensitive"):
            _refuse_respelt(shown.labels, examples.labels)
        if isinstance(examples.preprocessing, Preprocessing):
            shown = shown.where(~np.isin(shown.contents, examples.contents))
        return shown + self.shown(examples)

    def _texts_in_the_table(self, labels: set[Any]) -> dict[Any, str]:
        if not self.request.classes:
            return {}
        by_name = {str(label): label for label in labels}
        table = read_class_table(Path(self.request.classes).expanduser(), list(by_name), True)
        return {by_name[n]: about.text for n, about in table.items() if about.text and n in by_name}


def without(taught: Taught, unwanted: Sequence[Any]) -> Taught:
    """Each of `unwanted` is a class, or else the path of a photo or of a folder of them."""
    shown = taught.shown
    labels = np.array([str(label) for label in shown.labels])
    paths = [Path(os.path.normpath(Path(path).absolute())) for path in shown.paths]
    gone = np.zeros(len(shown), bool)
    for each in unwanted:
        found = labels == str(each)
        if not found.any():
            place = Path(os.path.normpath(Path(str(each)).expanduser().absolute()))
            found = np.array([path.is_relative_to(place) for path in paths], bool)
        if not (found.any() and str(each)):
            raise unknown("class or photo", str(each), {*labels.tolist(), *shown.paths})
        gone |= found
    if gone.all():
        raise InputError("That would remove every photo. Fit a new classifier instead.")
    return Taught(taught.checkpoint, shown.where(~gone), taught.texts, taught.names)


def _loader(options: RunOptions, registry: Registry, added: Table | None = None) -> ModelLoader:
    if options.checkpoint and options.image_size:
        raise InputError("A checkpoint takes images as it trained. Leave out --image-size.")
    return ModelLoader.of(options, registry, added)


def _are_vectors(X: Any, y: Any) -> bool:
    return isinstance(X, Features) or holds_vectors(X[0] if y is None and is_pair(X) else X)


def _refuse_respelt(known: list[Any], added: list[Any]) -> None:
    spellings = {looks(label): label for label in set(known) if isinstance(label, str)}
    for label in sorted({label for label in added if isinstance(label, str)} - set(known)):
        if other := spellings.get(looks(label)):
            raise InputError(
                f"The new class '{label}' differs from '{other}' only in a detail. Spell them "
                "alike, or pass --set dataset.case_sensitive=true if they are two classes."
            )


def _refuse_unready(checkpoint: Checkpoint, registry: Registry) -> None:
    model = checkpoint.model
    if untrained := model.untrained(checkpoint.history.trained):
        raise InputError(
            f"The {' and the '.join(untrained)} of {model.method} never trained, so its "
            "predictions would be noise. Pass the --checkpoint of a trained run, or a model with "
            f"nothing to train: {registry.ready_model()}."
        )
