"""No output replaces a user's file, shows their photos, or passes an old run off as current."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import fsz
from conftest import draw_images, features

STORED = Path(__file__).parent / "stored" / "format-1"


@pytest.mark.parametrize("name", ["mine.md", "mine.csv", "mine.png", "mine.onnx"])
def test_only_what_fsz_wrote_is_replaced_unasked(cli, photos, name):
    model = ("--method", "protonet", "--backbone", "identity", "--image-size", 4)
    command = {
        ".png": ("data", "info", photos, "--contact-sheet", name),
        ".onnx": ("export", *model, "--support", photos, "--output", name),
    }.get(Path(name).suffix, ("report", STORED, "--output", name))
    Path(name).write_text("mine")
    refused = cli(*command)
    assert (refused.status, "--overwrite" in refused.err) == (2, True)
    assert Path(name).read_text() == "mine"
    assert cli(*command, "--overwrite").status == cli(*command).status == 0
    with Path(name).open("a") as file:
        file.write("my notes")
    assert cli(*command).status == 2
    Path(name).chmod(0o444)
    assert "read-only" in cli(*command, "--overwrite").err
    assert Path(name).read_bytes().endswith(b"my notes")


def test_a_users_photos_are_stored_and_shown_only_if_asked(run, tmp_path):
    def pictures(runs, **options):
        return fsz.write_report(runs, "report.html", **options).read_text().count("data:image/png")

    noisy = draw_images(tmp_path / "noisy", [f"g/{n}" for n in "abc"], side=8, noise=900)
    options = {"dataset": noisy, "backbone": "identity", "split": "all", "steps": 0}
    private = run(head="attention-knn", set={"head.attention": False}, **options)
    assert private.confusions
    assert (private.exhibit_names(), pictures([private], thumbnails=True)) == (set(), 0)
    assert pictures([run(thumbnails=True, **options)]) > 0
    assert pictures(STORED) == 0 < pictures(STORED, thumbnails=True)


def test_a_public_dataset_keeps_its_thumbnails(run):
    class Noise(fsz.Source):
        def samples(self):
            images = np.random.default_rng(0).integers(0, 255, (18, 8, 8), np.uint8)
            return [fsz.Sample(image, str(n % 3), str(n)) for n, image in enumerate(images)]

    public = type("Public", (Noise,), {"public": True})
    found = [run(dataset=kind(), backbone="identity", split="all") for kind in (Noise, public)]
    assert [result.exhibit_names() for result in found] == [set(), {"confusions"}]


def report_rows(place="runs"):
    with fsz.write_report(place, "report.csv").open(encoding="utf-8-sig") as file:
        return [(r["label"], r["ways"], r["older_data"]) for r in csv.DictReader(file)]


def test_runs_from_before_a_correction_stand_apart_and_say_so():
    def compare(seed, ways):
        fsz.compare(["protonet"], dataset=features(seed=seed), split="all", ways=ways, episodes=5)

    compare(0, [2, 3])
    compare(1, [2])
    expected = [("2", "False"), ("2", "True"), ("3", "True")]
    assert [row[1:] for row in report_rows()] == expected
    assert "older data" in fsz.write_report("runs", "report.md").read_text("utf-8")
    compare(0, [2])  # the correction is undone, and the first runs are current again
    assert [row[1:] for row in report_rows("runs/comparison")][-1] == ("2", "True")


def test_runs_of_format_1_on_other_data_stand_apart_too():
    for name, changes in (("old", {"episodes_hash": "0", "run_key": "0"}), ("new", {})):
        path = shutil.copytree(STORED, Path("runs", name)) / "result.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    os.utime("runs/old/result.json", (1, 1))
    assert [older for *_, older in report_rows()] == ["False", "True"]


def test_a_row_that_a_later_run_replaced_says_so():
    for head in ("cosine", "euclidean"):
        last = fsz.run("protonet", head=head, label="mine", dataset=features(), split="all")
    labels = {label for label, *_ in report_rows()}
    (older,) = labels - {"mine"}
    assert older.startswith("mine (older") and last.recipe_key[:6] not in older


@pytest.mark.parametrize("name", ["model", "scores", "exhibits"])
def test_a_rerun_mends_a_damaged_file(run, name):
    first = run("mahinet", out="here")
    path = Path(f"here/{name}.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    again = run("mahinet", out="here")
    assert not path.read_bytes().endswith(b"?")
    assert run(checkpoint=again.directory).accuracy == first.accuracy


def test_a_name_that_is_not_utf8_is_stored(run, photos):
    folder = shutil.copytree(photos, os.fsdecode(b"fot\xf6s"))
    assert fsz.load_result(run(dataset=folder, label=folder).directory).dataset == r"fot\udcf6s"
