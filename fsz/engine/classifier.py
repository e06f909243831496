"""A model and a support set as a classifier, with scikit-learn's conventions."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from fsz import progress
from fsz.data.classes import group_classes, require_all_or_none
from fsz.data.images import Preprocessing, decode_all, enlarge
from fsz.data.memory import as_picture, as_vectors
from fsz.data.source import Sample
from fsz.data.store import Index
from fsz.data.user import UserFiles
from fsz.engine.bank import as_input
from fsz.engine.device import choose_device, images_per_batch, inference, upload
from fsz.engine.model import Model
from fsz.engine.plan import own_image_size, resolve
from fsz.engine.support import SupportSet
from fsz.engine.tally import require_finite
from fsz.errors import InputError, listed, require_at_least
from fsz.parts import Context
from fsz.registry import Registry
from fsz.request import RunOptions

_DEFAULT_SIZE = 84
_SCORES_PER_BLOCK = 1 << 24
_INPUT_BYTES_PER_BLOCK = 256 << 20


class Guess(NamedTuple):
    label: Any
    probability: float
    coarse: str | None


class Classifier(ClassifierMixin, BaseEstimator):
    """Give a finished run as `checkpoint`, or a `method` with nothing to train and a `backbone`.

    An image is a path, a PIL image, an array `[H, W, C]` or a tensor `[C, H, W]`. With a model
    of precomputed features, `X` is an array `[N, D]`.
    """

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
    ) -> None:
        self.checkpoint, self.method, self.backbone = checkpoint, method, backbone
        self.prototypes, self.head, self.set, self.plugins = prototypes, head, set, plugins
        self.image_size, self.device = image_size, device

    def fit(self, X: Any, y: Any = None, coarse: Sequence[str] | None = None) -> Self:
        """Take images and labels, or alone the path of class folders, a zip or a CSV."""
        if hasattr(self, "model_"):
            del self.model_
        return self.partial_fit(X, y, coarse)

    def partial_fit(self, X: Any, y: Any = None, coarse: Sequence[str] | None = None) -> Self:
        """Add images, of known classes or new ones. Nothing trains or is embedded again."""
        if y is None and not isinstance(X, str | Path):
            raise InputError("Pass labels with the images, or the path of class folders alone.")
        if y is not None and not len(X) == len(y) == len(y if coarse is None else coarse):
            raise InputError(f"There are {len(X)} images, and another number of labels.")
        if fresh := not hasattr(self, "model_"):
            self._load_model(X)
        try:
            rows, labels, parents = self._examples(X, y, coarse)
            if not fresh:
                rows, labels = torch.cat([self._rows, rows]), self._labels + labels
                parents = self._parents + parents
            self._arrange(rows, labels, parents)
        except BaseException:
            if fresh:
                del self.model_
            raise
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, classes]`, in the order of `classes_`."""
        return np.concatenate([block.cpu().numpy() for block in self._probabilities(X)])

    def predict(self, X: Any) -> np.ndarray:
        best = torch.cat([block.argmax(1) for block in self._probabilities(X)])
        return self.classes_[best.cpu().numpy()]

    def top_k(self, X: Any, k: int = 3) -> list[list[Guess]]:
        """For each image, the k most probable classes, best first."""
        require_at_least(1, k=k)
        guesses, names = [], None
        for block in self._probabilities(X):
            names = names or self.classes_.tolist()
            values, ways = (part.tolist() for part in block.topk(min(k, len(names))))
            for row in zip(ways, values, strict=True):
                guesses.append(
                    [Guess(names[w], p, self.coarse_[w]) for w, p in zip(*row, strict=True)]
                )
        return guesses

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _load_model(self, X: Any) -> None:
        options = RunOptions.parse(self.get_params(deep=False))
        recipe, checkpoint = resolve(Registry(options.plugins or ()), options)
        self.device_ = choose_device(options.device)
        if checkpoint:
            if options.image_size:
                raise InputError("A checkpoint takes images as it trained. Leave out --image-size.")
            how, model = checkpoint.history.preprocessing, checkpoint.model(recipe)
        elif getattr(X, "ndim", 0) == 2:
            how, model = None, Model(recipe, Context(tuple(X.shape[1:]), (), ()))
        else:
            how = Preprocessing(options.image_size or own_image_size(recipe) or _DEFAULT_SIZE)
            model = Model(recipe, Context((how.channels, how.size, how.size), (), ()))
        if model.head.fixed_classes:
            raise InputError(f"The head of {recipe.method} knows only its training classes.")
        if untrained := model.untrained(checkpoint.history.trained if checkpoint else ()):
            raise InputError(
                f"The {' and the '.join(untrained)} of {recipe.method} never trained, so its "
                "predictions would be noise. Pass the --checkpoint of a trained run, or protonet "
                "with a pretrained --backbone such as timm/resnet18.a1_in1k."
            )
        self.preprocessing_, self.model_ = how, model.to(self.device_)

    def _examples(self, X: Any, y: Any, coarse: Any) -> tuple[Tensor, list[Any], list[Any]]:
        if y is not None:
            labels = [label.item() if hasattr(label, "item") else label for label in y]
            parents = [None] * len(labels) if coarse is None else [str(name) for name in coarse]
            return torch.cat(list(self._inputs(X))), labels, parents
        if not (path := Path(X).expanduser()).exists():
            raise InputError(f"There is no support set at '{X}'.")
        index, notes = Index([], [], [], [], []), list[str]()
        rows = torch.cat(list(self._inputs(UserFiles(path.resolve()).samples(), index)))
        classes = group_classes(index, drop_copies=True, notes=notes)
        require_all_or_none(classes)
        for note in notes:
            progress.say(note)
        owners = [found for found in classes for _ in found.rows]
        kept = rows[[row for found in classes for row in found.rows]]
        return kept, [found.name for found in owners], [found.coarse for found in owners]

    def _arrange(self, rows: Tensor, labels: list[Any], parents: list[Any]) -> None:
        classes, ways = np.unique(labels, return_inverse=True)
        coarse: dict[int, str] = {}
        for way, parent in zip(ways.tolist(), parents, strict=True):
            if parent is not None and coarse.setdefault(way, parent) != parent:
                raise InputError(
                    f"The class '{classes[way]}' has two parents: {listed([coarse[way], parent])}."
                )
        self._rows, self._labels, self._parents = rows, labels, parents
        self.classes_, self.coarse_ = classes, [coarse.get(way) for way in range(len(classes))]
        self.support_ = SupportSet(self.model_, rows, ways, self.coarse_)

    def _inputs(self, X: Any, index: Index | None = None) -> Iterator[Tensor]:
        """Batches of features, or of images if the model adapts its backbone."""
        if isinstance(X, str | Path) or not len(X):
            raise InputError("Pass a list of at least one image.")
        model, how = self.model_, self.preprocessing_
        size = images_per_batch(model.context.image_shape, self.device_)
        with progress.track("Embedding", len(X)) as advance:
            for rows in _pixels(X, how, size, index) if how else _vectors(X, model, size):
                with inference(self.device_):
                    inputs = as_input(upload(rows, self.device_))
                    inputs = model.embed(inputs) if model.embeds_once else inputs
                advance(len(rows))
                yield inputs

    def _probabilities(self, X: Any) -> Iterator[Tensor]:
        check_is_fitted(self)
        most = min(
            _SCORES_PER_BLOCK // len(self.classes_), _INPUT_BYTES_PER_BLOCK // self._rows[0].nbytes
        )
        if self.model_.transductive and not isinstance(X, str | Path) and len(X) == 1:
            raise InputError(
                f"{self.model_.recipe.method} is transductive: it compares the images with each "
                "other, which one image does not allow. Pass them all at once, or use protonet."
            )
        waiting: list[Tensor] = []
        count = seen = 0
        for inputs in self._inputs(X):
            waiting.append(inputs)
            count, seen = count + len(inputs), seen + len(inputs)
            if seen == len(X) or (count >= most and not self.model_.transductive):
                with inference(self.device_):
                    block = self.support_.logits(torch.cat(waiting)).softmax(1)
                require_finite(block.sum(1).cpu().numpy())
                waiting, count = [], 0
                yield block


def _pixels(X: Any, how: Preprocessing, size: int, index: Index | None) -> Iterator[np.ndarray]:
    def sample(place: int, image: Any) -> Sample:
        if isinstance(image, Sample):
            return image
        if isinstance(image, str | Path):
            return Sample(Path(image).expanduser().read_bytes, "", str(image))
        return Sample(as_picture(image), "", f"image {place}")

    batch = []
    samples = (sample(place, image) for place, image in enumerate(X))
    for found, decoded in decode_all(samples, how, lambda count: None):
        batch.append(enlarge(decoded.pixels, how.size))
        if index:
            index.add(found, decoded.content)
        if len(batch) == size:
            yield np.stack(batch)
            batch = []
    if batch:
        yield np.stack(batch)


def _vectors(X: Any, model: Model, size: int) -> Iterator[np.ndarray]:
    vectors = as_vectors(X)
    if vectors.shape[1:] != model.context.image_shape:
        raise InputError(
            f"The model takes {model.context.image_shape[0]} features, not {vectors.shape[1]}."
        )
    return (vectors[start : start + size] for start in range(0, len(vectors), size))
