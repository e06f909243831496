"""What a GPU would run, on a machine without one."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch

import fsz
from conftest import FROM_SCRATCH, PRETRAINED, plan_of
from fake_gpu import CUDA, fake_gpu, moved
from fsz.evaluate import bank, evaluator
from fsz.evaluate.evaluator import Evaluator
from fsz.model.recipe import method_settings
from fsz.model.stages import stages_of
from fsz.plugins.registry import Registry
from fsz.runtime.memory import peak_bytes
from fsz.settings.request import RunOptions
from fsz.train import stage_cache

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch has no CUDA code")

BACKBONES = {
    "conv4": {},
    "resnet12": {"backbone.widths": [16, 16]},
    "resnet18": {},
    "timm/test_resnet": {"backbone.pretrained": False},
}


@pytest.fixture(autouse=True)
def decoded_once(isolated, photos, monkeypatch):
    monkeypatch.setenv("FSZ_CACHE_DIR", str(photos.parent / "cache"))


def brief(method, photos, backbone, **options):
    """With two episodes a step, and one turn of each inner loop."""
    settings = method_settings(Registry(), RunOptions.parse({"method": method} | options))
    changes = dict(BACKBONES.get(backbone, {"backbone.pretrained": False}))
    for key in settings.config():
        if key in ("adapter.steps", "head.steps", "head.sinkhorn_steps"):
            changes[key] = 1
        elif key.endswith(".episodes"):
            changes[key] = 2
    return plan_of(method=method, dataset=photos, backbone=backbone, set=changes, **options)


def train_and_score(plan):
    stage = stages_of(plan.model, 0)[-1]
    draw = plan.tasks.draw(0, min(2, plan.tasks.count))
    with fake_gpu():
        stage = stage._replace(model=moved(stage.model))
        trainer = stage_cache.trainer_of(stage, replace(plan, device=CUDA))
        trainer.learner.start(trainer.model, trainer.data)
        trainer.step()
        gradients = [w.grad for w in trainer.optimizers.weights if w.grad is not None]
        assert gradients
        assert {gradient.device for gradient in gradients} == {CUDA}
        ways, confidence = Evaluator(moved(plan.model), CUDA).predict(plan.tasks, draw)
        assert ways.device == confidence.device == CUDA
        assert ways.shape == draw.query.shape
    return trainer


ON_EVERY_BACKBONE = ("mahinet", "relationnet", "ld-protonet", "maml", "reptile", "finetune", "rfs")


@pytest.mark.parametrize(
    ("method", "backbone"),
    [
        *((method, "conv4") for method in FROM_SCRATCH),
        *itertools.product(ON_EVERY_BACKBONE, list(BACKBONES)[1:]),
    ],
)
def test_a_step_and_a_batch_stay_on_the_gpu(photos, method, backbone):
    options = {"protocol": "supervised"} if method == "classifier" else {}
    train_and_score(brief(method, photos, backbone, **options))


@pytest.mark.parametrize("backbone", ["conv4", "timm/test_vit"])
def test_the_papers_maml_and_a_hierarchy_stay_on_the_gpu(photos, backbone):
    train_and_score(brief("maml+hierarchy", photos, backbone, budget="paper", image_size=32))


@pytest.mark.parametrize("method", PRETRAINED)
def test_methods_for_pretrained_backbones_stay_on_the_gpu(photos, tiny_clip, method, monkeypatch):
    tunes = {"backbone.lora": 1, "adapter.steps": 1} if method in ("pmf", "lora") else {}
    changes = {"backbone.layers": [0.5]} | tunes
    plan = plan_of(
        method=method, dataset=photos, backbone=tiny_clip, set=changes, precision="float32"
    )
    names = np.zeros((len(plan.tasks.support.classes), plan.model.context.dim), np.float32)
    monkeypatch.setattr(bank, "_cache_path", lambda *_: None)  # a cache is on the host
    monkeypatch.setattr(evaluator, "name_features", lambda *_: fsz.upload(names, CUDA))
    draw = plan.tasks.draw(0, 2)
    with fake_gpu():
        assert Evaluator(moved(plan.model), CUDA).predict(plan.tasks, draw)[0].device == CUDA


def test_mahinets_memory_stays_on_the_gpu_through_an_epoch(photos):
    trainer = train_and_score(brief("mahinet", photos, "conv4", protocol="supervised"))
    assert trainer.data.steps_per_epoch(trainer.learner.batch) == 1


def test_the_fake_gpu_notices_waiting_and_mixing():
    with fake_gpu():
        x = torch.ones(2, device=CUDA)
        for mistake in (x.cpu, lambda: bool(x[0]), lambda: x[x > 0], lambda: x + torch.ones(2)):
            with pytest.raises((AssertionError, RuntimeError)):
                mistake()


def test_maml_takes_as_many_episodes_at_once_as_fit(photos):
    plan = brief("maml", photos, "conv4", budget="paper", image_size=84)
    stage, peaks = stages_of(plan.model, 0)[-1], {}
    stage.learner.episodes = 6
    for free in (2 << 30, 64 << 30):
        with fake_gpu(free):
            on_gpu = stage._replace(model=moved(stage.model), learner=replace(stage.learner))
            trainer = stage_cache.trainer_of(on_gpu, replace(plan, device=CUDA))
            peaks[free] = peak_bytes(trainer.step)
    assert 1 << 30 < peaks[2 << 30] < 2 << 30 < peaks[64 << 30]


def test_a_frozen_backbone_embeds_small_images_without_waiting(photos):
    options = {"backbone": torch.nn.Conv2d(3, 4, 3).requires_grad_(False), "image_size": 64}
    plan = plan_of(dataset=photos, **options)
    assert isinstance(plan.dataset.store.read_unenlarged(np.arange(2)), list)
    draw = plan.tasks.draw(0, 2)
    with fake_gpu():
        assert Evaluator(moved(plan.model), CUDA).predict(plan.tasks, draw)[0].device == CUDA
