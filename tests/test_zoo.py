"""The standard baselines against EasyFSL, or against their definitions where it has none."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from easyfsl import methods as peer
from easyfsl.modules.attention_modules import MultiHeadAttention
from sklearn.linear_model import Ridge as RidgeRegression
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from conftest import SMALL, features, plan_of
from fsz import testing
from fsz.evaluate.evaluator import Evaluator
from fsz_plugins import prototypes
from fsz_plugins.heads.dn4 import Dn4
from fsz_plugins.heads.pt_map import PtMap
from fsz_plugins.heads.ridge import Ridge
from fsz_plugins.heads.tuned import Tuned
from test_equations import DIM, MAP, episode, randomised, table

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
        {"name": "laplacian"} | UNSHIFTED,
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


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "squared"])
def test_the_written_out_gradient_is_autograds(metric):
    query, classes, task = episode([2, 4, 3], prototypes.Mean())
    support = torch.stack([shot for shots in classes for shot in shots])
    labels = torch.tensor([way for way, shots in enumerate(classes) for _ in shots])
    centres = task.slots[0, :, 0].clone().requires_grad_()

    def logits(points):
        if metric == "cosine":
            return 0.7 * F.normalize(points) @ F.normalize(centres).T
        return -0.7 * torch.cdist(points, centres) ** (2 if metric == "squared" else 1)

    optimizer = torch.optim.Adam([centres], 0.05)
    for _ in range(8):
        p = logits(query[0]).softmax(1)
        conditional, marginal = -(p * p.log()).sum(1).mean(), -(p.mean(0) * p.mean(0).log()).sum()
        optimizer.zero_grad()
        (
            0.5 * F.cross_entropy(logits(support), labels) + 0.3 * conditional - 0.9 * marginal
        ).backward()
        optimizer.step()
    assert_close(Tuned(metric, 0.7, 8, 0.05, 0.5, 0.3, 0.9)(query, task)[0], logits(query[0]))


@pytest.mark.parametrize("shots", [[2, 1, 3], [DIM, 9, 2]])
def test_r2d2_is_ridge_regression(shots):
    query, classes, task = episode(shots, prototypes.All())
    support = torch.stack([shot for each in classes for shot in each])
    targets = np.repeat(np.eye(3), shots, 0)
    expected = RidgeRegression(1.0, fit_intercept=False).fit(support, targets).predict(query[0])
    assert_close(Ridge(1.0, 1.0).double()(query, task)[0], torch.from_numpy(expected))


def test_pt_map_is_its_papers_algorithm():
    query, classes, task = episode([2, 4, 3], prototypes.Mean())
    support = torch.stack([shot for shots in classes for shot in shots])
    support, points = (F.normalize(each - each.mean(0)) for each in (support, query[0]))
    known = torch.eye(3).double().repeat_interleave(torch.tensor([2, 4, 3]), 0)
    centres = known.T @ support / known.sum(0)[:, None]
    for _ in range(6):
        plan = (-2 * torch.cdist(points, centres) ** 2).exp()
        for _ in range(200):
            plan = plan / plan.sum(0) * len(points) / 3
            plan = plan / plan.sum(1, keepdim=True)
        shares = torch.cat([known, plan])
        means = shares.T @ torch.cat([support, points]) / shares.sum(0)[:, None]
        centres = centres + 0.2 * (means - centres)
    assert_close(PtMap(2, 0.2, 5, 200)(query, task)[0].softmax(1), plan)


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


def test_transductive_fine_tuning_sharpens_the_queries():
    def entropy(weight):
        adapter = {"entropy": weight, "clip": 0, "lr": 1e-3}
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
