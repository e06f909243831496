"""Meta-Dataset's episodes, all classes at K shots, and open sets."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn import metrics

import fsz
from conftest import PRETRAINED, SMALL, ZOO, features, plan_of
from fsz.evaluate.detection import detection_figures

SIZES = [2, 3, 7, 12, 19, 20, 45, 130, 600] + [25, 60, 210] * 17


def uneven(sizes, **extra):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    vectors = np.random.default_rng(0).normal(size=(len(labels), 4)) + labels[:, None] % 7
    columns = {name: np.array(values)[labels].tolist() for name, values in extra.items()}
    return fsz.Features(vectors, [f"c{label:02}" for label in labels], **columns)


def literal_episode(sizes, chance):
    """Section 3.2 of the paper, a line for each of its steps."""
    ways = chance.randint(5, min(50, len(sizes)))
    classes = chance.sample(sizes, ways)
    q = min(10, *(math.floor(0.5 * n) for n in classes))
    beta = 1 - chance.random()
    total = min(500, sum(math.ceil(beta * min(100, n - q)) for n in classes))
    weights = [math.exp(chance.uniform(math.log(0.5), math.log(2))) * n for n in classes]
    shots = [
        min(math.floor(weight / sum(weights) * (total - ways)) + 1, n - q)
        for weight, n in zip(weights, classes, strict=True)
    ]
    return classes, shots, q


def summary(classes, shots, queries):
    return {
        "ways": len(classes),
        "queries": queries,
        "support": sum(shots),
        "a class's shots": shots[0],
        "a class's size": classes[0],
        "most shots": max(shots),
        "fewest shots": min(shots),
        "share of a class": shots[0] / classes[0],
    }


@pytest.mark.parametrize("sizes", [SIZES, [20] * 9, [600] * 20], ids=["uneven", "small", "large"])
def test_meta_datasets_episodes_are_distributed_as_the_papers(sizes):
    tasks = plan_of(dataset=uneven(sizes), split="all", protocol="meta-dataset").tasks
    ours, counts = [], tasks.support.counts
    for number in range(2000):
        draw = tasks.draw(number, number + 1)
        (queries,) = set(Counter(draw.labels[0]).values())
        ours.append(summary(counts[draw.classes[0]], draw.mask[0].sum(1), queries))
    chance = random.Random(0)
    theirs = [summary(*literal_episode(sizes, chance)) for _ in range(6000)]
    p = {key: ks_2samp([e[key] for e in ours], [e[key] for e in theirs]).pvalue for key in ours[0]}
    assert min(p.values()) > 0.002, p


@given(st.lists(st.integers(2, 40), min_size=5, max_size=12), st.integers(0, 99))
def test_a_variable_episode_has_distinct_images_of_the_right_classes(sizes, seed):
    tasks = plan_of(dataset=uneven(sizes), split="all", protocol="meta-dataset", seed=seed).tasks
    classes, support, mask, query, labels = (array[0] for array in tasks.draw(7, 8))
    used = [*support[mask], *query]
    assert len(set(used)) == len(used) and mask[:, 0].all()
    assert (tasks.support.labels[support] == classes[:, None]).all()
    assert (tasks.query.labels[query] == classes[labels]).all()


def test_variable_episodes_within_a_coarse_class_or_a_node():
    data = uneven([4] * 18, coarse=["a"] * 3 + ["b"] * 6 + ["c"] * 9)

    def drawn(**options):
        tasks = plan_of(dataset=data, split="all", protocol="meta-dataset", **options).tasks
        episodes = [tasks.draw(number, number + 1).classes[0] for number in range(150)]
        return {("".join({tasks.support.classes[c].coarse for c in e}), len(e)) for e in episodes}

    assert drawn(within_coarse=True) == {("b", 5), ("b", 6), *(("c", n) for n in range(5, 10))}
    assert {ways for _, ways in drawn(set={"protocol.within_node": True})} == {6, 9, 18}


def test_variable_episodes_count_alike_and_score_as_a_plain_loop():
    options = {"dataset": uneven(SIZES), "split": "all", "protocol": "meta-dataset", "episodes": 8}
    plan, result = plan_of(**options), fsz.run("protonet", **options)
    vectors, expected = plan.dataset.store.read(plan.tasks.support.rows), []
    for number in range(8):
        _, support, mask, query, labels = (a[0] for a in plan.tasks.draw(number, number + 1))
        means = np.stack([vectors[s[m]].mean(0) for s, m in zip(support, mask, strict=True)])
        nearest = np.linalg.norm(vectors[query, None] - means, axis=2).argmin(1)
        expected.append(100 * np.mean(nearest == labels))
    assert result.scores()["episodes"] == pytest.approx(expected)
    assert result.accuracy == pytest.approx(np.mean(expected))
    assert (result.ways, result.shots, result.shape) == (None, None, "Variable ways and shots")


@pytest.mark.parametrize("method", [*ZOO, *PRETRAINED])
def test_every_method_runs_on_variable_episodes(method, photos, tiny_clip):
    options = {"set": SMALL}
    if method in PRETRAINED:
        tunes = method in ("pmf", "lora")
        options = {
            "backbone": tiny_clip,
            "set": {"backbone.lora": 1, "adapter.steps": 1} if tunes else {},
        }
    shape = {"protocol": "meta-dataset", "episodes": 2, "steps": 0}
    result = fsz.run(method, dataset=photos, device="cpu", **shape, **options)
    assert len(result.scores()["episodes"]) == 2 and 0 <= result.accuracy <= 100


def test_a_head_of_fixed_ways_is_refused_before_it_trains(photos):
    with pytest.raises(fsz.ImpossibleTaskError, match="has 5 ways, and these tasks have up to 6"):
        plan_of(method="maml", budget="paper", dataset=photos, protocol="meta-dataset")


def test_protocols_of_new_classes_share_the_usual_training(run):
    run()
    variable = run(protocol="meta-dataset", ways=None, shots=None, episodes=2)
    assert variable.stages[0].reused
    assert run(protocol="open-set", set={"protocol.unknown": 2}).stages[0].reused


def split_features():
    return features(classes=6, images=20, spread=1.5, splits=(["train"] * 12 + ["test"] * 8) * 6)


def test_all_classes_draws_its_shots_anew_and_asks_the_whole_test_split():
    one, four = (plan_of(dataset=split_features(), protocol="all-classes", shots=k) for k in (1, 4))
    draw, splits = four.tasks.draw(0, 5), four.dataset.image_splits
    assert set(splits[four.tasks.support.members]) == {"train"}
    assert (np.sort(draw.query) == np.arange(48)).all()
    assert set(splits[four.tasks.query.members]) == {"test"}
    assert (four.tasks.support.labels[draw.support] == np.arange(6)[:, None]).all()
    assert all(len(set(shots.ravel())) == 24 for shots in draw.support)
    assert len({shots.tobytes() for shots in draw.support}) == 5
    assert (one.tasks.draw(0, 5).support == draw.support[..., :1]).all()
    assert (four.tasks.draw(3, 4).support == draw.support[3]).all()


def test_all_classes_with_every_shot_equals_the_supervised_protocol():
    result = fsz.run("protonet", dataset=split_features(), protocol="all-classes", shots=16)
    whole = fsz.run("protonet", dataset=split_features(), protocol="supervised")
    assert result.accuracy == pytest.approx(whole.accuracy)
    assert "fewer than 16" in " ".join(result.notes)
    assert "over 5 support draws" in result.interval_as("episodes")[1]


def test_all_classes_lets_no_model_learn_from_more_than_its_shots(photos):
    with pytest.raises(fsz.InputError, match="only each draw's shots"):
        plan_of(dataset=photos, protocol="all-classes")


@given(st.integers(0, 999), st.integers(2, 30), st.integers(1, 20), st.integers(1, 20))
def test_detection_figures_equal_scikit_learns(seed, levels, known, unknown):
    chance = np.random.default_rng(seed)
    flags = chance.permutation([False] * known + [True] * unknown)
    scores = chance.integers(0, levels, len(flags)) + flags  # with ties
    found = detection_figures(scores[None].astype(float), flags[None])
    precision, recall, _ = metrics.precision_recall_curve(flags, scores)
    assert found["auroc"] == pytest.approx([100 * metrics.roc_auc_score(flags, scores)])
    assert found["aupr"] == pytest.approx([100 * metrics.average_precision_score(flags, scores)])
    assert found["precision_at_90"] == pytest.approx([100 * precision[recall >= 0.9][-1]])


@pytest.mark.parametrize("score", ["probability", "logit"])
def test_open_sets_score_as_a_plain_loop(score):
    options = {"dataset": features(), "split": "all", "protocol": "open-set", "episodes": 6}
    options |= {"ways": 3, "shots": 2, "set": {"protocol": {"unknown": 4, "score": score}}}
    plan, result = plan_of(**options), fsz.run("protonet", **options)
    vectors = torch.from_numpy(plan.dataset.store.read(plan.tasks.support.rows)).double()
    accuracies, aurocs = [], []
    for classes, support, _, query, labels in zip(*plan.tasks.draw(0, 6), strict=True):
        unknown = ~np.isin(plan.tasks.query.labels[query], classes)
        assert (unknown == (labels == fsz.UNKNOWN)).all() and unknown.sum() == 4 * 8
        logits = -torch.cdist(vectors[query], vectors[support].mean(1))
        accuracies.append(100 * np.mean((logits.argmax(1).numpy() == labels)[~unknown]))
        best = (logits.softmax(1) if score == "probability" else logits).amax(1)
        aurocs.append(100 * metrics.roc_auc_score(unknown, -best))
    assert result.accuracy == pytest.approx(np.mean(accuracies))
    assert result.auroc == pytest.approx(np.mean(aurocs))
    assert f"{result.auroc:.2f} ±" in fsz.write_report([result], "report.md").read_text("utf-8")
