"""Each part against a slow, literal version of its paper's equations, in float64."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from fsz import testing
from fsz_plugins import prototypes
from fsz_plugins.backbones.conv4 import Block
from fsz_plugins.heads import relation
from fsz_plugins.heads.attention_knn import AttentionKnn
from fsz_plugins.heads.linear import Linear
from fsz_plugins.heads.metric import Cosine, Euclidean
from fsz_plugins.hierarchy.wrapper import Hierarchy
from fsz_plugins.learners.episodic import rotated
from fsz_plugins.local_descriptor import LocalDescriptor

DIM, MAP = 16, (3, 5, 5)
CONTEXT = fsz.Context((1, 8, 8), ("a", "b"), ("x", "y", "z"), map_shape=MAP, dim=DIM)
shot_counts = st.one_of(
    st.integers(1, 5).map(lambda shots: [shots] * 3),
    st.lists(st.integers(1, 5), min_size=2, max_size=5),
)


def randomised(module):
    torch.manual_seed(0)
    for tensor in (*module.double().parameters(), *module.buffers()):
        if tensor.is_floating_point():
            tensor.data = (
                0.5 + torch.rand_like(tensor) if tensor.ndim == 1 else torch.randn_like(tensor)
            )
    return module.eval()


def episode(shots, builder, shape=(DIM,)):
    """Four queries, each class's real shots, and the task."""
    torch.manual_seed(sum(shots))
    support = torch.randn(1, len(shots), max(shots), *shape, dtype=torch.float64)
    mask = torch.arange(max(shots)) < torch.tensor(shots)[None, :, None]
    coarse = torch.tensor([[2, 0, 2, 2, 0][: len(shots)]])
    task = fsz.Task(support, mask, *builder(support, mask), coarse, 3)
    classes = [list(support[0, way, :count]) for way, count in enumerate(shots)]
    return torch.randn(1, 4, *shape, dtype=torch.float64), classes, task


def table(query, classes, score):
    return torch.stack([torch.stack([score(q, shots) for shots in classes]) for q in query[0]])[
        None
    ]


def mean(shots):
    return sum(shots) / len(shots)


@given(shot_counts)
def test_protonet(shots):
    query, classes, task = episode(shots, prototypes.Mean())
    distances = table(query, classes, lambda q, s: (q - mean(s)).norm())
    assert_close(Euclidean()(query, task), -distances)
    assert_close(Euclidean(squared=True)(query, task), -(distances**2))
    cosines = table(query, classes, lambda q, s: q @ mean(s) / q.norm() / mean(s).norm())
    assert_close(Cosine(scale=3)(query, task), 3 * cosines)
    linear = Linear()(query, replace(task, weights=Linear().episode_weights(task)))
    assert_close(linear.log_softmax(2), (-(distances**2)).log_softmax(2))


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("builder", "memory"),
    [
        (prototypes.Mean(), lambda s: [mean(s)]),
        (prototypes.All(), lambda s: s),
        (prototypes.MeanAndAll(), lambda s: [mean(s), *s]),
    ],
)
@given(shots=shot_counts, k=st.integers(1, 4), attention=st.booleans())
def test_attention_knn(metric, builder, memory, shots, k, attention):
    head = randomised(AttentionKnn(CONTEXT, k, attention, metric))
    query, classes, task = episode(shots, builder)

    def transformed(module, f):
        if not attention:
            return f
        first, _, second, norm = module.layers
        groups = (second.weight @ (first.weight @ f + first.bias).relu() + second.bias).view(4, -1)
        groups = torch.stack([(g - g.mean()) / (g.var(correction=0) + 1e-5).sqrt() for g in groups])
        return f + groups.flatten() * norm.weight + norm.bias

    def similarity(f, slot):  # Eq. 8
        g, h = transformed(head.g, f), transformed(head.h, slot)
        if metric == "cosine":
            return head.log_scale.exp() * g @ h / (g.norm() * h.norm())
        return -(g - h).norm()

    def score(f, support):  # Eq. 9
        top = sorted((similarity(f, slot) for slot in memory(support)), reverse=True)[:k]
        return sum(top) if len(top) == k else k * mean(top)

    assert_close(head(query, task), table(query, classes, score))


@pytest.mark.parametrize("pool", ["max", "logsumexp"])
@pytest.mark.parametrize(("mlp", "knn"), [(True, True), (True, False), (False, True)])
@given(shots=shot_counts)
def test_hierarchy(pool, mlp, knn, shots):
    wrapper = randomised(Hierarchy(CONTEXT, pool, mlp, knn, worth="full", refit=False))
    query, _, task = episode(shots, prototypes.Mean())
    logits, parents = 3 * torch.randn(1, 4, len(shots)).double(), task.coarse[0].tolist()
    labels = torch.arange(4)[None] % len(shots)
    expected, summed, product = [], [], []
    for a, f, y in zip(logits[0], query[0], labels[0], strict=True):
        siblings = {z: [a[j] for j, p in enumerate(parents) if p == z] for z in set(parents)}
        b = {}
        for z, fine in siblings.items():
            pooled = max(fine) if pool == "max" else sum(v.exp() for v in fine).log()
            b[z] = knn * pooled + (wrapper.mlp(f)[z] if mlp else 0)
        coarse = {z: b[z].exp() / sum(v.exp() for v in b.values()) for z in b}  # Eq. 7
        within = [a[j].exp() / sum(v.exp() for v in siblings[z]) for j, z in enumerate(parents)]
        expected.append(torch.stack([within[j] * coarse[z] for j, z in enumerate(parents)]))
        summed.append(-a.softmax(0)[y].log() - coarse[parents[y]].log())
        product.append(-expected[-1][y].log())  # Eq. 6
    probabilities = wrapper(logits, query, task).exp()
    assert_close(probabilities[0], torch.stack(expected))
    assert_close(probabilities.sum(2), torch.ones(1, 4).double())
    arguments = (fsz.cross_entropy(logits, labels), logits, labels, query, task)
    assert_close(wrapper.loss(*arguments), mean(summed))
    wrapper.summed = False
    assert_close(wrapper.loss(*arguments), mean(product))


@given(shot_counts, st.sampled_from([0, 0.3, 1.5, 9]))
def test_the_hierarchy_fades_with_the_shots_in_a_prediction_but_not_in_the_loss(shots, worth):
    query, _, task = episode(shots, prototypes.Mean())
    logits, labels = torch.randn(1, 4, len(shots)).double(), torch.zeros(1, 4, dtype=torch.long)
    wrappers = (Hierarchy(CONTEXT, "max", worth=each, refit=False) for each in ("full", worth))
    full, faded = map(randomised, wrappers)
    weight = min(1, worth * len(shots) / sum(shots))
    blend = full(logits, query, task).exp() ** weight * logits.softmax(2) ** (1 - weight)
    assert_close(faded(logits, query, task).exp(), blend / blend.sum(2, keepdim=True))
    assert_close(*(each.loss(0, logits, labels, query, task) for each in (full, faded)))


def test_the_hierarchy_starts_flat_and_a_new_coarse_class_keeps_its_probability():
    query, _, task = episode([2] * 4, prototypes.Mean())
    logits = torch.randn(1, 4, 4).double()
    assert_close(
        Hierarchy(CONTEXT, "logsumexp").double()(logits, query, task), logits.log_softmax(2)
    )
    stranger = replace(task, coarse=torch.tensor([[0, 0, 1, 3]]), coarse_count=4)
    moved = randomised(Hierarchy(CONTEXT, "max", relatives=0))(logits, query, stranger)
    assert_close(moved[..., 3], logits.log_softmax(2)[..., 3])
    assert not torch.allclose(moved, logits.log_softmax(2))


@given(shot_counts, st.sampled_from([0.5, 1.0, 4.0]))
def test_local_descriptors(shots, temperature):
    _, classes, task = episode(shots, LocalDescriptor(temperature), MAP)
    for maps, found in zip(classes, task.slots[0, :, 0], strict=True):
        for row, column in ((0, 0), (1, 3), (4, 2)):
            local = [each[:, row, column] for each in maps]
            scores = [math.exp(-sum((a - b).norm() for b in local) / temperature) for a in local]
            expected = sum(
                score / sum(scores) * each for score, each in zip(scores, local, strict=True)
            )
            assert_close(found[:, row, column], expected)


@pytest.mark.parametrize("shots", [1, 2, 5])
def test_ld_protonet_is_protonet_at_one_and_two_shots_only(shots):
    same = {"backbone.leak": 0.2, "backbone.width": 8}
    subjects = [testing.Subject(method, set=same) for method in ("protonet", "ld-protonet")]
    support = torch.rand(2, 4, shots, 3, 32, 32).double()
    episodes = replace(subjects[0].episodes(), support=support, mask=support[..., 0, 0, 0] >= 0)
    plain, weighted = (subject.scores(episodes) for subject in subjects)
    assert torch.allclose(plain, weighted, rtol=0, atol=1e-12) == (shots < 5)


@pytest.mark.parametrize("training", [False, True])
@given(shots=shot_counts)
def test_relation(training, shots):
    head = randomised(relation.Relation(CONTEXT, width=4, hidden=6, loss="mse")).train(training)
    query, classes, task = episode(shots, prototypes.Mean(), MAP)
    pairs = torch.stack([torch.cat([mean(s), q]) for q in query[0] for s in classes])
    kernel = torch.cat([head.of_slot.weight, head.of_query.weight], 1)
    _, _, conv, norm, _, _, _, first, _, second = head.rest
    x = F.max_pool2d(head.norm(F.conv2d(pairs, kernel, padding=1)).relu(), 2)
    expected = second(first(F.max_pool2d(norm(conv(x)).relu(), 2).flatten(1)).relu()).view(1, 4, -1)
    assert_close(head(query, task), expected)
    labels = torch.arange(4)[None] % len(shots)
    mse = (expected.sigmoid() - F.one_hot(labels, len(shots))).square().mean()
    assert_close(head.loss(expected, labels, query, task), mse)


def test_relation_pairs_come_in_chunks(monkeypatch):
    head = randomised(relation.Relation(CONTEXT, width=4))
    query, _, task = episode([2, 3, 1], prototypes.Mean(), MAP)
    whole, sizes = head(query, task), []
    head.rest.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    monkeypatch.setattr(fsz, "working_bytes", lambda device: 1)
    monkeypatch.setattr(relation, "_TRAINING_PAIR_BYTES", 1)
    assert_close(head(query, task), whole)
    head.train()(query, replace(task)).square().sum().backward()
    assert set(sizes) == {3}
    assert head.of_query.weight.grad.abs().sum() > 0


@pytest.mark.parametrize(("channels", "padding", "leak"), [(1, 1, 0.0), (3, 0, 0.2)])
def test_conv4s_folded_first_block_is_the_usual_block(channels, padding, leak):
    block = randomised(Block(channels, 5, leak, True, padding)).train()
    block.norm.weight.data[0] *= -1
    usual = randomised(Block(channels, 5, leak, True, padding)).train()
    usual.load_state_dict(block.state_dict())
    images = torch.rand(4, channels, 9, 9).double()
    expected = nn.Sequential(usual.conv, usual.norm, usual.activation, usual.pool)(images)
    found = block(images)
    assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    assert_close([w.grad for w in block.parameters()], [w.grad for w in usual.parameters()])
    assert_close(block.norm.running_mean, usual.norm.running_mean)
    assert_close(block.norm.running_var, usual.norm.running_var)


@pytest.mark.parametrize(("shots", "queries"), [(3, 1), (2, 2), (3, 2)])
def test_rotating_roles_keeps_labels_and_never_puts_a_query_in_its_support(shots, queries):
    images = torch.arange(2 * 3 * (shots + queries)).view(2, 3, -1, 1)
    order = torch.randperm(3 * queries)
    labels = (order // queries).repeat(2, 1)
    mask = torch.ones(2, 3, shots, dtype=torch.bool)
    query = images[:, :, shots:].flatten(1, 2)[:, order]
    turned, labels = rotated(
        fsz.Episodes(images[:, :, :shots], mask, query, mask[..., 0].long(), 2), labels
    )
    assert set(turned.query.flatten().tolist()) == set(images.flatten().tolist())
    assert (turned.query[..., 0] // (shots + queries) % 3 == labels).all()
    for support, asked in zip(turned.support, turned.query, strict=True):
        assert not set(asked.flatten().tolist()) & set(support.flatten().tolist())


def test_transforms_follow_the_pooling_when_a_prototype_builder_takes_maps():
    subjects = [
        testing.Subject("simpleshot", prototypes=builder, set={"backbone.width": 8})
        for builder in ("mean", "local-descriptor")
    ]
    episodes = subjects[0].episodes()
    episodes = replace(episodes, support=episodes.support[:, :, :1], mask=episodes.mask[:, :, :1])
    assert_close(*(subject.scores(episodes) for subject in subjects))
