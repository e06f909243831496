"""MahiNet's Algorithm 1 against the paper's per-sample loop."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans
from torch.testing import assert_close

import fsz
from conftest import plan_of, weights_of
from fsz_plugins.heads.memory_knn import MemoryKnn
from fsz_plugins.learners.memory import Memory, k_means


def prepared(classes, slots, images, dim=4):
    head = MemoryKnn(
        fsz.Context((1,), tuple(map(str, range(classes))), (), dim=dim), slots
    ).double()
    head.memory.normal_()
    learner = Memory()
    learner.state = {
        "cache": torch.zeros(images, dim).double(),
        "cached": torch.zeros(images, dtype=torch.bool),
        "utility": torch.ones(classes, slots).double(),
    }
    return head, learner


@given(st.integers(0, 999), st.integers(1, 40))
def test_a_batch_updates_the_memory_as_its_samples_would_in_turn(seed, batch):
    torch.manual_seed(seed)
    head, learner = prepared(3, 2, 50)
    features, labels = torch.randn(batch, 4).double(), torch.randint(3, (batch,))
    nearest, correct = torch.randint(2, (batch,)), torch.rand(batch) < 0.7
    memory, utility, cache = head.memory.clone(), torch.ones(3, 2).double(), []
    for f, j, k, right in zip(features, labels, nearest, correct, strict=True):
        if right:
            memory[j, k] = 0.95 * memory[j, k] + (1 - 0.95) * f  # Eq. 11
        else:
            cache.append(f)  # Eq. 12
        utility[j, k] *= 1.05 if right else 0.95  # Eq. 13
    learner.write(head, features, labels, nearest, correct, torch.arange(batch))
    assert_close(head.memory, memory)
    assert_close(learner.state["utility"], utility)
    assert_close(list(learner.state["cache"][learner.state["cached"]]), cache)


@given(st.lists(st.integers(0, 12), min_size=1, max_size=4), st.integers(1, 3))
def test_clustering_agrees_with_scikit_learn_class_by_class(counts, k):
    torch.manual_seed(sum(counts))
    labels = torch.repeat_interleave(torch.tensor(counts))
    points = torch.randn(len(labels), 3).double()
    counted = torch.arange(len(labels) + 2) >= 2  # after two points that must play no part
    members = [torch.tensor([0, *(2 + (labels == c).nonzero()[:, 0])]) for c in range(len(counts))]
    members = torch.nn.utils.rnn.pad_sequence(members, batch_first=True, padding_value=-1)
    centroids, real = k_means(torch.cat([torch.ones(2, 3), points]), counted, members, k)
    for label, count in enumerate(counts):
        own = expected = points[labels == label]
        if count > k:
            fitted = KMeans(k, init=own[torch.arange(k) * count // k], max_iter=10, tol=0).fit(own)
            expected = torch.from_numpy(fitted.cluster_centers_)
        assert_close(centroids[label][real[label]], expected)


def test_the_least_used_slots_give_way_to_the_cache():
    head, learner = prepared(3, 5, 7)
    before, cache = head.memory.clone(), learner.state["cache"].normal_()
    learner.state["cached"][[0, 1, 2, 4]] = True
    learner.state["utility"][:] = torch.tensor([5.0, 1, 4, 2, 3])
    learner.replace_slots(head, torch.tensor([[0, 1, 2], [3, 4, -1], [5, 6, -1]]))
    before[0, [1, 3, 4]], before[1, 1] = cache[:3], cache[4]
    assert_close(head.memory, before)
    assert not learner.state["cached"].any()
    assert (learner.state["utility"] == 1).all()


def test_the_memory_stage_trains_the_attention_and_nothing_else(run):
    options = {"protocol": "supervised", "shots": 6}
    without = run("classifier+hierarchy", {"hierarchy.knn": False}, **options)
    full = run("mahinet", **options)
    assert [stage.reused for stage in full.stages] == [True, False]
    frozen, trained = weights_of(without), weights_of(full)
    assert all(trained[name].equal(weight) for name, weight in frozen.items())
    assert trained["head.knn.g.layers.3.weight"].any()
    assert trained["head.filled"].sum(1).tolist() >= [5] * 30
    assert (full.ways, full.episodes, full.episodes_hash) == (30, 1, without.episodes_hash)


def test_supervised_images_are_disjoint_and_capped(photos):
    plan = plan_of(dataset=photos, protocol="supervised", shots=5)
    parts = [plan.division.train, plan.division.val, plan.division.test]
    assert [set(part.counts) for part in parts] == [{4}, {1}, {1}]
    assert len({row for part in parts for row in part.rows}) == 30 * 6


@pytest.mark.parametrize("method", ["classifier", "protonet"])
def test_supervised_methods_learn_and_pair_over_images(run, method):
    trained, blank = (run(method, protocol="supervised", shots=None, steps=n) for n in (120, 0))
    assert trained.accuracy > 50
    assert fsz.difference(trained, blank).mean == pytest.approx(trained.accuracy - blank.accuracy)
