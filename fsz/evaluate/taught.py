"""A model and what it was shown. It stays as it is: adding or removing images makes another."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsz.data.phrases import phrase_of
from fsz.data.reading.arrays import refuse_look_alike_types
from fsz.data.taxonomy import Parent, Taxonomy, reconciled, with_ancestors
from fsz.errors import InputError, listed
from fsz.evaluate.calibration import Calibration, calibrate
from fsz.evaluate.held_out import HeldOut, held_out_photos
from fsz.evaluate.names import name_features
from fsz.evaluate.support import SupportSet
from fsz.model.checkpoint import Checkpoint
from fsz.runtime.device import upload


@dataclass(frozen=True)
class Shown:
    """Labelled images, with an entry for each in every field."""

    inputs: Tensor
    """Their features, or the images themselves if the model adapts its backbone."""
    labels: list[Any]
    parents: list[Parent]
    paths: list[str]
    contents: np.ndarray
    photos: np.ndarray
    """Digests, which copies share, and which all versions of a photo share."""

    def __len__(self) -> int:
        return len(self.labels)

    def where(self, kept: np.ndarray) -> Self:
        places = np.flatnonzero(kept)

        def chosen(values: Any) -> Any:
            if isinstance(values, list):
                return [values[place] for place in places]
            return values[upload(places, values.device) if isinstance(values, Tensor) else places]

        return type(self)(*(chosen(getattr(self, field.name)) for field in fields(self)))

    def __add__(self, other: "Shown") -> "Shown":
        return Shown(
            inputs=torch.cat([self.inputs, other.inputs]),
            labels=self.labels + other.labels,
            parents=self.parents + other.parents,
            paths=self.paths + other.paths,
            contents=np.concatenate([self.contents, other.contents]),
            photos=np.concatenate([self.photos, other.photos]),
        )


class Taught:
    def __init__(
        self,
        checkpoint: Checkpoint,
        shown: Shown,
        texts: Mapping[Any, str],
        known_names: Mapping[str, Tensor],
        weights: dict[str, Tensor] | None = None,
    ) -> None:
        """`texts` replace labels as the classes' names, and `known_names` has some texts' features.

        `weights` are the head's for these images, if they were kept.
        """
        self.checkpoint, self.model, self.shown = checkpoint, checkpoint.model, shown
        fixed = self.model.head.fixed_classes
        self.classes, ways = (self._among_its_own if fixed else _numbered)(shown.labels)
        self.labels = labels = self.classes.tolist()
        parents, history = _parents(labels, ways, shown.parents), checkpoint.history
        if fixed and history.parents:
            parents = with_ancestors(history.parents, history.above)
        self.taxonomy = Taxonomy(parents)
        self.texts = {label: texts[label] for label in labels if label in texts}
        phrases = [self.texts.get(label) or phrase_of(label) for label in labels]
        self.names = self._names(phrases, known_names)
        names = torch.stack([self.names[phrase] for phrase in phrases]) if self.names else None
        self.support = SupportSet(self.model, shown.inputs, ways, self.taxonomy, names, weights)

    def _among_its_own(self, labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
        own = self.model.context.classes
        ways = {name: way for way, name in enumerate(own)}
        if new := sorted({str(label) for label in labels} - ways.keys()):
            raise InputError(
                f"The head of {self.model.method} knows only its training classes, and not "
                f"{listed(new, 4)}. Pass --head euclidean to go by the support images."
            )
        return np.array(own), np.array([ways[str(label)] for label in labels], np.int64)

    def _names(self, phrases: list[str], known: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if not self.model.uses_names:
            return {}
        if new := sorted(set(phrases) - known.keys()):
            features: Any = name_features(self.model, new, self.shown.inputs.device)
            known = {**known, **dict(zip(new, features, strict=True))}
        return {phrase: known[phrase] for phrase in phrases}

    @cached_property
    def held_out(self) -> HeldOut | None:
        """Without the images that the model trained on, which it would know too well."""
        if not (self.model.judges_alone and len(self.classes) > 1):
            return None
        learnt = np.isin(self.shown.contents, self.checkpoint.train_images)
        askable = ~np.isin(self.shown.photos, self.shown.photos[learnt])
        return held_out_photos(self.support, self.shown.photos, askable)

    @cached_property
    def calibration(self) -> Calibration:
        if not (self.model.judges_alone and len(self.classes) > 1):
            return Calibration()
        return calibrate(self.support, self.held_out)


def _numbered(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, each of its own type, and each label's place among them."""
    refuse_look_alike_types(labels)
    distinct = set(labels)
    numbers = sorted(label for label in distinct if isinstance(label, int | float))
    others = sorted(distinct.difference(numbers), key=str)
    classes = np.array(numbers + others, object if numbers and others else None)
    ways = {label: way for way, label in enumerate(numbers + others)}
    return classes, np.array([ways[label] for label in labels])


def _parents(classes: list[Any], ways: np.ndarray, parents: list[Parent]) -> list[Parent]:
    """For each class. An image without a parent says nothing against the others'."""
    usual, parent_of = reconciled(parents), dict[int, Parent]()
    for way, given in dict.fromkeys(zip(ways.tolist(), parents, strict=True)):
        parent = usual[given]
        if parent.coarse is not None and parent_of.setdefault(way, parent) != parent:
            both = listed([parent_of[way].coarse, parent.coarse])
            raise InputError(f"The class '{classes[way]}' has two parents: {both}.")
    return [parent_of.get(way, Parent()) for way in range(len(classes))]
