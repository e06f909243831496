"""The standard baselines against EasyFSL, or against their definitions where it has none."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from easyfsl import methods as peer
from easyfsl.modules.attention_modules import MultiHeadAttention
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from conftest import SMALL, features, plan_of, same_weights
from fsz import testing
from fsz.evaluate.evaluator import Evaluator
from fsz.model.stages import stages_of
from fsz.train.stage_cache import trainer_of
from fsz.train.trainer import Trainer
from fsz_plugins import prototypes
from fsz_plugins.heads.dn4 import Dn4
from fsz_plugins.heads.feat import Feat
from test_equations import CONTEXT, MAP, episode, randomised, table

TUNED = {"name": "tuned", "lr": 1e-2, "steps": 30}
STEPS = {"fine_tuning_lr": 1e-2, "fine_tuning_steps": 30}
UNSHIFTED = {"sharpness": 1, "score_shifted": False}
# Our head and transforms with EasyFSL's hyperparameters, and EasyFSL's method.
PAIRS = {
    "simpleshot": ({"name": "cosine"}, [], peer.SimpleShot),
    "finetune-head": (TUNED | {"scale": 1}, [], lambda: peer.Finetune(**STEPS)),
    "tim": (TUNED | {"entropy": 0.1, "marginal": 1}, [], lambda: peer.TIM(**STEPS)),
    "transductive-finetune": (
        TUNED | {"metric": "euclidean", "scale": 1, "entropy": 1},
        [],
        lambda: peer.TransductiveFinetuning(**STEPS),
    ),
    "bd-cspn": ({"name": "bd-cspn", "top": 0} | UNSHIFTED, [], peer.BDCSPN),
    "laplacianshot": (
        {"name": "laplacian", "softmax_over": "images"} | UNSHIFTED,
        ["l2"],
        lambda: peer.LaplacianShot(feature_normalization=2),
    ),
    "pt-map": (
        {"name": "pt-map", "steps": 10, "centred": False},
        ["l2", "power"],
        lambda: peer.PTMAP(feature_normalization=2),
    ),
}


def agreement(ours, theirs, plan, episodes=8):
    draw = plan.tasks.draw(0, episodes)
    evaluator = Evaluator(ours, plan.device)
    bank = evaluator.bank(plan.tasks.query)
    predicted, same = evaluator.predict(plan.tasks, draw)[0], []
    labels = torch.arange(plan.tasks.ways).repeat_interleave(plan.tasks.shots)
    for support, query, ways in zip(draw.support, draw.query, predicted, strict=True):
        with torch.no_grad():
            theirs.eval().process_support_set(bank.gather(support.ravel()), labels)
            same.append(theirs(bank.gather(query)).argmax(1) == ways)
    assert 0.4 < np.mean(predicted.numpy() == draw.labels) < 0.99  # neither hopeless nor trivial
    share = torch.cat(same).float().mean()
    print(f"{type(theirs).__name__}, {plan.tasks.ways}-way {plan.tasks.shots}-shot: {share:.2%}")
    return share


def plan_on_features(head, transforms=(), shots=3, ways=5):
    data = features(20, 25, dim=32, spread=1.3)
    data = replace(data, vectors=np.maximum(data.vectors + 0.5, 0))
    return plan_of(
        dataset=data,
        split="all",
        shots=shots,
        ways=ways,
        steps=0,
        set={"head": head, "transforms": list(transforms)},
    )


@pytest.mark.parametrize(("ways", "shots"), [(5, 1), (5, 5), (20, 5)])
@pytest.mark.parametrize("name", PAIRS)
def test_training_free_methods_agree_with_easyfsl(name, ways, shots):
    head, transforms, make_peer = PAIRS[name]
    plan = plan_on_features(head, transforms, shots, ways)
    assert agreement(plan.model, make_peer(), plan) >= 0.995


def test_matching_networks_agree_with_easyfsl_on_the_same_weights():
    plan = plan_on_features({"name": "matching", "reads": 15, "scale": 1, "normalise": "support"})
    head, theirs = plan.model.head, peer.MatchingNetworks(feature_dimension=32)
    reverse = {f"{name}_reverse": w for name, w in head.backwards.state_dict().items()}
    theirs.support_features_encoder.load_state_dict(head.forwards.state_dict() | reverse)
    theirs.query_features_encoding_cell.load_state_dict(head.reader.state_dict())
    assert agreement(plan.model, theirs, plan) >= 0.995
    assert testing.failures("matching", set=SMALL | {"head.reads": 2}) == {}


def test_feat_agrees_with_easyfsl_on_the_same_weights():
    plan, attention = plan_on_features({"name": "feat"}), MultiHeadAttention(1, 32, 32, 32)
    head = plan.model.head
    for layer, weight in zip(
        (attention.w_qs, attention.w_ks, attention.w_vs), head.project.weight.chunk(3), strict=True
    ):
        layer.weight.data = weight.data
    attention.fc.load_state_dict(head.output[0].state_dict())
    assert agreement(plan.model, peer.FEAT(attention_module=attention), plan) >= 0.995


def test_feats_contrastive_term_compares_images_with_their_class_adapted_on_its_own():
    query, classes, task = episode([2, 1, 3], prototypes.Mean())
    head, labels = randomised(Feat(CONTEXT, 2, 0.5, 8)), torch.tensor([[0, 2, 1, 2]])
    groups = [torch.stack([*own, *query[labels == way]]) for way, own in enumerate(classes)]
    centres = torch.cat([head.adapt(group[None]).mean(1) for group in groups])
    owners = torch.tensor([way for way, group in enumerate(groups) for _ in group])
    contrast = F.cross_entropy(-(torch.cdist(torch.cat(groups), centres) ** 2) / 8, owners)
    logits = head(query, task)
    expected = F.cross_entropy(logits[0], labels[0]) + 0.5 * contrast
    assert_close(head.loss(logits, labels, query, task), expected)


@pytest.mark.parametrize("reborn", [False, True])
def test_distillation_imitates_the_last_stages_model(photos, reborn):
    settings = SMALL | {"distil": {"reborn": reborn, "batch": 6, "imitation": 0.3, "augment": 0}}
    plan = plan_of(method="rfs", dataset=photos, set=settings)
    trainer = trainer_of(stages_of(plan.model, 0)[1], plan)
    student, data = trainer.model, trainer.data
    teacher = copy.deepcopy(student).eval()
    trainer.learner.start(student, data)
    assert same_weights(student.state_dict(), teacher.state_dict()) != reborn

    images, labels = data.inputs(data.batch(0, 6)), data.labels(data.batch(0, 6))
    own, taught = (m.head.linear(m.embed(images)) for m in (student.train(), teacher))
    p, q = (taught / 4).softmax(1), (own / 4).softmax(1)
    expected = 0.7 * F.cross_entropy(own, labels) + 0.3 * 16 * (p * (p / q).log()).sum(1).mean()
    assert_close(trainer.learner.backward(student, data, 0), expected)


def test_the_teacher_has_the_classifier_that_pretraining_left(run, monkeypatch):
    heads, finish = [], Trainer.run

    def spy(trainer):
        heads.append(trainer.model.head.linear.weight.clone())
        record = finish(trainer)
        heads.append(trainer.model.head.linear.weight.clone())
        return record

    monkeypatch.setattr(Trainer, "run", spy)
    run("rfs", episodes=2)
    assert heads[1].equal(heads[2])
    assert not heads[0].equal(heads[1])


def test_dn4_sums_the_nearest_descriptors():
    query, classes, task = episode([1, 3, 2], prototypes.All(), MAP)

    def score(image, shots):
        pool = torch.cat([shot.flatten(1).T for shot in shots])
        return sum(
            F.cosine_similarity(each, pool).sort().values[-3:].sum() for each in image.flatten(1).T
        )

    assert_close(randomised(Dn4())(query, task), table(query, classes, score))


def test_anil_leaves_the_backbone_and_meta_sgd_learns_its_rates():
    anil = testing.Subject("anil+hierarchy", set=SMALL)
    model = anil.model()
    assert model.embeds_once
    assert all(
        name.startswith("wrappers.")
        for name in model.adapter.adapted_weights(model, anil.episodes())
    )
    meta_sgd = testing.Subject("meta-sgd", set=SMALL)
    model, episodes, name = meta_sgd.model(), meta_sgd.episodes(), "backbone.blocks.0.conv.weight"
    model.adapter.rates[name.replace(".", "/")].data.fill_(-1)
    assert model.adapter.adapted_weights(model, episodes)[name][0].equal(model.get_parameter(name))


@pytest.mark.parametrize(
    ("budget", "rate"), [("quick", "task:weight"), ("paper", "head/layer/weight")]
)
def test_meta_sgd_learns_rates_for_its_classifier(budget, rate):
    subject = testing.Subject("meta-sgd", budget=budget, set=SMALL)
    model = subject.model()
    model.loss(subject.episodes(), subject.labels()).backward()
    assert model.adapter.rates[rate].shape[-1] == model.context.dim
    assert model.adapter.rates[rate].grad.abs().sum() > 0


def test_transductive_fine_tuning_sharpens_the_queries():
    def entropy(weight):
        adapter = {"entropy": weight, "clip": 0, "lr": 1e-3, "head_lr": 0, "optimizer": "sgd"}
        subject = testing.Subject(
            "transductive-finetune", set=SMALL | {"adapter": adapter, "head.scale": 50}
        )
        logs = subject.scores(subject.episodes())
        return -(logs.exp() * logs).sum()

    assert entropy(10.0) < entropy(0.0)


def test_methods_that_differ_at_test_time_share_a_backbone(photos):
    names = ["simpleshot", "finetune-head", "tim", "pt-map", "laplacianshot", "baseline"]
    done = fsz.compare(names, dataset=photos, steps=2, episodes=2, set=SMALL)
    assert [result.stages[0].reused for result in done.results] == [False] + [True] * 5
    assert [result.transductive for result in done.results] == [
        False,
        False,
        True,
        True,
        True,
        False,
    ]
