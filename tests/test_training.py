import os
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image

import fsz
from conftest import FROM_SCRATCH, SMALL, features, plan_of, same_weights, weights_of
from fsz import testing
from fsz.data.augment import augment
from fsz.evaluate.evaluator import Evaluator
from fsz.train.trainer import Trainer
from fsz.train.training import train

METHODS = FROM_SCRATCH


@pytest.fixture
def stoppable():
    """A shell's background jobs ignore Ctrl-C, and SIGTERM would end the tests."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(number, signal.default_int_handler) for number in numbers]
    yield
    for number, handler in zip(numbers, previous, strict=True):
        signal.signal(number, handler)


def brief(method):
    """Options that keep the slower methods' validation short."""
    stages = testing.Subject(method).settings.stages
    return {stage: {"val_episodes": 2, "validations": 1} for stage in stages}


@pytest.mark.parametrize("method", METHODS)
def test_every_method_trains_with_the_hierarchy_whose_weights_learn(run, method):
    name = method if method == "mahinet" else f"{method}+hierarchy"
    options = {"protocol": "supervised"} if method == "classifier" else {"episodes": 2}
    result = run(name, brief(method) | {"hierarchy.refit": False}, **options)
    assert weights_of(result)["wrappers.hierarchy.mlp.weight"].abs().min() > 0
    assert not any("Never trained" in note for note in result.notes)


@pytest.mark.parametrize("method", ["maml", "reptile"])
def test_a_meta_stage_moves_the_wrappers_weights_too(run, method):
    settings = brief(method)
    before = run(f"{method}+hierarchy", settings | {"train.steps": 0}, episodes=2)
    after = run(f"{method}+hierarchy", settings, episodes=2)
    name = "wrappers.hierarchy.mlp.weight"
    assert not weights_of(after)[name].equal(weights_of(before)[name])
    assert [(stage.learner, stage.reused) for stage in after.stages] == [
        ("supervised", True),
        (method, False),
    ]


@pytest.mark.parametrize("budget", ["quick", "paper"])
@pytest.mark.parametrize("method", METHODS)
def test_every_budget_resolves(photos, method, budget):
    protocol = "supervised" if method == "classifier" else "episodic"
    assert plan_of(method=method, dataset=photos, budget=budget, protocol=protocol).learns


def test_the_paper_budget_trains_on_the_evaluated_shape(photos):
    config = plan_of(
        method="mahinet", dataset=photos, budget="paper", ways=4, shots=3
    ).model.settings.config()
    assert (config["train.ways"], config["train.shots"], config["train.steps"]) == (4, 3, 25_000)


@pytest.mark.parametrize("method", ["protonet", "mahinet"])
def test_training_learns_to_ignore_noise(method):
    data = features(60, 12, dim=4, spread=0.1)
    noise = np.random.default_rng(1).normal(0, 2, (720, 12))
    data = fsz.Features(np.hstack([data.vectors, noise]), data.labels, coarse=[0] * 720)
    options = {"dataset": data, "backbone": torch.nn.Linear(16, 16), "set": {"train.lr": 0.02}}
    before, after = (fsz.run(method, steps=steps, **options).accuracy for steps in (0, 100))
    assert before < 60 < 90 < after


def test_training_and_selection_never_read_a_test_image(photos, monkeypatch):
    plan, read = plan_of(dataset=photos, steps=4, set=SMALL), set()
    original = plan.dataset.store.read
    monkeypatch.setattr(
        plan.dataset.store, "read", lambda rows: read.update(rows) or original(rows)
    )
    train(plan)
    assert (
        set(plan.division.val.rows) < read <= {*plan.division.train.rows, *plan.division.val.rows}
    )
    assert not read & set(plan.division.test.rows)


def test_the_best_validation_checkpoint_is_kept(run, monkeypatch):
    scores, states = iter([50, 90, 70, 60]), []

    def validate(self, tasks):
        states.append({name: weight.clone() for name, weight in self.model.state_dict().items()})
        return next(scores)

    monkeypatch.setattr(Trainer, "validate", validate)
    result = run(steps=8)
    assert result.stages[0].selected_step == 4
    assert same_weights(weights_of(result), states[1])


def test_a_diverged_training_is_an_error(run):
    with pytest.raises(fsz.FszError, match=r"diverged.*train\.lr"):
        run(set={"train": {"optimizer": "sgd", "lr": 1e30, "validations": 0}}, steps=10)


def test_a_model_is_reused_only_when_nothing_that_trains_it_changed(run):
    first = run()
    again = run(ways=4, shots=1, seed=5, episodes=7, split="val")
    assert (first.stages[0].reused, again.stages[0].reused) == (False, True)
    assert same_weights(weights_of(first), weights_of(again))
    for change in ({"train_seed": 1}, {"steps": 4}, {"set": {"head.scale": 2}}, {"image_size": 32}):
        assert not run(**change).stages[0].reused


def test_a_replaced_image_is_never_served_stale(run, photos, tmp_path):
    copy = shutil.copytree(photos, tmp_path / "copy")
    victim = next(copy.rglob(run(dataset=copy).drawn_split["train"][0])) / "0.png"
    victim.with_suffix(".bmp").write_bytes(b"")
    victim.unlink()
    victim, keys = victim.with_suffix(".bmp"), set()
    for colour in ("red", "blue"):  # the same size, and the same modification time
        Image.new("RGB", (28, 28), colour).save(victim)
        os.utime(victim, (0, 0))
        result = run(dataset=copy)
        assert not result.stages[0].reused
        keys.add(result.run_key)
    assert len(keys) == 2


def test_training_is_repeatable_and_leaves_the_callers_randomness_alone(run, tmp_path):
    state = torch.get_rng_state()
    first = weights_of(run("mahinet"))
    assert torch.get_rng_state().equal(state)
    shutil.rmtree(tmp_path / "cache")
    torch.manual_seed(99)
    assert same_weights(first, weights_of(run("mahinet", out="again")))


@pytest.mark.parametrize(
    ("method", "options", "stop", "number"),
    [
        ("mahinet", {}, 3, signal.SIGINT),
        ("protonet", {}, 4, signal.SIGTERM),
        ("maml", {"episodes": 2}, 8, signal.SIGINT),
        ("reptile", {"episodes": 2}, 8, signal.SIGINT),
        ("mahinet", {"protocol": "supervised", "shots": 6}, 9, signal.SIGTERM),
    ],
)
def test_an_interrupted_training_resumes_to_the_same_weights(
    run, stoppable, monkeypatch, tmp_path, method, options, stop, number
):
    settings = {"memory.batch": 32} if "protocol" in options else brief(method)
    if method == "protonet":
        settings["backbone.width"] = 16  # wide enough for Muon, whose momentum must resume too
    whole = run(method, settings, steps=6, out="whole", **options)
    shutil.rmtree(tmp_path / "cache" / "models")
    steps, original = [], Trainer.step

    def step(self):
        steps.append(self.done)
        if len(steps) == stop:
            signal.raise_signal(number)
        original(self)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        run(method, settings, steps=6, out="resumed", **options)
    resumed = run(method, settings, steps=6, out="resumed", **options)
    assert steps == list(range(6)) * len(whole.stages)
    assert same_weights(weights_of(whole), weights_of(resumed))
    assert resumed.stages[-1].losses == whole.stages[-1].losses


def test_damaged_cache_entries_are_rebuilt(run, tmp_path):
    first = run()
    for number, pattern in enumerate(["*.pixels", "*.index", "*.safetensors"]):
        (path,) = (tmp_path / "cache").rglob(pattern)
        content = bytearray(path.read_bytes())
        content[-40] ^= 1
        path.write_bytes(content)
        again = run(out=f"again{number}")
        assert (again.run_key, again.accuracy) == (first.run_key, first.accuracy)
        assert path.read_bytes() != content


def test_a_finished_run_is_not_evaluated_again(run, monkeypatch):
    first = run()
    monkeypatch.delattr(Evaluator, "score")
    assert run() == first


def test_a_fitted_transform_sees_only_training_classes(run, photos):
    result = run(set={"transforms": ["center", "l2"]}, backbone="identity")
    subset = plan_of(dataset=photos).division.train
    expected = subset.dataset.store.read(subset.rows).mean(0).transpose(2, 0, 1).ravel() / 255
    assert np.allclose(weights_of(result)["transforms.center.mean"], expected, atol=1e-5)


def test_only_datasets_that_allow_it_are_flipped():
    images = torch.zeros(200, 1, 28, 28)
    images[..., 2:10] = 1

    def flipped(how):
        moved = augment(images, how, torch.Generator())
        return (moved[..., 14:].sum((1, 2, 3)) > moved[..., :14].sum((1, 2, 3))).float().mean()

    assert flipped(fsz.CHARACTERS) == 0
    assert 0.3 < flipped(fsz.PHOTOS) < 0.7


@pytest.mark.parametrize("method", ["mahinet", "simpleshot"])
def test_a_compiled_stage_trains_as_a_plain_one(run, monkeypatch, method):
    graphs, compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda f, **_: compile(f, backend=counting, fullgraph=True)
    )
    stage = "train" if method == "mahinet" else "pretrain"
    plain, compiled = (run(method, {f"{stage}.compile": on}, steps=13) for on in (False, True))
    assert len(graphs) == 2
    torch.testing.assert_close(weights_of(compiled), weights_of(plain))
    with pytest.raises(fsz.InputError, match="cannot follow"):
        run("maml", {"train.compile": True})
