import errno
import json
import shutil
from pathlib import Path

import pytest

import fsz
from conftest import draw_images, features
from fsz.data.pixels.preprocessing import Preprocessing


def test_a_checkpoint_gives_the_same_figures_and_serves_other_shapes(run, tmp_path):
    first = run("mahinet")
    shutil.rmtree(tmp_path / "cache")
    again = run(checkpoint=first.directory)
    assert (again.accuracy, again.method, again.config) == (first.accuracy, "mahinet", first.config)
    assert run(checkpoint=again.directory, ways=6, shots=1).ways == 6


def test_a_checkpoint_on_a_dataset_without_its_coarse_classes_says_so(run, tmp_path):
    other = draw_images(tmp_path / "other", "abc", side=40, seed=5)
    result = run(checkpoint=run("mahinet").directory, dataset=other, split="all")
    assert result.image_size == 28
    assert any("no help from the hierarchy" in note for note in result.notes)


def test_a_checkpoint_is_refused_on_what_it_trained_on_under_any_name(run, photos, tmp_path):
    first = run()
    with pytest.raises(fsz.InputError, match="trained or selected on 24 of the classes"):
        run(checkpoint=first.directory, split="all")
    copy = draw_images(tmp_path / "copy", "abc", seed=9)
    shutil.copytree(next(photos.rglob(first.drawn_split["train"][0])), copy / "renamed")
    with pytest.raises(fsz.InputError, match=r"on 1 of the classes.*renamed"):
        run(checkpoint=first.directory, dataset=copy, split="all")


def test_a_checkpoint_refuses_a_head_that_it_did_not_train(run):
    first = run()
    assert run(checkpoint=first.directory, head="cosine").config["head"] == "cosine"
    with pytest.raises(fsz.InputError, match="untrained"):
        run(checkpoint=first.directory, head="attention-knn")


def test_a_damaged_checkpoint_is_a_clear_error(run):
    first = run()
    path = first.directory / "model.safetensors"
    whole = path.read_bytes()
    for content in (whole[:500], whole[:-1] + bytes([whole[-1] ^ 1])):
        path.write_bytes(content)
        with pytest.raises(fsz.InputError, match=r"model\.safetensors.*Restore"):
            run(checkpoint=first.directory)


def test_a_newer_format_asks_for_an_upgrade(run):
    path = run().directory / "result.json"
    path.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(fsz.InputError, match="Upgrade fsz"):
        fsz.load_result(path.parent)


def test_a_full_disk_is_a_clear_error_and_loses_nothing(run, monkeypatch):
    first = run(out="first")

    def full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full)
        with pytest.raises(fsz.FszError, match="No space left"):
            run(out="second", seed=1)
    assert fsz.load_result("first") == first
    assert run(out="second", seed=1).stages[0].reused


def test_a_run_of_format_1_opens_whole(tmp_path):
    """This fixture is never rewritten: every later release must read it."""
    stored = Path(__file__).parent / "stored" / "format-1"
    result = fsz.load_result(stored)
    assert result.scores()["episodes"].mean() == pytest.approx(result.accuracy)
    assert "slot_features" in result.exhibit_names()
    data = draw_images(tmp_path / "photos", [f"group{i % 2}/kind{i}" for i in range(15)], seed=1)
    again = fsz.run(checkpoint=stored, dataset=data, ways=3, shots=2, episodes=10, device="cpu")
    assert again.episodes_hash == result.episodes_hash
    added = {"hierarchy.worth": "full", "backbone.weights": None, "backbone.finetune": False}
    added |= {"hierarchy.levels": "parent", "hierarchy.refit": False, "hierarchy.relatives": 0}
    added |= {"head.nearest": 1}
    added |= {k: v for k, v in again.config.items() if "dataset." in k}
    assert result.config == json.loads((stored / "result.json").read_text())["config"]
    assert again.accuracy == result.accuracy
    assert again.config == result.config | added
    assert again.calibration_error == pytest.approx(result.calibration_error, abs=0.01)
    assert fsz.Classifier(stored).fit(data).preprocessing_ == Preprocessing(28)
    assert "mahinet" in fsz.write_report(stored, "report.md").read_text("utf-8")


def test_a_model_of_features_refuses_images_and_the_reverse(run, photos):
    of_features = fsz.run("mahinet", dataset=features(30, coarse=[0] * 300), steps=2, ways=2)
    with pytest.raises(fsz.InputError, match="precomputed features"):
        run(checkpoint=of_features.directory)
    with pytest.raises(fsz.InputError, match="precomputed features"):
        run(checkpoint=run().directory, dataset=features(), split="all")


def test_a_checkpoint_is_refused_on_the_images_that_selected_it(run, photos, tmp_path):
    first = run()
    for number, name in enumerate(first.drawn_split["val"]):
        shutil.copytree(next(photos.rglob(name)), tmp_path / "other" / f"renamed{number}")
    with pytest.raises(fsz.InputError, match="trained or selected on 5 of the classes"):
        run(checkpoint=first.directory, dataset="other", split="all")
    assert run(checkpoint=first.directory, split="val").split == "val"
