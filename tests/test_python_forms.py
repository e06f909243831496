"""Images and labels as Python callers hold them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import fsz
from conftest import draw_images


@pytest.fixture
def paths():
    return sorted(draw_images(Path("d"), "abc", images=2).rglob("*.png"))


@pytest.fixture
def classifier():
    return fsz.Classifier(method="protonet", backbone="identity")


def tensor_of(path):
    return torch.tensor(np.asarray(Image.open(path))).permute(2, 0, 1)


LABELS = list("aabbcc")
DATASETS = {
    "pair": lambda paths: (np.stack([Image.open(path) for path in paths]), np.array(LABELS)),
    "generator": lambda paths: ((Image.open(path), path.parent.name) for path in paths),
    "frame": lambda paths: pd.DataFrame({"file": map(str, paths), "label": LABELS}),
    "dicts": lambda paths: [{"image": Image.open(p), "label": p.parent.name} for p in paths],
    "subset": lambda paths: Subset(ImageFolder("d"), [5, 4, 3, 2, 1, 0]),
}


@pytest.mark.parametrize("form", DATASETS.values(), ids=DATASETS)
def test_each_form_of_a_dataset_serves_everywhere(paths, classifier, form):
    assert [(c["name"], c["images"]) for c in fsz.data_info(form(paths))["classes"]] == [
        (name, 2) for name in "abc"
    ]
    assert list(classifier.fit(form(paths)).predict(paths)) == LABELS


def test_joined_datasets_keep_their_own_class_names():
    parts = [ImageFolder(draw_images(Path(n), n, 2, seed=len(n))) for n in ("ab", "bcd")]
    found = fsz.data_info(ConcatDataset(parts))["classes"]
    assert {c["name"]: c["images"] for c in found} == {"a": 2, "b": 4, "c": 2, "d": 2}


def test_one_image_gets_one_label_and_a_folder_one_for_each(paths, classifier):
    classifier.fit("d")
    last = paths[-1]
    image = Image.open(last)
    for one in (last, str(last), image, np.asarray(image), tensor_of(last), tensor_of(last) / 255):
        assert list(classifier.predict(one)) == ["c"]
    frame = pd.DataFrame({"path": paths})
    stack = torch.stack(list(map(tensor_of, paths)))
    for several in ("d", iter(paths), frame, frame["path"], stack, ImageFolder("d")):
        assert list(classifier.predict(several)) == LABELS


@pytest.mark.parametrize(
    ("given", "form"),
    [
        (DataLoader(TensorDataset(torch.zeros(2, 3, 8, 8), torch.arange(2))), "DataLoader"),
        ({"train": []}, "a dict"),
        ([np.zeros((8, 8))] * 3, "item 0 is a ndarray"),
        ([{"x": 1, "z": 2}] * 3, "a dict of x, z"),
    ],
)
def test_another_form_is_refused_by_its_name(given, form):
    with pytest.raises(fsz.InputError, match=form):
        fsz.data_info(given)


VECTORS = np.eye(3).repeat(2, 0)


@pytest.mark.parametrize("classes", [[10, 2, 1], [0.5, 1.5, 2.5], ["10", "2", "1"], [1, "b", 2]])
def test_labels_keep_their_type(paths, classifier, classes):
    labels = [label for label in classes for _ in range(2)]
    for X in (paths, VECTORS):
        for y in (labels, pd.DataFrame({"label": labels})):
            predicted = classifier.fit(X, y).predict(X).tolist()
            assert [(p, type(p)) for p in predicted] == [(t, type(t)) for t in labels]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        ([0, 0, 1, 1, None, 2], "row 4 is missing"),
        (pd.Series(["a", "a", "b", np.nan, "c", "c"]), "row 3 is missing"),
        (VECTORS, "row 0.*one-hot"),
        ([1, 1, "1", "1", 2, 2], "both 1 and '1'"),
    ],
)
def test_bad_labels_are_refused_by_row(classifier, labels, cause):
    with pytest.raises(fsz.InputError, match=cause):
        classifier.fit(VECTORS, labels)
    with pytest.raises(fsz.InputError, match=cause):
        fsz.data_info(fsz.Features(VECTORS, labels))


def test_partial_fit_as_scikit_learn_calls_it(classifier):
    for start in (0, 2, 4):
        classifier.partial_fit(VECTORS[start : start + 2], [start] * 2, classes=[0, 2, 4])
    assert classifier.n_features_in_ == 3
    assert classifier.predict(VECTORS).tolist() == [0, 0, 2, 2, 4, 4]
    classifier.partial_fit(-VECTORS[:1], ["new"])
    assert classifier.predict(VECTORS).tolist() == [0, 0, 2, 2, 4, 4]
