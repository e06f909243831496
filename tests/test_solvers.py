"""Heads that fit a classifier to the support set, against their equations and other solvers."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression
from sklearn.linear_model import Ridge as RidgeRegression
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from conftest import features
from fsz_plugins import prototypes
from fsz_plugins.heads.bdc import Bdc
from fsz_plugins.heads.frn import Frn
from fsz_plugins.heads.logistic import Logistic
from fsz_plugins.heads.ridge import Ridge
from fsz_plugins.heads.svm import Svm
from test_equations import CONTEXT, DIM, MAP, episode, randomised, shot_counts, table

FEW_AND_MANY = [[2, 1, 3], [DIM, 9, 2]]


def scored(head, query, task):
    return head(query, replace(task, weights=head.episode_weights(task)))


def examples(shots):
    query, classes, task = episode(shots, prototypes.All())
    support = torch.stack([shot for each in classes for shot in each])
    return query, task, support, np.repeat(np.arange(len(shots)), shots)


@pytest.mark.parametrize("shots", FEW_AND_MANY)
@pytest.mark.parametrize(("bias", "relative"), [(True, True), (True, False), (False, False)])
def test_r2d2_is_ridge_regression(shots, bias, relative):
    query, task, support, labels = examples(shots)
    penalty = float(support.var(0, correction=0).sum()) if relative else 1.0
    known, asked = (F.pad(x, (0, 1), value=float(bias)) for x in (support, query[0]))
    peer = RidgeRegression(penalty, fit_intercept=False).fit(known, np.eye(3)[labels])
    found = scored(Ridge(1.0, 1.0, bias, relative).double(), query, task)
    assert_close(found[0], torch.from_numpy(peer.predict(asked)))


def test_r2d2_keeps_up_with_protonet_on_long_vectors_when_shots_match_their_length():
    data = features(40, 12, dim=200, spread=3.0)
    data = replace(data, vectors=10 * data.vectors)
    options = {"dataset": data, "split": "all", "ways": 40, "steps": 0, "episodes": 5}
    accuracy = {name: fsz.run(name, **options).accuracy for name in ("protonet", "r2d2")}
    assert 60 < accuracy["protonet"] < 99
    assert accuracy["r2d2"] > accuracy["protonet"] - 10


@pytest.mark.parametrize("shots", FEW_AND_MANY)
@pytest.mark.parametrize("cost", [1.0, 10.0])
def test_the_logistic_head_is_scikit_learns(shots, cost):
    query, task, support, labels = examples(shots)
    query, task = F.normalize(query, dim=2), replace(task, support=F.normalize(task.support, dim=3))
    peer = LogisticRegression(C=cost, tol=1e-10, max_iter=1000).fit(F.normalize(support), labels)
    expected = torch.from_numpy(peer.predict_proba(query[0]))
    for head, tolerance in ((Logistic(cost), 2e-3), (Logistic(cost, 500), 1e-6)):
        assert_close(scored(head, query, task)[0].softmax(1), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("shots", FEW_AND_MANY)
@pytest.mark.parametrize("cost", [0.02, 0.1, 10.0])
def test_the_svm_solves_crammer_and_singers_dual(shots, cost):
    query, task, support, labels = examples(shots)
    x, y = support.numpy(), np.eye(3)[labels].ravel()
    quadratic = np.kron(x @ x.T, np.eye(3)) + np.eye(len(y))
    sums = np.kron(np.eye(len(x)), np.ones(3))
    alpha = minimize(
        lambda a: a @ quadratic @ a / 2 - y @ a,
        np.zeros_like(y),
        jac=lambda a: quadratic @ a - y,
        bounds=[(None, cost * own) for own in y],
        constraints={"type": "eq", "fun": lambda a: sums @ a, "jac": lambda a: sums},
        options={"ftol": 1e-14, "maxiter": 500},
    ).x
    expected = query[0] @ support.T @ torch.from_numpy(alpha).view(-1, 3)
    for head, tolerance in ((Svm(cost, scale=1), 0.05), (Svm(cost, 500, 1), 1e-5)):
        assert_close(scored(head.double(), query, task)[0], expected, atol=tolerance, rtol=0)


def test_the_svms_gradient_is_that_of_its_solution():
    query, task, *_ = examples([2, 1, 3])
    head = Svm(0.05, 150).double()

    def logits(support):
        return scored(head, query, replace(task, support=support))

    assert torch.autograd.gradcheck(logits, task.support.requires_grad_(), fast_mode=True)


@given(shot_counts)
def test_frn_scores_the_error_of_a_ridge_reconstruction(shots):
    query, classes, task = episode(shots, prototypes.All(), MAP)
    head = randomised(Frn())

    def score(image, own):
        q, s = image.flatten(1).T, torch.cat([shot.flatten(1).T for shot in own])
        penalty = len(s) / s.shape[1] * head.alpha.exp() + 1e-6
        weights = q @ s.T @ torch.linalg.inv(s @ s.T + penalty * torch.eye(len(s)))
        error = (head.beta.exp() * weights @ s - q).square().sum() / len(q)
        return -head.log_scale.exp() * error

    assert_close(scored(head, query, task), table(query, classes, score), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shots", [[1, 1, 1], [1, 3, 2]])
@pytest.mark.parametrize(("channels", "one_shot"), [(128, "distance"), (2, "product")])
def test_deepbdc_compares_double_centred_distances_between_channels(shots, channels, one_shot):
    query, classes, task = episode(shots, prototypes.All(), MAP)
    head = randomised(Bdc(CONTEXT, channels, one_shot))

    def vector(image):
        rows, t = head.narrow(image[None])[0].flatten(1), head.log_temperature
        squared = torch.stack([torch.stack([(a - b).square().sum() for b in rows]) for a in rows])
        a = (t.exp() * squared + 1e-5).sqrt()
        a = a - a.mean(0, keepdim=True) - a.mean(1, keepdim=True) + a.mean()
        return torch.cat([a[i, i:] for i in range(len(a))])

    def score(image, own):
        q, centre = vector(image), torch.stack([vector(shot) for shot in own]).mean(0)
        product = one_shot == "product" and max(shots) == 1
        return q @ centre if product else -(q - centre).square().sum()

    expected = table(query, classes, score)
    assert_close(scored(head, query, task).log_softmax(2), expected.log_softmax(2))
