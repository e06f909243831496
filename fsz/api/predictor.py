"""`fsz predict`: a model and a support set as a classifier."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.data.examples import Examples, read_examples
from fsz.data.queries import Queries
from fsz.data.reading.arrays import refuse_look_alike_types
from fsz.data.source import Reading
from fsz.errors import InputError, listed, require_within
from fsz.evaluate.bank import bank_for
from fsz.evaluate.embedding import Embedder
from fsz.evaluate.support import SupportSet
from fsz.model.loading import ModelLoader
from fsz.model.model import Model
from fsz.plugins.registry import Registry
from fsz.settings.request import MODEL_OPTIONS, RunOptions

_SCORES_PER_BLOCK = 1 << 24
_INPUT_BYTES_PER_BLOCK = 256 << 20


class Guess(NamedTuple):
    label: Any
    probability: float
    coarse: str | None


class Predictor:
    """`fsz.Classifier` without scikit-learn, whose import would slow every command."""

    def __init__(
        self,
        checkpoint: str | Path | None = None,
        method: str | None = None,
        backbone: Any = None,
        prototypes: Any = None,
        head: Any = None,
        set: Mapping[str, Any] | None = None,
        plugins: Sequence[str | Path] | None = None,
        image_size: int | None = None,
        device: str = "auto",
        classes: str | Path | None = None,
        balanced_queries: bool = False,
        precision: str | None = None,
    ) -> None:
        self.checkpoint, self.method, self.backbone = checkpoint, method, backbone
        self.prototypes, self.head, self.set, self.plugins = prototypes, head, set, plugins
        self.image_size, self.device, self.classes = image_size, device, classes
        self.balanced_queries, self.precision = balanced_queries, precision

    def fit(self, X: Any, y: Any = None, coarse: Sequence[str] | None = None) -> Self:
        """Take images and labels, or alone anything that serves as a dataset."""
        options = RunOptions.parse({name: getattr(self, name) for name in MODEL_OPTIONS})
        if options.checkpoint and options.image_size:
            raise InputError("A checkpoint takes images as it trained. Leave out --image-size.")
        registry = Registry(options.plugins or ())
        loader = ModelLoader.of(options, registry)
        request = loader.data_request()
        examples = read_examples(X, y, coarse, request, registry)
        model = loader.model(examples.store, examples.rows)
        _refuse_unready(model, loader, registry)

        inputs = _inputs(model, examples, loader.device)
        self._arrange(model, inputs, examples.labels, examples.parents, examples.reading)
        self.device_, self.preprocessing_ = loader.device, examples.preprocessing
        self._embedder = Embedder(model, loader.device)
        self._request = replace(request, preprocessing=examples.preprocessing)
        sample = examples.store.read(examples.rows[:: 1 + len(examples.rows) // 8])
        self._grey = bool((sample == sample[..., :1]).all())
        return self

    def partial_fit(
        self, X: Any, y: Any = None, coarse: Sequence[str] | None = None, classes: Any = None
    ) -> Self:
        """Add images, of known classes or new ones. Nothing trains or is embedded again.

        `classes`, which scikit-learn's callers pass, only limits the labels that `y` may hold.
        """
        if classes is not None and y is not None and not np.isin(y, classes).all():
            raise InputError(
                f"These labels are not in `classes`: {listed(np.setdiff1d(y, classes))}."
            )
        if not hasattr(self, "model_"):
            return self.fit(X, y, coarse)
        examples = read_examples(X, y, coarse, self._request, Registry(self.plugins or ()))
        added = examples.store.input_shape
        if added != (shape := self.model_.context.image_shape):
            raise InputError(f"The model takes {shape[0]} features, not {added[0]}.")
        self.preprocessing_ = examples.preprocessing  # the first deep images set their scale
        self._request = replace(self._request, preprocessing=examples.preprocessing)
        inputs = torch.cat([self._inputs, _inputs(self.model_, examples, self.device_)])
        labels, parents = self._labels + examples.labels, self._parents + examples.parents
        self._arrange(self.model_, inputs, labels, parents, examples.reading)
        return self

    @property
    def n_features_in_(self) -> int:
        """The length of a vector, or the number of values in an image as the model takes it."""
        return math.prod(self.model_.context.image_shape)

    def queries(self, X: Any) -> Queries:
        """`X` as the predictions take it. Afterwards it has the images' `names`, in order."""
        self._require_fitted()
        if isinstance(X, Queries):
            return X
        shape, options = self.model_.context.image_shape, self._request.reading_options()
        return Queries(X, self.preprocessing_, shape, options, self._grey)

    def predict(self, X: Any) -> np.ndarray:
        best = torch.cat([logits.argmax(1) for logits in self._logits(X)])
        return self.classes_[best.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, classes]`, in the order of `classes_`."""
        return torch.cat([logits.softmax(1) for logits in self._logits(X)]).numpy()

    def top_k(self, X: Any, k: int = 3) -> list[list[Guess]]:
        """For each image, the k most probable classes, best first."""
        self._require_fitted()
        require_within("k", k, 1, np.inf)
        guesses, names = [], self.classes_.tolist()
        for logits in self._logits(X):
            best = logits.topk(min(k, len(names))).indices
            probabilities = logits.softmax(1).gather(1, best)
            for ways, values in zip(best.tolist(), probabilities.tolist(), strict=True):
                pairs = zip(ways, values, strict=True)
                guesses.append([Guess(names[way], p, self.coarse_[way]) for way, p in pairs])
        return guesses

    def _require_fitted(self) -> None:
        assert hasattr(self, "model_")

    def _arrange(
        self, model: Model, inputs: Tensor, labels: list[Any], parents: list[Any], reading: Reading
    ) -> None:
        """Nothing changes unless all goes well."""
        classes, ways = _numbered(labels)
        parent_of: dict[int, str] = {}
        for way, parent in zip(ways.tolist(), parents, strict=True):
            if parent is not None and parent_of.setdefault(way, parent) != parent:
                both = listed([parent_of[way], parent])
                raise InputError(f"The class '{classes[way]}' has two parents: {both}.")
        coarse = [parent_of.get(way) for way in range(len(classes))]
        self.support_ = SupportSet(model, inputs, ways, coarse)
        self.model_, self.classes_, self.coarse_ = model, classes, coarse
        self._inputs, self._labels, self._parents = inputs, labels, parents
        self.notes_, self.left_out_ = reading.remarks() + model.notes(coarse), reading.left_out
        for note in self.notes_:
            progress.say(note)

    def _logits(self, X: Any) -> Iterator[Tensor]:
        """In blocks, so that memory does not follow the number of queries."""
        queries = self.queries(X)
        model = self.model_
        self._refuse_queries(len(queries))
        size = self._embedder.batch_size
        convert = self._embedder if model.embeds_once else self._embedder.inputs
        block = min(
            _SCORES_PER_BLOCK // len(self.classes_),
            _INPUT_BYTES_PER_BLOCK // self._inputs[0].nbytes,
        )
        waiting: list[Tensor] = []
        with progress.track("Classifying", len(queries)) as advance:
            for rows in queries.batches(size):
                waiting.append(convert(rows))
                advance(len(rows))
                if len(waiting) * size >= block and not model.transductive:
                    yield self.support_.logits(torch.cat(waiting))
                    waiting = []
        if waiting:
            yield self.support_.logits(torch.cat(waiting))
        self.queries_left_out_ = queries.reading.left_out
        for remark in queries.reading.remarks():
            progress.say(remark)

    def _refuse_queries(self, count: int) -> None:
        model, classes = self.model_, len(self.classes_)
        if classes < 2:
            raise InputError(
                f"The support set has one class, '{self.classes_[0]}', so every image would "
                "get it. Add examples of another class."
            )
        if model.transductive and count == 1:
            raise InputError(
                f"{model.method} is transductive: it compares the images with each other, which "
                "one image does not allow. Pass them all at once, or use an inductive method."
            )
        if not model.declaring("assumes_balance"):
            return
        if not self.balanced_queries:
            raise InputError(
                f"{model.method} assumes about as many images of each class in a call, and is "
                "mostly wrong otherwise. If yours are so, pass --balanced-queries "
                "(balanced_queries=True in Python). If not, use an inductive method."
            )
        if count < classes:
            raise InputError(
                f"{count} images cannot be balanced over {classes} classes. Pass them all at once, "
                "or use an inductive method."
            )


def _numbered(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The sorted classes, each of its own type, and each label's place among them."""
    refuse_look_alike_types(labels)
    distinct = set(labels)
    numbers = sorted(label for label in distinct if isinstance(label, int | float))
    others = sorted(distinct.difference(numbers), key=str)
    classes = np.array(numbers + others, object if numbers and others else None)
    ways = {label: way for way, label in enumerate(numbers + others)}
    return classes, np.array([ways[label] for label in labels])


def _inputs(model: Model, examples: Examples, device: torch.device) -> Tensor:
    """Their features, or the images themselves if the model adapts its backbone."""
    bank = bank_for(model, examples.store, examples.rows, device, cached=examples.on_disk)
    return bank.gather(np.arange(len(examples.rows)))


def _refuse_unready(model: Model, loader: ModelLoader, registry: Registry) -> None:
    if model.head.fixed_classes:
        raise InputError(f"The head of {model.method} knows only its training classes.")
    if untrained := model.untrained(loader.checkpoint.history.trained if loader.checkpoint else ()):
        raise InputError(
            f"The {' and the '.join(untrained)} of {model.method} never trained, so its "
            "predictions would be noise. Pass the --checkpoint of a trained run, or a model with "
            f"nothing to train: {registry.ready_model()}."
        )
