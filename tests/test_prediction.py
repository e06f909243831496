import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.neighbors import NearestCentroid

import fsz
from conftest import features, plan_of, require_download
from fsz.evaluate.embedding import Embedder
from fsz.evaluate.evaluator import Evaluator
from fsz_plugins.backbones.timm_models import TimmModel

RESNET, DINO = "timm/resnet18.a1_in1k", "timm/vit_small_patch14_dinov2.lvd142m"


def episode_on_disk(checkpoint, photos):
    """One of the evaluator's episodes as folders, and what the evaluator predicted."""
    plan = plan_of(method=None, checkpoint=checkpoint, dataset=photos, ways=5, shots=3)
    draw = plan.tasks.draw(0, 1)
    names = [plan.dataset.store.index.name[row] for row in plan.division.test.rows]
    for index in draw.support.ravel():
        (Path("support") / names[index]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photos / names[index], Path("support") / names[index])
    evaluator = Evaluator(plan.model, plan.device)
    ways, confidence = evaluator.predict(plan.tasks, draw)
    labels = [plan.division.test.classes[c].name for c in draw.classes[0, ways[0]]]
    return [photos / names[index] for index in draw.query[0]], labels, confidence[0].numpy()


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("mahinet", {"hierarchy.pool": "max"}),
        ("relationnet", {}),
        ("ld-protonet+hierarchy", {}),
        ("finetune", {}),
        ("frn", {}),
        ("deepbdc", {}),
    ],
)
def test_evaluation_prediction_and_onnx_agree(run, cli, photos, method, settings):
    checkpoint = run(method, settings, steps=12, episodes=2).directory
    queries, labels, confidence = episode_on_disk(checkpoint, photos)
    model = ("--checkpoint", checkpoint, "--support", "support")
    command = ("predict", *model, "--device", "cpu", "--json", *queries)
    as_evaluated = cli(*command, "--no-calibrate").json
    assert [each["probability"] for each in as_evaluated] == pytest.approx(confidence, abs=1e-4)
    predicted = cli(*command).json
    confidence = [each["probability"] for each in predicted]
    assert [each["label"] for each in predicted] == labels
    assert all(each["coarse"] == f"group{int(each['label'][4:]) % 5}" for each in predicted)

    exported = cli("export", *model, "--output", "model.onnx")
    if method == "finetune":
        assert (exported.status, "gradient steps" in exported.err) == (2, True)
        return
    assert exported.status == 0, exported.err
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    images = np.stack([Image.open(path) for path in queries])
    (probabilities,) = session.run(None, {"images": images})
    assert [metadata["classes"][way] for way in probabilities.argmax(1)] == labels
    assert probabilities.max(1) == pytest.approx(confidence, abs=1e-4)
    assert session.run(None, {"images": images[:1]})[0] == pytest.approx(
        probabilities[:1], abs=1e-4
    )
    assert metadata["preprocessing"]["size"] == 28


def test_it_follows_scikit_learns_conventions():
    data = features()
    X, y = data.vectors, np.repeat(np.arange(12), 10)
    X, y = X[3:], y[3:]  # uneven
    classifier = fsz.Classifier(method="protonet", backbone="identity", device="cpu")
    with pytest.raises(NotFittedError):
        classifier.predict(X)
    assert (clone(classifier).fit(X, y).predict(X) == NearestCentroid().fit(X, y).predict(X)).all()
    assert (
        cross_val_score(classifier, X, y, cv=3).tolist()
        == cross_val_score(NearestCentroid(), X, y, cv=3).tolist()
    )
    assert classifier.fit(X, y).predict_proba(X).sum(1) == pytest.approx(1)
    assert [guess.label for guess in classifier.top_k(X[:1], 2)[0]] == (
        -classifier.predict_proba(X[:1])[0]
    ).argsort()[:2].tolist()


def test_a_class_is_added_without_embedding_the_others(run, photos):
    paths = {
        name: sorted(next(photos.rglob(name)).iterdir()) for name in ("kind1", "kind2", "kind3")
    }
    classifier = fsz.Classifier(run().directory, device="cpu")
    images, labels = [*paths["kind3"][:2], paths["kind2"][0]], ["c", "c", "b"]
    whole = clone(classifier).fit([*images, paths["kind1"][0]], [*labels, "a"])
    seen = []
    classifier.fit(images, labels).model_.backbone.register_forward_hook(
        lambda *call: seen.append(len(call[2]))
    )
    classifier.partial_fit([Image.open(paths["kind1"][0])], ["a"])
    assert (seen, classifier.classes_.tolist()) == ([1], ["a", "b", "c"])
    others = paths["kind1"][1:]
    assert classifier.predict_proba(others) == pytest.approx(whole.predict_proba(others), abs=1e-5)


def test_bad_predictions_are_refused(run, cli, photos):
    Path("broken.png").write_text("no")
    blank = run(steps=0).directory
    for arguments, message in [
        (("--method", "protonet", photos), "backbone of protonet never trained"),
        (("--method", "feat", "--backbone", "identity", "--image-size", 4, photos), "head"),
        (("--checkpoint", blank, photos), "never trained"),
        (("--checkpoint", run().directory, "broken.png"), "broken.png"),
        (("--checkpoint", run().directory, "absent.png"), "absent.png"),
    ]:
        outcome = cli("predict", "--support", photos, *arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err


def pretrained(name, side):
    require_download(name)
    return TimmModel(fsz.Context((3, side, side), (), ()), name.removeprefix("timm/")).eval()


def batches_embedded(monkeypatch):
    sizes, original = [], Embedder.__call__
    monkeypatch.setattr(
        Embedder, "__call__", lambda self, rows: sizes.append(len(rows)) or original(self, rows)
    )
    return sizes


def test_a_frozen_backbone_trains_nothing_and_its_features_are_cached(run, monkeypatch, tmp_path):
    pretrained(RESNET, 32)
    options = {"backbone": RESNET, "image_size": 32, "episodes": 300}
    first = run(split="all", **options)
    assert (first.stages, first.pretraining, first.accuracy > 60) == ([], "ImageNet-1k", True)
    embedded = batches_embedded(monkeypatch)
    run(split="all", head="cosine", **options)
    assert run("mahinet", **options).stages[0].steps == 3
    assert embedded == []
    (path,) = tmp_path.rglob("*.rows")
    with path.open("rb+") as file:
        file.seek(100)
        file.write(b"damage")
    assert run(split="all", out="again", **options).calibration_error == pytest.approx(
        first.calibration_error, abs=1e-3
    )
    assert embedded == [1]
    assert run(set={"backbone.finetune": True, "train.ways": 3}, steps=1, **options).stages


def test_a_vision_transformer_has_its_own_preprocessing_and_patch_maps(run):
    import timm

    backbone, images = pretrained(DINO, 42), torch.rand(2, 3, 42, 42)
    config = timm.data.resolve_model_data_config(backbone.net)
    mean, std = (torch.tensor(config[key])[:, None, None] for key in ("mean", "std"))
    tokens = backbone.net.forward_features((images - mean) / std)
    assert backbone.vectors(images).equal(tokens[:, 0])
    assert backbone(images)[:, :, 1, 2].equal(tokens[:, 1 + 3 * 1 + 2])
    assert TimmModel.image_size(variant=DINO.removeprefix("timm/")) == 224
    assert run("ld-protonet", backbone=DINO, image_size=42, shots=3).pretraining == "LVD-142M"


def test_a_transductive_method_refuses_a_single_image():
    vectors = np.eye(3, dtype="f")
    classifier = fsz.Classifier(
        method="protonet", backbone="identity", head="pt-map", balanced_queries=True
    )
    assert classifier.fit(vectors, list("abc")).predict(vectors).tolist() == list("abc")
    with pytest.raises(fsz.InputError, match="all at once"):
        classifier.predict(vectors[:1])


@pytest.mark.parametrize("method", ["pt-map", "tim", "bd-cspn", "laplacianshot"])
def test_a_method_that_assumes_balance_needs_the_callers_word(cli, photos, method):
    model = ("--method", method, "--backbone", "identity", "--set", "transforms=l2")
    command = ("predict", *model, "--image-size", 4, "--support", photos, "--json")
    refused = cli(*command, photos)
    assert (refused.status, "--balanced-queries" in refused.err) == (2, True)
    rows = cli(*command, photos, "--balanced-queries").json
    assert np.mean([row["label"] == Path(row["path"]).parent.name for row in rows]) > 0.9
    assert "cannot be balanced" in cli(*command, photos / "group0/kind0", "--balanced-queries").err


def test_a_support_set_on_disk_is_embedded_once(run, photos, monkeypatch):
    checkpoint, query = run().directory, [next(photos.rglob("*.png"))]
    first = fsz.Classifier(checkpoint).fit(photos).predict_proba(query)
    embedded = batches_embedded(monkeypatch)
    assert (fsz.Classifier(checkpoint).fit(photos).predict_proba(query) == first).all()
    assert embedded == [1]


def test_prediction_takes_a_runs_options_and_limits_and_gives_real_paths(cli, photos):
    Path("new").mkdir()
    shutil.copy(photos / "group0/kind0/0.png", "new/mu\u0308de.png")
    rows = [f"{photos}/group0/kind0/1.png,a", f"{photos}/group1/kind1/1.png,A"]
    Path("case.csv").write_text("\n".join(["path,label", *rows]))
    command = ("predict", "new", "--method", "protonet", "--backbone", "identity", "--support")
    (row,) = cli(*command, "case.csv", "--set", "dataset.case_sensitive=true", "--json").json
    assert (row["label"], Path(row["path"]).exists()) == ("a", True)
    assert "at most 2,048" in cli(*command, photos, "--image-size", 100_000).err
    Path("one.csv").write_text(f"path,label\n{rows[0]}")
    assert "one class" in cli(*command, "one.csv").err


def test_a_prediction_names_the_coarse_classes_that_training_never_saw(run, photos):
    paths = [photos / "group0/kind0/0.png", photos / "group1/kind1/0.png"]
    classifier = fsz.Classifier(run("mahinet").directory)
    assert classifier.fit(paths, ["a", "b"], ["group0", "group1"]).notes_ == []
    assert classifier.fit(paths, ["a", "b"], ["group0", "GROUP1"]).notes_ == []
    assert "gruop1" in classifier.fit(paths, ["a", "b"], ["group0", "gruop1"]).notes_[0]
