"""Transductive heads against slow, literal versions of their papers' algorithms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from conftest import features
from fsz_plugins import prototypes
from fsz_plugins.heads.paddle import Paddle
from fsz_plugins.heads.pt_map import PtMap
from fsz_plugins.heads.rectified import LaplacianShot
from fsz_plugins.heads.tuned import Tuned
from test_equations import episode, shot_counts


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


@pytest.mark.parametrize(
    ("shots", "order", "a"),
    [
        ([2, 4, 3], 3.0, 3),
        ([1, 1, 1], "by-shots", 2),
        ([2, 4], "by-shots", 5),
        ([5, 5], "by-shots", 7),
    ],
)
def test_alpha_tim_descends_its_papers_loss(shots, order, a):
    query, classes, task = episode(shots, prototypes.Mean())
    support = torch.stack([shot for own in classes for shot in own])
    labels = torch.arange(len(shots)).repeat_interleave(torch.tensor(shots))
    centres = task.slots[0, :, 0].clone().requires_grad_()

    def logits(points):
        return -0.1 * (points[:, None] - centres).square().sum(2)

    def entropy(p):
        return (1 - (p**a).sum(-1)) / (a - 1)

    optimizer = torch.optim.Adam([centres], 0.05)
    for _ in range(8):
        p = logits(query[0]).softmax(1)
        optimizer.zero_grad()
        loss = F.cross_entropy(logits(support), labels) - entropy(p.mean(0)) + entropy(p).mean()
        loss.backward()
        optimizer.step()
    found = Tuned("squared", 0.1, 8, 0.05, 1, 1, 1, order)(query, task)[0]
    assert_close(found, logits(query[0]), atol=1e-5, rtol=1e-5)


@given(shot_counts, st.booleans())
def test_paddle_is_its_papers_algorithm(shots, rescale):
    query, classes, task = episode(shots, prototypes.Mean())
    low, high = query[0].aminmax(dim=0) if rescale else (0, 1)
    points = (query[0] - low) / (high - low)
    known = [[(shot - low) / (high - low) for shot in own] for own in classes]
    w, v = [sum(own) / len(own) for own in known], torch.zeros(len(known))
    strength = 0.7 * len(points)
    for _ in range(5):
        costs = torch.tensor([[(x - centre).square().sum() / 2 for centre in w] for x in points])
        u = (-0.5 * costs + strength / len(points) * v).softmax(1)
        v = 1 + (u.mean(0) + 1e-6).log()
        w = [
            (sum(own) + u[:, k] @ points) / (len(own) + u[:, k].sum())
            for k, own in enumerate(known)
        ]
    assert_close(Paddle(0.5, 0.7, 4, rescale)(query, task)[0].softmax(1), u)


@given(shot_counts)
def test_laplacianshot_is_its_papers_algorithm(shots):
    query, classes, task = episode(shots, prototypes.Mean())
    support = torch.stack([shot for own in classes for shot in own])
    points, means = query[0] - query[0].mean(0), task.slots[0, :, 0] - support.mean(0)
    classes = [[shot - support.mean(0) for shot in own] for own in classes]
    centres = []
    for way, own in enumerate(classes):
        members = own + [x for x in points if F.cosine_similarity(x, means).argmax() == way]
        weighted = [(10 * F.cosine_similarity(x, means)).softmax(0)[way] * x for x in members]
        centres.append(sum(weighted) / len(members))
    unary = torch.cdist(points, torch.stack(centres)) ** 2
    neighbours = torch.cdist(points, points).argsort(1)[:, 1:3]
    y = (-unary).softmax(1)
    for _ in range(20):
        y = (-unary + 0.7 * y[neighbours].sum(1)).softmax(1)
    assert_close(LaplacianShot()(query, task)[0].softmax(1), y)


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


def test_paddle_gains_from_unbalanced_queries_where_pt_map_loses():
    data = features(20, 80, dim=32, spread=1.6)
    data = replace(data, vectors=np.maximum(data.vectors + 0.5, 0))
    options = {"dataset": data, "split": "all", "shots": 3, "imbalance": 2, "episodes": 60}
    options |= {"steps": 0, "set": {"transforms": ["l2"]}}
    plain, paddle, pt_map = (fsz.run(m, **options) for m in ("simpleshot", "paddle", "pt-map"))
    assert pt_map.accuracy < plain.accuracy < paddle.accuracy - 1
