import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsz
from conftest import SMALL, compile_in_two_columns, draw_images, features, plan_of
from fsz.evaluate.embedding import Embedder
from fsz.model.recipe import image_size_of, method_settings
from fsz.plugins.registry import Registry
from fsz.search.choices import row_of
from fsz.search.proposals import Proposals
from fsz.search.trials import Trials
from fsz.settings.request import RunOptions
from fsz.settings.space import Range, parse_space
from fsz.train.trainer import Trainer

PLUGIN = """
import os, pathlib, signal, torch, fsz

class Minkowski(fsz.Head):
    def __init__(self, p: float = 1.0):
        super().__init__()
        self.p = p

    def forward(self, query, task):
        if self.p == 13:
            raise ValueError("unlucky")
        if len(list(pathlib.Path().glob("killed/trials/*.json"))) == int(os.environ.get("DIE", -1)):
            os.kill(os.getpid(), signal.SIGKILL)
        return fsz.best_slot(-torch.cdist(query, task.slots.flatten(1, 2), self.p), task.slot_mask)

@fsz.hookimpl
def fsz_heads():
    return [fsz.Entry("minkowski", "", Minkowski)]
"""
SPLITS = ["train"] * 50 + ["val"] * 60 + ["test"] * 60


@pytest.fixture
def tune():
    Path("idea.py").write_text(PLUGIN)

    def call(search=None, **options):
        usual = {"dataset": features(17, splits=SPLITS), "episodes": 10, "shots": 2, "trials": 5}
        usual |= {"plugins": ["idea.py"], "head": "minkowski"}
        return fsz.tune("protonet", search or {"head.p": "0.2..9"}, **usual | options)

    return call


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1, 2,3,", [1, 2, 3]),
        ("mean,mean+all,mean", ["mean", "mean+all"]),
        ('[["l2"], ["center", "l2"]]', [["l2"], ["center", "l2"]]),
        ("true,false", [True, False]),
        ("../a.pt,../b.pt", ["../a.pt", "../b.pt"]),
        ("1..5", Range(1, 5, log=False)),
        ("1e-4 .. 1E-1", Range(1e-4, 0.1, log=True)),
        ("0..1.5", Range(0, 1.5, log=False)),
        ("-1..100", Range(-1, 100, log=False)),
        (".5..50:linear", Range(0.5, 50, log=False)),
        ("2..3:LOG", Range(2, 3, log=True)),
    ],
)
def test_the_forms_of_a_search(text, values):
    assert parse_space({"head.x": text}) == {"head.x": values}


@given(st.integers(1, 14), st.integers(1, 5), st.sampled_from(["1..4", "1..40", "0.01..3", "a,b"]))
def test_proposals_are_distinct_within_the_space_and_follow_from_the_scores(trials, size, text):
    space = parse_space({"x": text, "y": "[[1], [2], [3]]"})

    def search():
        proposals, found = Proposals(space, trials, None), []
        while choices := proposals.next_ones(size):
            for choice in choices:
                proposals.tell(choice, len(str(choice)))
            found += choices
        return found

    found, x = search(), space["x"]
    assert (
        len(set(map(str, found))) == len(found) == min(trials, {"1..4": 12, "a,b": 6}.get(text, 99))
    )
    assert all(x.low <= c["x"] <= x.high if isinstance(x, Range) else c["x"] in x for c in found)
    assert search() == found


def test_the_search_closes_in_on_an_optimum():
    proposals, errors = Proposals(parse_space({"x": "1e-4..100"}), 40, None), []
    while choices := proposals.next_ones(4):
        for choice in choices:
            errors.append(abs(np.log10(choice["x"] / 0.3)))
            proposals.tell(choice, 100 - errors[-1])
    assert min(errors) < 0.1 and np.median(errors[-20:]) < np.median(errors[:10]) / 2


def test_the_winner_is_the_best_on_validation_and_its_row_repeats_its_test(tune):
    done = tune(shots=[1, 2])
    same = {"dataset": features(17, splits=SPLITS), "episodes": 10, "shots": [1, 2]}
    for trial in done.trials:
        entry = {"method": "protonet", "head": "minkowski", "set": trial.settings}
        alone = fsz.compare([entry], plugins=["idea.py"], split="val", **same).results
        assert trial.score == pytest.approx(np.mean([run.accuracy for run in alone]))
    assert done.trials[0].settings == {"head.p": 1.0}  # the head's own
    assert done.winner.score == done.to_dataframe().score.max()
    again = fsz.compare([done.name], plugins=["idea.py", done.file], **same).results
    assert [r.run_key for r in again] == [r.run_key for r in done.test.results]
    assert {(r.split, r.tried, r.config["head.p"]) for r in again} == {
        ("test", 5, done.winner.settings["head.p"])
    }
    assert len(list(done.test.directory.rglob("result.json"))) == 2
    with pytest.raises(fsz.InputError, match="that the search on features chooses by"):
        plan_of(
            method=done.name, plugins=["idea.py", done.file], dataset=same["dataset"], split="all"
        )


@pytest.mark.parametrize("dataset", ["glyphs", "mcfs-omniglot", "tiny-imagenet"])
@pytest.mark.parametrize(
    "options",
    [
        {"method": "protonet", "set": {"train.lr": 0.3, "train.steps": 7}, "steps": 5},
        {"method": "mahinet", "head": "cosine", "set": {"hierarchy": False}, "image_size": 40},
        {"method": "protonet+hierarchy", "backbone": "resnet12", "set": {"hierarchy.worth": 2}},
        {"method": "baseline++", "steps": 2, "set": {"transforms": "center,l2"}},
        {"method": "maml", "budget": "paper", "set": {"adapter.steps": 2}},
    ],
    ids=lambda options: options["method"],
)
def test_a_row_is_the_method_that_its_options_made(options, dataset):
    asked = RunOptions.parse(options | {"dataset": dataset})
    registry = Registry(rows={"row": row_of(asked, Registry())})
    plain = RunOptions(method="row", dataset=dataset, budget=asked.budget)
    assert method_settings(registry, plain) == method_settings(registry, asked)
    assert image_size_of(registry, plain) == asked.image_size


def test_trials_share_their_training_and_embed_no_image_twice(tune, photos, monkeypatch):
    trainings, images = [], []
    train, embed = Trainer.run, Embedder.__call__
    monkeypatch.setattr(Trainer, "run", lambda self: trainings.append(1) or train(self))
    monkeypatch.setattr(Embedder, "__call__", lambda s, x: images.append(len(x)) or embed(s, x))
    options = {"dataset": photos, "steps": 2, "set": SMALL, "shots": 2, "episodes": 30, "ways": 6}
    done = fsz.tune(
        "simpleshot", {"head.p": [1, 2, 3, 4]}, head="minkowski", plugins=["idea.py"], **options
    )
    assert [trial.error for trial in done.trials] == [None] * 4
    # The winner's own run fits its centre again.
    assert (len(trainings), sum(images)) == (1, 8 * (19 + 5 + 19 + 6))


def test_other_test_images_change_no_trial(tune):
    names = [f"{split}/{split}{n}" for split in ("train", "val", "test") for n in range(5)]
    data = draw_images(Path("data"), names, side=8, noise=200)
    first = tune(dataset=data, backbone="identity", out="first")
    shutil.rmtree(data / "test")
    draw_images(data, names[10:], side=8, noise=20, seed=1)
    second = tune(dataset=data, backbone="identity", out="second")
    assert first.to_dataframe().equals(second.to_dataframe())
    assert first.to_dataframe().score.nunique() > 1
    assert first.winner.settings == second.winner.settings
    assert first.test.results[0].accuracy < second.test.results[0].accuracy


def test_a_killed_search_keeps_its_trials_and_ends_as_an_unbroken_one(
    tune, cli, photos, monkeypatch
):
    command = ["tune", "--plugin", "idea.py", "--method", "protonet", "--head", "minkowski"]
    command += ["--backbone", "identity", "--dataset", str(photos), "--episodes", "3", "--json"]
    command += ["--search", "head.p=0.01..9", "--trials", "14", "--shots", "1"]
    process = [sys.executable, "-m", "fsz", *command, "--out", "killed"]
    assert subprocess.run(process, env=os.environ | {"DIE": "11"}).returncode == -9
    stored = {path: path.stat().st_mtime_ns for path in Path("killed/trials").glob("*.json")}
    scored, figure = [], Trials._figure
    monkeypatch.setattr(Trials, "_figure", lambda *given: scored.append(1) or figure(*given))
    assert len(stored) == 11
    resumed = cli(*command, "--out", "killed").json
    assert len(scored) == 3
    assert resumed["trials"] == cli(*command, "--out", "whole").json["trials"]


def test_an_edited_plugin_repeats_its_trials_and_a_failing_value_loses_no_other(tune):
    first = tune({"head.p": [13, 1, 2]})
    assert [trial.error for trial in first.trials] == ["ValueError('unlucky')", None, None]
    Path("idea.py").write_text(PLUGIN.replace("(-torch", "(torch"))
    assert tune({"head.p": [13, 1, 2]}).winner.score < first.winner.score - 20


def test_across_domains_the_training_data_chooses(tune, photos):
    other = draw_images(Path("other"), "vwxyz", seed=9)
    done = tune(train_dataset=photos, dataset=other, split="all", trials=2, steps=1, set=SMALL)
    (result,) = done.test.results
    assert (list(result.tuned.datasets), result.trained_on) == (["photos"], "photos")
    assert (result.dataset, result.split) == ("other", "all")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "test"}, "never chooses on test data"),
        ({"split": "all"}, "classes that chose it"),
        ({"dataset": features(11, splits=SPLITS[:50] + SPLITS[-60:])}, "on validation data"),
        ({"search": {"split": "val,test"}}, "not part of a method"),
        ({"search": {"seed": "1..9"}}, "not part of a method"),
        ({"search": {"protocol.unknown": "1..9"}}, "not part of a method"),
        ({"search": {"head.q": [1]}}, "Did you mean 'head.p'"),
        ({"search": {"head.p": "1,x"}}, "head.p cannot be 'x'"),
        ({"search": {"head.p": "9..1"}}, "must rise"),
        ({"search": {"head.p": "0..1:log"}}, "above 0"),
        ({"search": {"head.p": "1...9"}}, "as LOW..HIGH"),
        ({"search": {"head.p": (0.1, 9.0)}}, "two values or a range"),
        ({"set": {"head.p": 2}}, "fixed value too"),
        ({"trials": 10**9}, "at most 2,000"),
        ({"name": "mahinet"}, "already"),
        ({"name": "../x"}, "letters"),
        ({"metric": "auroc"}, "open-set"),
        ({"checkpoint": "runs/x"}, "cannot hold a --checkpoint"),
    ],
)
def test_a_bad_search_is_refused_before_any_trial(tune, monkeypatch, options, message):
    monkeypatch.delattr("fsz.search.trials.train")
    with pytest.raises(fsz.InputError, match=message):
        tune(**options)


def test_no_dataset_may_validate_on_anothers_test_classes(tune):
    swapped = features(17, splits=SPLITS[:50] + SPLITS[:49:-1])
    with pytest.raises(fsz.InputError, match=r"test split of features 1 holds classes \(c011"):
        tune(dataset=None, datasets=[features(17, splits=SPLITS), swapped])
    done = tune()
    with pytest.raises(fsz.InputError, match="Tune for features alone"):
        plan_of(method=done.name, plugins=["idea.py", done.file], dataset=swapped)


def test_a_search_among_methods_on_held_out_images():
    options = {"dataset": features(images=20), "protocol": "all-classes", "shots": 2}
    done = fsz.tune(search={"method": "protonet,matching"}, steps=0, name="best", **options)
    assert (
        done.test.results[0].accuracy
        == fsz.run(done.winner.settings["method"], steps=0, **options).accuracy
    )
    with pytest.raises(fsz.InputError, match="holds images that the search"):
        plan_of(method="best", plugins=[done.file], dataset=options["dataset"], ways=2)


def test_a_search_replaces_no_registry_that_it_did_not_write(tune):
    Path("registry.toml").write_text("# mine")
    with pytest.raises(fsz.InputError, match="--overwrite"):
        tune(out=".")
    assert Path("registry.toml").read_text() == "# mine"


def test_from_a_plugin_to_a_papers_table_in_four_commands(tune, cli, photos):
    other = draw_images(Path("pets/train"), [f"g{i % 5}/k{i}" for i in range(30)], seed=1)
    data = f"--dataset {photos} --dataset {other} --shots 1,2 --episodes 9 --steps 2"
    data += " --set backbone.width=8"
    baselines = "--method protonet,mahinet,simpleshot,tim"
    for command in (
        "plugin check --plugin idea.py",
        "tune --plugin idea.py --method simpleshot --head minkowski --search head.p=0.5..4 "
        f"--trials 3 --name mine {data}",
        f"compare --plugin idea.py --plugin runs/mine/registry.toml {baselines},mine {data}",
        r"report runs/comparison --table --latex mine=\textsc{Mine} --output table.tex",
    ):
        outcome = cli(*command.split())
        assert outcome.status == 0, outcome.err
    lines = Path("table.tex").read_text("utf-8").splitlines()
    rows = [line.split(" & ") for line in lines if " & " in line]
    assert [row[0] for row in rows[2:]] == [
        *("protonet", "mahinet", "simpleshot"),
        *(r"tim\textsuperscript{T}", r"{\textsc{Mine}}"),
    ]
    assert rows[1][1:] == [*["1-shot", "2-shot"] * 2, "Mean", "Rank", r"Tried \\"]
    assert [row[-1][0] for row in rows[2:]] == list("11113") and "{pets/train}" in rows[0][2]
    compile_in_two_columns("table.tex", "table*")
    row = tomllib.loads(Path("runs/mine/registry.toml").read_text())["methods"]["mine"]
    assert list(row["search"]["datasets"]) == ["photos", "pets/train"]
