"""`fsz fit`, and the classifier that it saves."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.base import clone

import fsz
from conftest import ROOT, SMALL, draw_images, features, plan_of
from fsz.evaluate.held_out import _places_in_class
from fsz.evaluate.scores import calibration_error, overconfidence_by_bin
from fsz.runtime.tensors import load_tensors, save_tensors
from fsz_plugins.heads.auto import Auto
from test_prediction import batches_embedded

PIXELS = {"backbone": "identity", "image_size": 8}
ON_PIXELS = ("--backbone", "identity", "--image-size", 8)


@pytest.fixture
def shop():
    """Five classes, with six photos each in `train` and four in `test`."""
    for image in list(draw_images(Path("all"), "abcde", images=10).rglob("*.png")):
        folder = Path("shop", "train" if int(image.stem) < 6 else "test", image.parent.name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, folder)
    draw_images(Path("strange"), "z", images=5, seed=7)
    return Path("shop/train"), Path("shop/test")


def test_python_the_command_line_csv_and_onnx_agree_without_the_photos(cli, shop, tiny_clip):
    train, test = shop
    model = ("--backbone", f"{tiny_clip}+identity", "--set", "backbone.1.layers=[0.5]")
    model += ("--precision", "float32")  # as ONNX has
    found = cli("fit", train, "--out", "model", "--test", test, "--json", *model).json
    assert (found["estimate"], found["accuracy"], found["class_names"]) == (100, 100, True)
    assert found["calibration_error"] < 5 < found["ci95"]
    shutil.rmtree(train)
    fsz.clear_cache()

    rows = cli("predict", "--model", "model", test, "strange", "--json").json
    paths = [row["path"] for row in rows]
    assert [row["unknown"] for row in rows] == ["strange" in path for path in paths]
    in_python = fsz.Classifier.load("model").classify(paths)
    assert [(p.label, p.probability, p.novelty) for p in in_python] == [
        (row["label"], row["probability"], row["novelty"]) for row in rows
    ]
    assert "unknown; nearest" in cli("predict", "--model", "model", "strange").out
    assert cli("predict", "--model", "model", *paths, "--output", "labels.csv").status == 0
    table = list(csv.DictReader(Path("labels.csv").read_text("utf-8-sig").splitlines()))
    assert [(line["path"], line["label"]) for line in table] == [
        (p.path, p.label) for p in in_python
    ]

    assert cli("export", "--model", "model", "--output", "model.onnx").status == 0
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    images = [Image.open(path).resize((16, 16), Image.Resampling.LANCZOS) for path in paths]
    probabilities, novelty, unknown = session.run(None, {"images": np.stack(images)})
    assert probabilities.max(1) == pytest.approx([row["probability"] for row in rows], abs=1e-4)
    assert novelty == pytest.approx([row["novelty"] for row in rows], abs=1e-3)
    assert unknown.tolist() == [row["unknown"] for row in rows]


def split(data, shots, images):
    taught = np.arange(len(data.labels)) % images < shots
    labels = np.array(data.labels)
    return (data.vectors[taught], labels[taught]), (data.vectors[~taught], labels[~taught])


@pytest.mark.parametrize(("shots", "most"), [(1, 15), (5, 6)])
@pytest.mark.parametrize(
    "model",
    [
        {},
        {"method": "kernel-ridge"},
        {"method": "protonet", "set": {"head.scale": 1000}},
        {"method": "protonet", "head": "cosine", "set": {"head.scale": 0.01}},
    ],
    ids=str,
)
def test_probabilities_are_calibrated_whatever_the_heads_scale(model, shots, most):
    data = features(classes=20, images=105, dim=64, spread=1.6 if shots == 1 else 2.4)
    support, (X, y) = split(data, shots, 105)
    classifier = fsz.Classifier(**model).fit(*support)
    probabilities = classifier.predict_proba(X)
    right = classifier.classes_[probabilities.argmax(1)] == y
    assert 0.3 < right.mean() < 0.9
    assert calibration_error(overconfidence_by_bin(probabilities.max(1), right), len(y)) < most


@pytest.mark.parametrize("shots", [1, 2, 8])
@pytest.mark.parametrize("method", ["auto", "protonet"])
def test_strangers_are_unknown_and_few_others(method, shots):
    support, (X, _) = split(features(images=30, dim=64, spread=0.5), shots, 30)
    classifier = fsz.Classifier(method=method).fit(*support)
    assert np.mean([each.unknown for each in classifier.classify(X)]) < 0.1
    for strangers in (-np.ones((1, 64)) * 50, X[:20] + 3):
        assert all(each.unknown for each in classifier.classify(strangers))


def test_swapped_labels_are_listed_by_path_and_pictured_as_text(cli, shop):
    train, _ = shop
    hostile = train / "<b>[red]b"
    (train / "b").rename(hostile)
    (train / "a/0.png").rename(hostile / "moved.png")
    outcome = cli("fit", train, "--out", "model", "--html", "page.html", *ON_PIXELS)
    assert str(hostile / "moved.png") in outcome.out
    assert "photos like these" in outcome.out
    (suspect,) = fsz.fit(model="model").suspects
    assert (suspect.path, suspect.predicted) == (str(hostile / "moved.png"), "a")
    page = Path("page.html").read_text("utf-8")
    assert ("<b>" in page, "&lt;b&gt;" in page, "data:image/jpeg" in page) == (False, True, True)


def test_versions_of_a_photo_are_held_out_together_and_never_tested():
    random = np.random.default_rng(0)
    for name in ("a", "b", "c"):
        for number in range(6):  # the classes mean nothing, so only memory could score
            image = Image.fromarray(random.integers(0, 255, (6, 6, 3), np.uint8)).resize((96, 96))
            for folder in ("photos", "others"):
                Path(folder, name).mkdir(parents=True, exist_ok=True)
            image.save(f"photos/{name}/{number}.png")
            image.save(f"photos/{name}/{number}-again.jpg", quality=95)
        image.resize((80, 80)).save(f"others/{name}/smaller.png")
        image.transpose(Image.Transpose.ROTATE_90).save(f"others/{name}/new.png")
    paths = sorted(Path("photos").glob("*/*"))
    for support in ("photos", (paths, [path.parent.name for path in paths])):
        found = fsz.fit(support, test="others", **PIXELS)
        assert (found.photos, found.estimate_photos, found.test_photos) == (36, 18, 3)
        assert found.estimate < 70
    with pytest.raises(fsz.InputError, match="Every test photo"):
        fsz.fit("photos", test="photos", **PIXELS)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2**64 - 1)), min_size=1, max_size=30))
def test_each_photo_has_its_own_place_in_its_class(pairs):
    pairs = pairs + pairs[:3]
    ways, photos = np.array([p[0] for p in pairs]), np.array([p[1] for p in pairs], np.uint64)
    places, counts = _places_in_class(ways, photos)
    for (way, photo), place, count in zip(pairs, places, counts, strict=True):
        own = sorted({other for of, other in pairs if of == way})
        assert (own[place], count) == (photo, len(own))


def test_a_test_part_is_scored_and_classes_that_it_alone_has_count_apart(shop):
    draw_images(Path("shop/test"), "z", images=5, seed=7)
    found = fsz.fit("shop", **PIXELS)
    assert (found.photos, found.test_photos, found.accuracy) == (30, 20, 100)
    assert (found.other_photos, found.others_called_unknown) == (5, 100)
    assert [(each.photos, each.asked) for each in found.per_class] == [(6, 4)] * 5
    assert [each.coverage for each in found.coverage] == sorted(
        (each.coverage for each in found.coverage), reverse=True
    )


def test_one_photo_a_class_gives_no_estimate(cli):
    draw_images(Path("few"), "ab", images=1)
    assert cli("fit", "few", "--out", "model", "--json", *ON_PIXELS).json["estimate"] is None
    rows = cli("predict", "--model", "model", "few", "--json").json
    assert [(row["label"], row["unknown"]) for row in rows] == [("a", False), ("b", False)]


def test_adding_and_removing_equal_a_fresh_fit_and_embed_only_new_photos(cli, shop, monkeypatch):
    train, test = shop
    cli("fit", train, "--out", "model", *ON_PIXELS)
    weights, embedded = (
        Path("model/model.safetensors").stat().st_mtime_ns,
        batches_embedded(monkeypatch),
    )
    changes = ("--remove", "e", "--remove", train / "a/0.png")
    for _ in range(2):
        assert cli("fit", "strange", "--model", "model", *changes, "--json").json["photos"] == 28
        changes = ()
    assert Path("model/model.safetensors").stat().st_mtime_ns == weights
    shutil.rmtree(train / "e")
    (train / "a/0.png").unlink()
    shutil.copytree("strange/z", train / "z")
    fresh = fsz.Classifier(**PIXELS).fit(train)
    assert embedded == [5]
    loaded = fsz.Classifier("model")
    assert loaded.predict_proba(test) == pytest.approx(fresh.predict_proba(test), abs=1e-4)
    assert clone(loaded).fit(test).classes_.tolist() == list("abcde")
    assert (pickle.loads(pickle.dumps(loaded)).predict(test) == loaded.predict(test)).all()


def test_a_saved_classifier_takes_new_names(cli, shop, tiny_clip):
    cli("fit", shop[0], "--out", "model", "--backbone", tiny_clip)
    Path("names.csv").write_text("class,name\na,apple\nz,zebra")
    for photos, expected in [((), {"a": "apple"}), (["strange"], {"a": "apple", "z": "zebra"})]:
        assert cli("fit", *photos, "--model", "model", "--classes", "names.csv").status == 0
        assert fsz.Classifier.load("model").taught_.texts == expected


def test_loading_fits_nothing_unless_the_options_differ(shop, monkeypatch):
    train, test = shop
    expected = fsz.fit(train, "model", **PIXELS).classifier.predict_proba(test)
    other = fsz.Classifier.load("model", head="euclidean", prototypes="mean")
    assert other.predict_proba(test) != pytest.approx(expected)
    other.save("other")
    assert (fsz.Classifier.load("other").predict_proba(test) == other.predict_proba(test)).all()
    monkeypatch.setattr(Auto, "episode_weights", None)
    assert (fsz.Classifier.load("model").predict_proba(test) == expected).all()


def test_a_classifier_that_format_2_stored_answers_as_it_did():
    classifier = fsz.Classifier.load(ROOT / "tests/stored/classifier-format-2")
    found = classifier.classify(features(classes=3, images=4, dim=40, spread=2).vectors[::4])
    assert [each.label for each in found] == ["c000", "c001", "c002"]
    assert [each.probability for each in found] == pytest.approx([0.9978, 0.9961, 0.9827], abs=1e-3)


def test_labels_keep_their_types():
    labels = [1, 1, 2.5, 2.5, "x", "x"]
    fsz.Classifier().fit(np.eye(3).repeat(2, 0), labels).save("model")
    found = fsz.Classifier.load("model").predict(np.eye(3)).tolist()
    assert [(label, type(label)) for label in found] == [(1, int), (2.5, float), ("x", str)]


def test_bad_requests_are_refused_and_nothing_is_lost(cli, shop, run):
    train, test = shop
    cli("fit", train, "--out", "model", *ON_PIXELS)
    saved = Path("model/support.safetensors").read_bytes()
    Path("mine").mkdir()
    Path("mine/model.safetensors").write_text("mine")
    Path("mine.csv").write_text("mine")
    shutil.copytree(test / "a", "respelt/A")
    finished = run().directory
    for arguments, message in [
        (("fit", train), "--out model"),
        (("fit", train, "--out", "mine"), "did not write"),
        (("fit", train, "--out", finished), "holds a run"),
        (("fit", train, "--out", "model", "--head", "pt-map", *ON_PIXELS), "is transductive"),
        (("fit", train, "--out", "model", "--test", "absent", *ON_PIXELS), "no test set"),
        (("fit", "strange", "--out", "model", *ON_PIXELS), "one class"),
        (("fit", "respelt", "--model", "model"), "Spell them alike"),
        (("fit", "--model", "model", "--remove", "aa"), "Did you mean 'a'"),
        (("fit", "--model", "model", "--remove", train), "every photo"),
        (("fit", "--model", "model", "--backbone", "conv4"), "--backbone"),
        (("predict", test, "--model", finished), "--checkpoint"),
        (("predict", test, "--model", "model", "--support", train), "leave out --support"),
        (("predict", test, "--model", "model", "--output", "mine.csv"), "--overwrite"),
        (("predict", test, "--checkpoint", finished), "--support DIR"),
    ]:
        outcome = cli(*arguments)
        assert (outcome.status, message in outcome.err) == (2, True), outcome.err
    assert Path("model/support.safetensors").read_bytes() == saved


def test_a_damaged_or_newer_classifier_is_refused(shop):
    fsz.fit(shop[0], "model", **PIXELS)
    path = Path("model/support.safetensors")
    tensors, header = load_tensors(path)
    for change, message in [
        ({"format_version": 99}, "Upgrade fsz"),
        ({"model_checksum": "0"}, "different models"),
    ]:
        save_tensors(path, tensors, header | change)
        with pytest.raises(fsz.InputError, match=message):
            fsz.Classifier.load("model")
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(fsz.InputError, match="damaged"):
        fsz.Classifier.load("model")
    assert fsz.fit(shop[0], "model", **PIXELS).classifier.load("model").classes_.size == 5


def test_a_label_stays_text_in_csv(cli):
    draw_images(Path("photos"), ["=1+1", "b"], images=2)
    cli("predict", "photos", "--support", "photos", "--output", "labels.csv", *ON_PIXELS)
    assert ",'=1+1," in Path("labels.csv").read_text("utf-8")


def test_a_supervised_model_predicts_and_exports_its_own_classes(cli, run, photos):
    changes = SMALL | {"pretrain.steps": 60, "memory.steps": 3}
    result = run("mahinet", changes, protocol="supervised", shots=None)
    model = ("--checkpoint", result.directory)
    rows = cli("predict", photos, *model, "--json").json
    assert np.mean([row["label"] == Path(row["path"]).parent.name for row in rows]) > 0.8
    assert all(row["coarse"] == f"group{int(row['label'][4:]) % 5}" for row in rows)
    assert cli("export", *model, "--output", "model.onnx").status == 0
    session = pytest.importorskip("onnxruntime").InferenceSession("model.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    (found,) = session.run(None, {"images": np.stack([Image.open(r["path"]) for r in rows])})
    assert [classes[way] for way in found.argmax(1)] == [row["label"] for row in rows]

    fitted = fsz.fit(photos, "model", checkpoint=result.directory)
    assert fitted.estimate_photos == 60  # those that training never saw
    assert (
        fsz.fit(photos / "group0", test=photos / "group1", checkpoint=result.directory).test_photos
        == 12
    )
    assert fsz.Classifier.load("model").predict(photos).tolist() == [r["label"] for r in rows]
    draw_images(Path("new"), ["x", "y"], images=2, seed=5)
    refused = cli("predict", "new", *model, "--support", "new")
    assert "--head euclidean" in refused.err
    assert cli("predict", "new", *model, "--support", "new", "--head", "euclidean").status == 0


def test_nothing_is_held_out_for_validation_where_nothing_trains(photos):
    options = {"dataset": photos, "protocol": "supervised", "shots": 5}
    assert set(plan_of(backbone="identity", **options).tasks.support.counts) == {5}
    assert set(plan_of(**options).tasks.support.counts) == {4}


def test_many_photos_of_few_sittings_do_not_make_new_sittings_unknown(monkeypatch):
    chance = np.random.default_rng(0)
    classes = 2 * chance.normal(size=(8, 1, 1, 48))

    def photos(sittings, each):
        vectors = classes + chance.normal(size=(8, sittings, 1, 48))
        return (vectors + 0.2 * chance.normal(size=(8, sittings, each, 48))).reshape(-1, 48)

    support, new = photos(12, 5), photos(20, 1)

    def share_unknown():
        classifier = fsz.Classifier(method="auto").fit(support, np.repeat(range(8), 60))
        return np.mean([answer.unknown for answer in classifier.classify(new)])

    assert share_unknown() < 0.05
    monkeypatch.setattr("fsz.evaluate.held_out._MOST_PHOTOS_FOR_SIGNS", 60)
    assert share_unknown() > 0.3
