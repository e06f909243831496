"""The inner loop, against learn2learn and against itself."""

import copy
import math
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import fsz
from conftest import SMALL, features
from fsz import testing
from fsz_plugins import inner_pass
from fsz_plugins.episode_passes import view
from fsz_plugins.gradient_steps import GradientSteps
from fsz_plugins.learners.meta import Maml, Reptile


@pytest.fixture
def l2l():
    if os.environ.get("CI"):
        import learn2learn

        return learn2learn
    return pytest.importorskip("learn2learn")


def subject_of(method="maml", **adapter):
    return testing.Subject(method, budget="paper", set=SMALL | {"adapter": {"steps": 3} | adapter})


def one_draw(subject, episodes):
    return SimpleNamespace(episodes=lambda *_: (episodes, subject.labels()[: len(episodes)]))


def plain_network(model):
    """The same weights as ordinary layers."""
    blocks = copy.deepcopy(model.backbone.blocks)
    layers = [layer for b in blocks for layer in (b.conv, b.norm, b.activation, b.pool)]
    return nn.Sequential(*layers, nn.Flatten(), copy.deepcopy(model.head.layer)).train()


@pytest.mark.parametrize("order", [1, 2])
def test_adapted_weights_and_meta_gradient_match_learn2learn(l2l, order):
    subject = subject_of(order=order, statistics="batch")
    model, episode, labels = subject.model().train(), subject.episodes()[:1], subject.labels()[:1]
    maml = l2l.algorithms.MAML(plain_network(model), lr=0.1, first_order=order == 1)
    learner = maml.clone()
    for _ in range(3):
        learner.adapt(
            F.cross_entropy(learner(episode.support[0].flatten(0, 1)), episode.support_labels()[0])
        )
    expected = F.cross_entropy(learner(episode.query[0]), labels[0])
    expected.backward()

    adapted = [weight[0] for weight in model.adapter.adapted_weights(model, episode).values()]
    assert_close(adapted, list(learner.parameters()))
    assert not torch.allclose(adapted[0], next(model.parameters()))
    loss = model.loss(episode, labels)
    loss.backward()
    assert_close(loss, expected)
    assert_close([w.grad for w in model.parameters()], [w.grad for w in maml.parameters()])


@pytest.mark.parametrize("statistics", ["support", "running"])
def test_conv4s_shortcuts_equal_the_general_handling_of_batchnorm(statistics):
    subject = subject_of(statistics=statistics)
    episodes, fast, general = subject.episodes(), subject.model(), subject.model()
    episodes.mask[0, 1, 2] = False
    for model in (fast, general):
        for block in model.backbone.blocks:
            block.norm.weight.data[0] *= -1
    general.backbone.blocks = plain_network(general)[:-2].eval()
    general.backbone.follows_inner_pass = False
    assert_close(subject.scores(episodes, fast), subject.scores(episodes, general))


def test_reptile_steps_towards_weights_trained_by_plain_sgd():
    subject = subject_of("reptile", optimizer="sgd", lr=0.1, batch_shots=0)
    model, episodes = subject.model(), subject.episodes()
    moved = []
    for support, labels in zip(episodes.support, episodes.support_labels(), strict=True):
        network = plain_network(model)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            F.cross_entropy(network(support.flatten(0, 1)), labels).backward()
            optimizer.step()
        moved.append(list(network.parameters()))
    Reptile().backward(model, one_draw(subject, episodes), 0)
    for weight, first, second in zip(model.parameters(), *moved, strict=True):
        assert_close(weight.grad, weight - (first + second) / 2)


def test_the_papers_reptile_takes_adam_steps_on_minibatches_and_keeps_adams_state():
    subject = subject_of("reptile", batch_shots=2)
    model = subject.model()
    network = plain_network(model)
    adam = torch.optim.Adam(network.parameters(), 1e-3, betas=(0.0, 0.999))
    for seed in (0, 1):
        episode = subject.episodes(seed)[:1]
        network.load_state_dict(plain_network(model).state_dict())
        for shots in ([0, 1], [2, 0], [1, 2]):
            adam.zero_grad()
            logits = network(episode.support[0][:, shots].flatten(0, 1))
            F.cross_entropy(logits, torch.arange(4).repeat_interleave(2)).backward()
            adam.step()
        model.zero_grad()
        Reptile().backward(model, one_draw(subject, episode), 0)
        for weight, adapted in zip(model.parameters(), network.parameters(), strict=True):
            assert_close(weight.grad, weight - adapted)


@pytest.mark.parametrize("method", ["reptile", "meta-sgd", "anil"])
def test_the_papers_forms_pass_the_conformance_checks(method):
    assert testing.failures(method, budget="paper", set=SMALL | {"adapter.test_steps": 2}) == {}


def test_a_meta_learned_head_takes_fewer_ways_and_refuses_more(run):
    small = {"train": {"episodes": 1, "validations": 1, "val_episodes": 2}, "adapter.steps": 1}
    trained = run("maml", small, budget="paper", steps=1, episodes=2)
    assert run(checkpoint=trained.directory, ways=2, episodes=2).ways == 2
    with pytest.raises(fsz.InputError, match=r"up to 4\. Instead, pass --head linear"):
        run(checkpoint=trained.directory, ways=4, episodes=2)


def test_a_head_of_zeros_is_not_tested_with_steps_that_it_never_trained(run):
    settings = {"head.start": "zero", "adapter": {"steps": 1, "test_steps": 3}}
    with pytest.raises(fsz.InputError, match=r"adapter\.steps=2"):
        run("maml", settings)


def test_fine_tuning_starts_as_simpleshot_and_steps_on_other_views():
    subject = testing.Subject("finetune", set=SMALL | {"adapter": {"lr": 1e-12, "steps": 2}})
    model, episode = subject.model(), subject.episodes()[:1]

    def unit(images):
        return F.normalize(model.embed(images) - model.transforms["center"].mean)

    shots, labels = episode.support[0].flatten(0, 1), episode.support_labels()[0]
    centres = unit(shots).view(4, 3, -1).mean(1)
    weights = [
        w.detach().requires_grad_() for w in (7.5 * centres, -3.75 * centres.square().sum(1))
    ]
    for images in (shots, shots.flip(3)):
        loss = 2.5**2 * F.cross_entropy(F.linear(unit(images), *weights) / 2.5, labels)
        slopes = torch.autograd.grad(loss, weights)
        weights = [weight - 4 * slope for weight, slope in zip(weights, slopes, strict=True)]
        weights = [weight.detach().requires_grad_() for weight in weights]
    expected = F.linear(unit(episode.query[0]), *weights).log_softmax(1)
    assert_close(subject.scores(episode, model)[0], expected)


def test_characters_are_shifted_and_never_mirrored():
    image = torch.zeros(1, 1, 1, 1, 28, 28)
    image[..., 10, 5] = 1
    episode = fsz.Episodes(image, torch.ones(1, 1, 1, dtype=torch.bool), image[0], image, 1)
    places = [
        view(episode, fsz.CHARACTERS, step).support.nonzero()[0, -2:].tolist() for step in range(3)
    ]
    assert places == [[10, 5], [11, 6], [9, 4]]
    assert view(episode, fsz.Augmentation(), 1).support.equal(image)


@pytest.mark.parametrize("statistics", ["support", "running", "batch"])
@pytest.mark.parametrize("method", ["maml+hierarchy", "fomaml"])
def test_episodes_adapt_together_as_they_do_one_by_one(monkeypatch, method, statistics):
    subject = subject_of(method, statistics=statistics)
    episodes, outcomes = subject.episodes(), []
    episodes.mask[0, 1, 2] = False
    data = one_draw(subject, episodes)
    for together in (False, True):
        monkeypatch.setattr(GradientSteps, "together", lambda *_, answer=together: answer)
        model = subject.model()
        loss = Maml().backward(model, data, 0)
        outcomes.append([loss, subject.scores(episodes), *(w.grad for w in model.parameters())])
    assert_close(*outcomes)


def test_second_order_gradients_agree_with_finite_differences():
    subject = testing.Subject("maml+hierarchy", set=SMALL | {"adapter": {"statistics": "support"}})
    model, episodes = subject.model(), subject.episodes()[:1]
    model.loss(episodes, subject.labels()[:1]).backward()
    directions = [torch.randn_like(weight) for weight in model.parameters()]
    losses = []
    for sign in (1, -1):
        shifted = subject.model()
        with torch.no_grad():
            for weight, direction in zip(shifted.parameters(), directions, strict=True):
                weight += sign * 1e-9 * direction
            losses.append(shifted.loss(episodes, subject.labels()[:1]))
    slope = sum((w.grad * d).sum() for w, d in zip(model.parameters(), directions, strict=True))
    assert_close(slope, (losses[0] - losses[1]) / 2e-9, rtol=1e-4, atol=1e-4)


def test_only_batch_statistics_are_transductive(run):
    subject = subject_of(statistics="batch")
    episodes = subject.episodes()
    alone = subject.scores(replace(episodes, query=episodes.query[:, :2]))
    assert not torch.allclose(alone, subject.scores(episodes)[:, :2])
    assert testing.failures("maml", budget="paper", set=SMALL) == {}
    assert run("finetune", {"adapter.statistics": "batch"}, episodes=2).transductive
    assert not run("finetune", episodes=2).transductive


def test_the_coarse_mlp_is_among_the_adapted_weights():
    subject = subject_of("maml+hierarchy")
    model, name = subject.model(), "wrappers.hierarchy.mlp.weight"
    adapted = model.adapter.adapted_weights(model, subject.episodes())
    assert not torch.allclose(adapted[name][0], model.get_parameter(name))


@pytest.mark.parametrize("backbone", ["resnet12", "timm/test_resnet"])
def test_adapting_a_resnet_lowers_its_support_loss(backbone):
    narrow = {"backbone.widths": [4, 4, 8, 8]} if backbone == "resnet12" else {}
    narrow = narrow or {"backbone.pretrained": False}

    def support_loss(steps):
        adapter = {
            "adapter": {"steps": steps, "lr": 0.01},
            "head": {"name": "linear", "start": "zero"},
        }
        subject = testing.Subject("fomaml", backbone=backbone, budget="paper", set=narrow | adapter)
        episode = subject.episodes()[:1]
        episode = replace(episode, query=episode.support.flatten(1, 2))
        return subject.model().loss(episode, episode.support_labels()).item()

    assert support_loss(0) == pytest.approx(math.log(4))
    assert support_loss(2) < support_loss(1) < math.log(4)


@pytest.mark.parametrize("name", ["CNN4", "OmniglotCNN", "ResNet12"])
def test_learn2learn_models_serve_as_backbones(l2l, run, name):
    small = {"train": {"ways": 2, "shots": 1, "validations": 0}}
    assert run(set=small, backbone=f"l2l/{name}", steps=1).parameters > 100_000


def test_without_learn2learn_its_backbones_say_how_to_get_it(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "learn2learn.vision", None)
    with pytest.raises(fsz.InputError, match=r"python -m fsz_plugins\.install_learn2learn"):
        run(backbone="l2l/CNN4")


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_efficientnet_gn", "test_nfnet"])
def test_any_backbones_episodes_adapt_together_as_one_by_one(monkeypatch, name):
    settings = {"backbone.pretrained": False, "adapter": {"steps": 1, "statistics": "support"}}
    subject = testing.Subject("maml", backbone=f"timm/{name}", set=settings)
    data = SimpleNamespace(episodes=lambda *_: (subject.episodes(), subject.labels()))
    outcomes = []
    for together in (False, True):
        monkeypatch.setattr(GradientSteps, "together", lambda *_, answer=together: answer)
        model = subject.model()
        outcomes.append([Maml().backward(model, data, 0), *(w.grad for w in model.parameters())])
    assert_close(*outcomes)


@pytest.mark.parametrize("backbone", ["conv4", "resnet12"])
def test_a_gradient_that_is_differentiated_again_pools_with_indices(backbone):
    """On MPS, the other form is an operator of its own, whose gradient has no derivative."""
    plain_calls = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == "max_pool2d":
                plain_calls.append(inner_pass.current().twice)
            return func(*args, **(kwargs or {}))

    narrow = {"backbone.widths": [4, 4]} if backbone == "resnet12" else SMALL
    subject = testing.Subject("maml", backbone=backbone, set=narrow)
    with Spy():
        subject.model().loss(subject.episodes()[:1], subject.labels()[:1])
    assert set(plain_calls) == {False}


@pytest.mark.parametrize("method", ["finetune", "reptile", "transductive-finetune"])
def test_fine_tuning_does_not_favour_the_class_with_most_shots(method):
    data = features(8, 110, dim=32, spread=1.0)
    vectors, labels = np.asarray(data.vectors, "f"), np.array(data.labels)
    place = np.arange(len(labels)) % 110
    known, asked = place < np.where(labels == "c000", 100, 3), place >= 100
    classifier = fsz.Classifier(method=method, backbone="identity")
    classifier.fit(vectors[known], labels[known])
    assert classifier.score(vectors[asked], labels[asked]) > 0.9
