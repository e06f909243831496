"""The fast ways to features give the plain way's."""

import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from conftest import SMALL, plan_of, same_weights, weights_of
from fsz import testing
from fsz.data.pixels.preprocessing import enlarge
from fsz.evaluate.embedding import enlarged
from fsz.model import precision
from fsz.runtime.tensors import load_tensors, save_tensors
from fsz.runtime.threads import ahead
from fsz_plugins.backbones import winograd


@pytest.fixture
def with_winograd(monkeypatch):
    calls, convolve = [], winograd.convolve
    monkeypatch.setattr(winograd, "suits_this_processor", lambda: True)
    monkeypatch.setattr(winograd, "convolve", lambda *args: calls.append(1) or convolve(*args))
    yield
    assert calls


@given(st.integers(5, 45), st.integers(1, 3), st.integers(1, 5), st.integers(1, 5), st.booleans())
def test_winograds_convolution_is_the_direct_one(side, count, inputs, outputs, with_gradients):
    torch.manual_seed(side)
    images, kernel = torch.randn(count, inputs, side, side), torch.randn(outputs, inputs, 3, 3)
    with torch.set_grad_enabled(with_gradients):
        fast = winograd.convolve(images, winograd.at_points(kernel, side))
    assert_close(fast, F.conv2d(images, kernel, padding=1), atol=3e-4, rtol=0)


def test_winograd_leaves_a_meta_gradient_as_it_was(with_winograd, monkeypatch):
    subject = testing.Subject("maml", set={"backbone.width": 48, "adapter.steps": 1})
    gradients = []
    for _ in range(2):
        model = subject.model()
        model.loss(subject.episodes()[:1], subject.labels()[:1]).backward()
        gradients.append([weight.grad for weight in model.parameters()])
        monkeypatch.setattr(winograd, "suits_this_processor", lambda: False)
    assert_close(*gradients)


def frozen_timm(photos, name, **options):
    plan = plan_of(
        dataset=photos, backbone=f"timm/{name}", set={"backbone.pretrained": False}, **options
    )
    return plan.model.requires_grad_(False)


def test_a_frozen_resnets_stand_in_gives_its_features(photos, with_winograd):
    model, images = frozen_timm(photos, "resnet10t", image_size=96), torch.rand(2, 3, 96, 96)
    fast = precision.encoder(model, "float32", images.device)
    assert_close(fast(images), model.embed(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", ["protonet", "ld-protonet"])
def test_a_frozen_vits_stand_in_gives_its_features(photos, method):
    model = frozen_timm(photos, "test_vit", method=method, image_size=32)
    images = torch.rand(2, 3, 32, 32)
    assert_close(precision.encoder(model, "float32", images.device)(images), model.embed(images))


@given(st.integers(1, 40), st.integers(0, 90), st.sampled_from([1, 3]))
def test_a_gpu_enlarges_as_pillow_does(side, more, channels):
    pixels = np.random.default_rng(side).integers(0, 256, (side, side, channels), np.uint8)
    ours = enlarged(torch.from_numpy(pixels)[None], side + more)[0].numpy().astype(int)
    differences = abs(ours - enlarge(pixels, side + more))
    assert differences.max() <= 2
    assert differences.mean() < 0.05


@given(st.integers(0, 30), st.integers(1, 4))
def test_work_ahead_keeps_its_order_and_a_bounded_lead(count, threads):
    started = []
    jobs = (started.append(job) or job for job in range(count))
    for job, answer in enumerate(ahead(lambda job: -job, jobs, threads)):
        assert answer == -job
        assert len(started) <= job + 2 * threads + 1
    assert len(started) == count


class Pretrained(fsz.Backbone):
    """With a large `offset`, half precision loses the differences between images."""

    pretraining = "nothing"

    def __init__(self, offset: float = 0.0):
        super().__init__()
        self.offset, self.layer = offset, torch.nn.Conv2d(3, 8, 7, 7).requires_grad_(False)

    def forward(self, images):
        return (self.layer(images - 0.5) + self.offset).flatten(1)


@pytest.fixture
def with_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: True)


def test_bfloat16_is_used_where_it_is_fast_and_harmless(run, with_bfloat16):
    fast, exact = run(backbone=Pretrained), run(backbone=Pretrained, precision="float32")
    assert (fast.precision, exact.precision) == ("bfloat16", "float32")
    assert fast.accuracy == pytest.approx(exact.accuracy, abs=0.2)
    assert fsz.load_result(fast.directory).model_dump()["precision"] == "bfloat16"
    assert run(backbone=Pretrained, set={"backbone.offset": 50}).precision == "float32"
    assert run(steps=0).precision == "float32"
    with pytest.raises(fsz.InputError, match="is for a frozen backbone"):
        run(precision="bfloat16")


def test_each_precision_has_its_own_cache_and_a_checkpoint_keeps_its_own(
    run, photos, with_bfloat16, monkeypatch
):
    torch.save(plan_of(dataset=photos, set=SMALL).model.backbone.state_dict(), "weights.pt")
    names = ["float32", "bfloat16"]
    runs = [run(set={"backbone.weights": "weights.pt"}, precision=name) for name in names]
    assert len(list(Path("cache/features").glob("*.rows"))) == 2
    assert same_weights(*map(weights_of, runs))
    assert [run(checkpoint=each.directory).precision for each in runs] == names
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda device: False)
    assert run(checkpoint=runs[1].directory).precision == "float32"


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loaded_tensors_do_not_keep_their_file_mapped(tmp_path):
    """Windows could then not replace a snapshot that training resumed from."""
    save_tensors(tmp_path / "snapshot", {"weight": torch.ones(9999)}, {})
    tensors, _ = load_tensors(tmp_path / "snapshot")
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert tensors["weight"].sum() == 9999


def test_commands_import_no_library_that_they_do_not_use(run, photos):
    script = """
import os, sys, fsz.cli
assert "torch" not in sys.modules
try:
    fsz.cli.main()
finally:
    assert os.environ["GOMP_SPINCOUNT"]
    assert not {"timm", "sklearn", "torchvision", "matplotlib"} & set(sys.modules)
"""
    checkpoint = ["--checkpoint", run().directory]
    for command in (
        ["run", *checkpoint, "--dataset", photos],
        ["predict", *checkpoint, "--support", photos, photos / "group0"],
    ):
        done = subprocess.run([sys.executable, "-c", script, *command], capture_output=True)
        assert done.returncode == 0, done.stderr


def test_a_fitted_classifier_survives_pickling(run, photos):
    classifier = fsz.Classifier(run().directory).fit(photos)
    before = classifier.predict_proba(photos / "group0")
    assert (pickle.loads(pickle.dumps(classifier)).predict_proba(photos / "group0") == before).all()
