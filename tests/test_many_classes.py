"""Cost follows the number of images, and the layout of a support set changes no answer."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import fsz
from conftest import features
from fsz.evaluate import gathering, support
from fsz.model import limits, shots

TAKING_ROWS = [
    *("auto", "euclidean", "cosine", "discriminant", "ridge", "kernel-ridge"),
    *("logistic", "svm", "tuned"),
]


def uneven(counts, dim=32, seed=0):
    random = np.random.default_rng(seed)
    y = random.permutation(np.repeat(np.arange(len(counts)), counts))
    centres = random.normal(size=(len(counts), dim))
    centres += random.normal(size=centres.shape)[np.arange(len(counts)) // 3]
    X, Q = (centres[labels] + random.normal(size=(len(labels), dim)) for labels in (y, y[:20]))
    return X.astype("f4"), y, Q.astype("f4")


def fitted(head, X, y):
    options = {"method": "protonet", "backbone": "identity", "head": head, "device": "cpu"}
    if head in ("ridge", "svm"):  # their scales must have trained
        data = {"dataset": features(30, dim=X.shape[1]), "ways": 2, "shots": 2, "episodes": 1}
        trained = fsz.run(steps=1, set={"train.validations": 0}, **data, **options)
        options = {"checkpoint": trained.directory, "device": "cpu"}
    return fsz.Classifier(**options).fit(X, y, y // 3)


def alike(first, second):
    assert_close(first.log_softmax(1), second.log_softmax(1), atol=5e-3, rtol=2e-3)


@pytest.mark.parametrize("head", TAKING_ROWS)
@pytest.mark.parametrize("counts", [[2, 9, 3, 2, 4, 3], [3] * 20 + [40]])
def test_rows_give_what_padding_gives_and_so_do_rows_marked_as_padding(head, counts, monkeypatch):
    X, y, Q = uneven(counts)
    kept, Q = np.ones(len(y), bool), torch.from_numpy(Q)
    kept[np.unique(y, return_index=True)[1]] = False
    monkeypatch.setattr(gathering, "_FEW_PLACES", 1 << 30)
    padded = fitted(head, X, y).taught_.support
    fold = padded.only(kept)
    monkeypatch.setattr(gathering, "_FEW_PLACES", 0)
    monkeypatch.setattr(shots, "_NUMBERS_PER_PART", 500)
    monkeypatch.setattr(support, "_LARGEST_COPIED_BYTES", 0)
    rows = fitted(head, X, y).taught_.support
    marked = rows.only(kept)
    assert (padded.task.rows, marked.rows is rows.rows) == (None, True)
    alike(rows.logits(Q), padded.logits(Q))
    alike(marked.logits(Q), fold.logits(Q))
    assert_close(marked.signs(Q).distance, fold.signs(Q).distance)


class Largest(TorchDispatchMode):
    """The size of the largest tensor that is made, and of all of them together."""

    numbers = total = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.numbers = max(self.numbers, result.numel())
            self.total += result.numel()
        return result


@pytest.mark.parametrize("head", ["auto", "euclidean", "discriminant", "ridge"])
def test_one_huge_class_among_many_takes_no_padding_and_is_prepared_once(head):
    X, y, Q = uneven([5] * 2000 + [5000], dim=64)
    with Largest() as fitting:
        classifier = fitted(head, X, y)
    with Largest() as answering:
        classifier.predict(Q[:1])
    assert fitting.numbers < 1.1 * X.size
    assert answering.total < 0.15 * X.size


@pytest.mark.parametrize("head", ["matching", "kernel-ridge", "svm"])
def test_a_method_that_cannot_scale_names_one_that_can(head, monkeypatch):
    X, y, Q = uneven([3] * 300 + [300])
    monkeypatch.setattr(gathering, "_LARGEST_WASTED_BYTES", 1 << 20)
    monkeypatch.setattr(limits, "LARGEST_TABLE", 1 << 18)
    with pytest.raises(fsz.InputError, match="--method auto"):
        fitted(head, X, y)
    assert np.mean(fsz.Classifier(method="auto").fit(X, y).predict(Q) == y[:20]) > 0.8


def test_auto_scores_very_many_classes_along_their_whitened_means():
    X, y, Q = uneven([3] * 30 + [25])
    classifier = fsz.Classifier(calibrate=False, device="cpu").fit(X, y)
    logits = classifier.taught_.support.logits(torch.from_numpy(Q)).numpy()

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    classes = [unit(X[y == label].astype("f8")) for label in range(31)]
    centre = np.mean([each.mean(0) for each in classes], 0)
    classes, Q = [unit(each - centre) for each in classes], unit(unit(Q) - centre)
    scatter = sum(each.T @ each / len(each) for each in classes)
    inverse = np.linalg.inv(scatter + np.trace(scatter) / 32 * np.eye(32))
    means = [each.mean(0) for each in classes]
    lengths = np.array([np.sqrt(mean @ inverse @ mean) for mean in means])
    expected = [[q @ inverse @ mean for mean in means] for q in Q] / lengths
    assert logits == pytest.approx(12 * expected / lengths.mean(), abs=1e-3)
