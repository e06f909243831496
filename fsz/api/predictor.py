"""A model and a support set as a classifier, behind `fsz fit` and `fsz predict`."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.api import saved
from fsz.api.answers import Answer, Guess, Prediction, answers_of, guesses_of
from fsz.api.teaching import Teacher, without
from fsz.data.examples import Examples
from fsz.data.queries import Queries
from fsz.data.source import Reading
from fsz.errors import InputError, listed, require_within
from fsz.evaluate.embedding import Embedder
from fsz.evaluate.novelty import Strangeness, is_unknown
from fsz.evaluate.taught import Taught
from fsz.results.store import holds_a_classifier
from fsz.settings.request import MODEL_OPTIONS, RunOptions

_SCORES_PER_BLOCK = 1 << 24
_INPUT_BYTES_PER_BLOCK = 256 << 20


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
        calibrate: bool = True,
    ) -> None:
        self.checkpoint, self.method, self.backbone = checkpoint, method, backbone
        self.prototypes, self.head, self.set, self.plugins = prototypes, head, set, plugins
        self.image_size, self.device, self.classes = image_size, device, classes
        self.balanced_queries, self.precision = balanced_queries, precision
        self.calibrate = calibrate

    @classmethod
    def load(cls, directory: str | Path, **options: Any) -> Self:
        """A classifier that `fsz fit` or `save` wrote. `options` are the constructor's."""
        return cls(saved.require_saved(directory), **options).ready()

    def save(self, directory: str | Path) -> None:
        """Write the model and the support set's features, which then need no photos."""
        self.ready()
        saved.save(self.taught_, self.teacher_.inputs, directory)
        self.directory_: Path | None = Path(directory).expanduser()

    def fit(
        self,
        X: Any,
        y: Any = None,
        coarse: Sequence[Any] | None = None,
        names: Mapping[Any, str] | None = None,
    ) -> Self:
        """Take images and labels, or alone anything that serves as a dataset.

        `coarse` has for each image a parent, or several ancestors from the top down to that.
        `names` says in words what labels mean, for a backbone that reads text.
        """
        teacher, examples = Teacher.first(self.options(), X, y, coarse)
        return self.learn(teacher, examples, names)

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        coarse: Sequence[Any] | None = None,
        classes: Any = None,
        names: Mapping[Any, str] | None = None,
    ) -> Self:
        """Add images, of known classes or new ones. Nothing trains or is embedded again.

        An image that it has already takes its new label. `classes`, which scikit-learn's callers
        pass, only limits the labels that `y` may hold.
        """
        if classes is not None and y is not None and not np.isin(y, classes).all():
            raise InputError(
                f"These labels are not in `classes`: {listed(np.setdiff1d(y, classes))}."
            )
        if not self._is_ready():
            return self.fit(X, y, coarse, names)
        teacher, examples = self.teacher_.further(X, y, coarse)
        return self.learn(teacher, examples, names, self.taught_)

    def remove(self, *unwanted: Any) -> Self:
        """Forget whole classes by their labels, and photos by their paths."""
        self.ready()
        self._take(self.teacher_, without(self.taught_, unwanted), Reading())
        return self

    def options(self) -> RunOptions:
        return RunOptions.parse({name: getattr(self, name) for name in MODEL_OPTIONS})

    def learn(
        self,
        teacher: Teacher,
        examples: Examples | None,
        names: Mapping[Any, str] | None = None,
        earlier: Taught | None = None,
    ) -> Self:
        """The second half of `fit`, for a caller that reads the examples itself."""
        taught = teacher.teach(examples, names or {}, earlier)
        self._take(teacher, taught, examples.reading if examples else Reading())
        self.directory_ = self.directory_ if earlier else None
        return self

    def _take(self, teacher: Teacher, taught: Taught, reading: Reading) -> None:
        """Nothing changes unless all went well before."""
        if getattr(self, "model_", None) is not taught.model:
            self._embedder = Embedder(taught.model, teacher.device)
        self.teacher_, self.taught_, self.model_ = teacher, taught, taught.model
        self.classes_, self.coarse_ = taught.classes, taught.taxonomy.coarse
        self.device_, self.preprocessing_ = teacher.device, teacher.inputs.preprocessing
        self.notes_ = reading.remarks() + taught.model.notes(self.coarse_)
        self.left_out_ = reading.left_out
        for note in self.notes_:
            progress.say(note)

    def _is_ready(self) -> bool:
        """A saved classifier needs no `fit`, and is loaded now."""
        if not hasattr(self, "model_") and self.checkpoint and holds_a_classifier(self.checkpoint):
            self._take(*Teacher.stored(self.options()), Reading())
            self.directory_ = Path(self.checkpoint).expanduser()
        return hasattr(self, "model_")

    def ready(self) -> Self:
        """Itself, if it can predict. A head that scores its training classes needs no `fit`."""
        if self._is_ready():
            return self
        own = Teacher.of_own_classes(self.options()) if self.checkpoint else None
        if own is None:
            raise self._unfitted_error()
        self._take(*own, Reading())
        self.directory_ = None
        return self

    def _unfitted_error(self) -> Exception:
        return InputError(
            "This model goes by examples of each class. Pass them as --support DIR, or pass the "
            "--model that `fsz fit` saved."
        )

    @property
    def n_features_in_(self) -> int:
        """The length of a vector, or the number of values in an image as the model takes it."""
        return math.prod(self.model_.context.image_shape)

    def queries(self, X: Any) -> Queries:
        """`X` as the predictions take it. Afterwards it has the images' `names`, in order."""
        self.ready()
        if isinstance(X, Queries):
            return X
        shape, options = self.model_.context.image_shape, self.teacher_.request.reading_options()
        return Queries(X, self.preprocessing_, shape, options, self.teacher_.inputs.grey)

    def predict(self, X: Any) -> np.ndarray:
        best = torch.cat([self.taught_.support.logits(rows).argmax(1) for rows in self._blocks(X)])
        return self.classes_[best.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """`[N, classes]`, in the order of `classes_`."""
        return torch.cat([self.logits_of(rows).softmax(1) for rows in self._blocks(X)]).numpy()

    def top_k(self, X: Any, k: int = 3) -> list[list[Guess]]:
        """For each image, the k most probable classes, best first."""
        require_within("k", k, 1, np.inf)
        blocks = map(self.logits_of, self._blocks(X))
        return [guesses for logits in blocks for guesses in guesses_of(self.taught_, logits, k)]

    def classify(self, X: Any, top: int = 3) -> list[Prediction]:
        """For each image, all that `fsz predict` gives."""
        return [prediction for prediction, _ in self.judge(X, top, None)]

    def answer(self, X: Any, confidence: float = 0.95) -> list[Answer]:
        """For each image its class, or else the lowest ancestor that is so probable."""
        return [answer for _, answer in self.judge(X, 1, confidence) if answer]

    def judge(
        self, X: Any, top: int, confidence: float | None
    ) -> list[tuple[Prediction, Answer | None]]:
        """`classify` and `answer` in one pass."""
        require_within("top", top, 1, np.inf)
        if confidence is not None and not 0 < confidence < 1:
            raise InputError(
                f"A confidence lies between 0 and 1, as 0.95 does, and not {confidence}."
            )
        queries = self.queries(X)
        rows: list[Any] = []
        for block in self._blocks(queries):
            logits, strange = self.logits_of(block), self.strangeness_of(block)
            nothing = [None] * len(block)
            rows += zip(
                guesses_of(self.taught_, logits, top),
                strange.novelty.tolist() if strange else nothing,
                is_unknown(strange.novelty).tolist() if strange else nothing,
                nothing
                if confidence is None
                else answers_of(self.taught_, logits, strange, confidence),
                strict=True,
            )
        paths: Iterable[str] = queries.names or (f"row {row}" for row in range(len(rows)))
        return [
            (Prediction._make((path, *best[0], novelty, unknown, best)), answer)
            for path, (best, novelty, unknown, answer) in zip(paths, rows, strict=True)
        ]

    @property
    def scale(self) -> float:
        """What the head's logits are multiplied by."""
        return self.taught_.calibration.scale if self.calibrate else 1.0

    def logits_of(self, features: Tensor) -> Tensor:
        """Calibrated, for images that are already embedded."""
        return self.taught_.support.logits(features) * self.scale

    def strangeness_of(self, features: Tensor) -> Strangeness | None:
        limits = self.taught_.calibration.limits
        return limits.strangeness(self.taught_.support.signs(features)) if limits else None

    @property
    def block_size(self) -> int:
        """How many images to score at once."""
        input_bytes = 4 * math.prod(self.taught_.shown.inputs.shape[1:])
        by_scores = _SCORES_PER_BLOCK // len(self.classes_)
        return max(1, min(by_scores, _INPUT_BYTES_PER_BLOCK // input_bytes))

    def _blocks(self, X: Any) -> Iterator[Tensor]:
        """Queries as the support set takes them, so that memory does not follow their number."""
        queries = self.queries(X)
        model = self.model_
        self.refuse_queries(len(queries))
        block = self.block_size
        size = min(self._embedder.batch_size, block)
        convert = self._embedder if model.embeds_once else self._embedder.inputs
        waiting: list[Tensor] = []
        with progress.track("Classifying", len(queries)) as advance:
            for rows in queries.batches(size):
                waiting.append(convert(rows))
                advance(len(rows))
                if len(waiting) * size >= block and not model.transductive:
                    yield torch.cat(waiting)
                    waiting = []
        if waiting:
            yield torch.cat(waiting)
        self.queries_left_out_ = queries.reading.left_out
        for remark in queries.reading.remarks():
            progress.say(remark)

    def refuse_queries(self, count: int) -> None:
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
