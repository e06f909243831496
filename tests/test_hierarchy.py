"""The hierarchy's parts against slow, literal versions, and what it does for a classifier."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

import fsz
from fsz.data.taxonomy import Parent, Taxonomy, parents_of
from fsz_plugins.class_statistics import ClassStatistics
from fsz_plugins.heads import fitted_attention
from fsz_plugins.heads.attention_knn import AttentionKnn
from fsz_plugins.hierarchy import refitting
from fsz_plugins.hierarchy.levels import all_levels
from fsz_plugins.hierarchy.wrapper import Hierarchy
from fsz_plugins.prototypes import MeanAndAll

DIM = 6
lineages = st.lists(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=3).map(tuple), min_size=3, max_size=7
)


def task_of(paths, shots=3):
    """Its context, and a task with a class under each of `paths`."""
    parents = parents_of(paths)
    taxonomy = Taxonomy([parents[path] for path in paths])
    known = tuple(sorted(set(taxonomy.coarse)))
    tree = fsz.Tree(torch.from_numpy(taxonomy.ancestors_by_coarse(known)), len(taxonomy.nodes))
    torch.manual_seed(len(paths))
    support = (torch.randn(1, len(paths), 1, DIM) + torch.randn(1, len(paths), shots, DIM)).double()
    mask = torch.ones(support.shape[:3], dtype=torch.bool)
    coarse = torch.from_numpy(taxonomy.coarse_ids(known))[None]
    task = fsz.Task(support, mask, *MeanAndAll()(support, mask), coarse, len(known), tree=tree)
    return fsz.Context((DIM,), (), known, dim=DIM), task


@given(lineages)
def test_the_product_runs_over_all_levels(paths):
    context, task = task_of(paths)
    logits = 3 * torch.randn(1, 1, len(paths)).double()
    leaves = [(*path, way) for way, path in enumerate(paths)]

    def logit(node):
        return max(a for a, leaf in zip(logits[0, 0], leaves) if leaf[: len(node)] == node)  # noqa: B905

    def probability(node):
        if not node:
            return 1
        siblings = {leaf[: len(node)] for leaf in leaves if leaf[: len(node) - 1] == node[:-1]}
        return probability(node[:-1]) * logit(node).exp() / sum(logit(s).exp() for s in siblings)

    wrapper = Hierarchy(context, "max", mlp=False, worth="full")
    found = wrapper(logits, torch.zeros(1, 1, DIM).double(), task).exp()
    assert_close(found[0, 0], torch.stack([probability(leaf) for leaf in leaves]))


@given(lineages)
def test_the_refitted_mlp_is_a_ratio_of_two_gaussians(paths):
    _, task = task_of(paths)
    found, nodes = ClassStatistics.of(task), sorted({p[:n] for p in paths for n in (1, 2, 3)})
    under = torch.tensor([[path[: len(node)] == node for node in nodes] for path in paths]).double()
    penalty = refitting._HALF_TRUSTED_SIZE * torch.eye(len(nodes))
    expected = under @ torch.linalg.solve(under.T @ under + penalty, under.T @ found.means)

    def density(mean):
        return MultivariateNormal(found.centre + mean, found.within + found.between).log_prob(image)

    image = torch.randn(DIM).double()
    weight, bias = refitting.likelihood_ratios(task, all_levels(task))
    assert_close(weight @ image + bias, density(expected) - density(0), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("shots", [1, 4])
def test_fitted_attention_ranks_as_gaussian_classes_would_at_equal_lengths(shots):
    context, seen = task_of([("a",)] * 9, 5)
    head = AttentionKnn(context, attention="fitted", nearest=0).double().eval()
    head.study(seen)
    found, task = ClassStatistics.of(seen), task_of([("a",)] * 4, shots)[1]
    between = fitted_attention._SHARE_OF_BETWEEN * found.between
    between += fitted_attention._WIDENING * found.between.diagonal().mean() * torch.eye(DIM)
    gain = between @ (between + found.within / shots).inverse()
    precision = (found.within + between - gain @ between).inverse()
    centres = (task.support[0].mean(1) - found.centre) @ gain.T
    centres /= ((centres @ precision) * centres).sum(1, keepdim=True).sqrt()
    usual = (precision @ gain @ between).trace().sqrt() * fitted_attention._SCALE
    query = torch.randn(1, 5, DIM).double()
    assert_close(head(query, task), usual * (query - found.centre) @ precision @ centres.T)


@given(st.floats(0, 1))
def test_nearest_mixes_the_papers_score_with_the_means(nearest):
    context, task = task_of([("a",)] * 4)
    query = torch.randn(1, 5, DIM).double()
    mixed, papers = (AttentionKnn(context, attention=False, nearest=n) for n in (nearest, 1))
    of_means = -torch.cdist(query, task.support.mean(2))
    assert_close(mixed(query, task), nearest * papers(query, task) + (1 - nearest) * of_means)


def test_a_new_coarse_class_keeps_its_probability_and_the_others_their_help():
    context, task = task_of([("a",), ("a",), ("b",), ("b",)])
    wrapper = Hierarchy(context, worth="full", relatives=0, refit=False).double()
    torch.nn.init.normal_(wrapper.mlp.weight)
    logits, query = torch.randn(1, 4, 4).double(), torch.randn(1, 4, DIM).double()
    stranger = replace(task, coarse=torch.tensor([[0, 0, 1, 2]]), coarse_count=3, tree=None)
    found = wrapper(logits, query, stranger).exp()
    assert_close(found[..., 3], logits.softmax(2)[..., 3])
    helped = wrapper(logits, query, task)[..., :3].softmax(2)
    assert_close(found[..., :3] / found[..., :3].sum(2, keepdim=True), helped)


def family(shots, queries=20, seed=0):
    """60 classes in 12 kinds in 3 groups: support, labels, lineages, queries and their labels."""
    random = np.random.default_rng(seed)
    groups, kinds, own = (random.normal(size=(count, 48)) for count in (3, 12, 60))
    centres = 0.4 * groups.repeat(20, 0) + 0.6 * kinds.repeat(5, 0) + 0.45 * own
    y, asked = np.repeat(range(60), shots), np.repeat(range(60), queries)
    X, Q = (centres[each] + 1.3 * random.normal(size=(len(each), 48)) for each in (y, asked))
    return X, y, [(f"group {c // 20}", f"kind {c // 5}") for c in y], Q, asked


@pytest.mark.parametrize("method", ["auto", "protonet"])
def test_a_taxonomy_helps_a_classifier_that_never_trained_and_a_random_one_does_no_harm(method):
    X, y, coarse, Q, asked = family(1)

    def accuracy(coarse, **options):
        return fsz.Classifier(method=method, **options).fit(X, y, coarse).score(Q, asked)

    flat, helped = accuracy(None), accuracy(coarse)
    assert helped > flat + 0.01
    assert accuracy(coarse, set={"hierarchy": False}) == flat
    assert accuracy(np.random.default_rng(0).permutation(coarse)) > flat - 0.005
    assert accuracy([None, ("group 0", "knid 0"), *coarse[2:]]) > (flat + helped) / 2


def test_one_misspelt_or_missing_parent_leaves_a_trained_hierarchy_on():
    X, y, lineages, _, _ = family(20)
    coarse = np.array([kind for _, kind in lineages])
    seen = y % 5 < 3
    splits = np.where(seen, "train", "test")
    data = fsz.Features(X, y, lineages, splits)
    run = fsz.run("protonet+hierarchy", dataset=data, steps=1, episodes=2, device="cpu")
    shown, asked = ~seen & (np.arange(len(y)) % 20 == 0), ~seen & (np.arange(len(y)) % 20 > 0)

    def accuracy(parents):
        classifier = fsz.Classifier(run.directory).fit(X[shown], y[shown], parents)
        return classifier.score(X[asked], y[asked])

    first, *rest = coarse[shown]
    flat, helped = accuracy(None), accuracy([first, *rest])
    assert helped > flat + 0.03
    assert accuracy([first.upper(), *rest]) == helped
    assert min(accuracy([each, *rest]) for each in (None, "knid 0")) > (flat + helped) / 2


def test_a_run_with_nothing_to_train_uses_the_hierarchy_and_gives_each_level():
    X, y, lineages, _, _ = family(12)
    options = {"dataset": fsz.Features(X, y, lineages), "split": "all", "ways": 60, "shots": 1}
    flat, helped = (
        fsz.run(method, episodes=20, **options) for method in ("protonet", "protonet+hierarchy")
    )
    assert not helped.stages
    assert helped.accuracy > flat.accuracy + 0.5
    groups, kinds = helped.levels.accuracies
    assert groups > kinds == pytest.approx(helped.coarse_accuracy)
    assert helped.levels.mistake_heights[0] == pytest.approx(helped.mistakes_within_coarse)
    assert sum(helped.levels.mistake_heights) == pytest.approx(100)
    fsz.write_report([flat, helped], "report.md")
    assert helped.levels.accuracy_text in Path("report.md").read_text()


@pytest.fixture(scope="module")
def uneven():
    """A classifier, each class's path in its taxonomy, queries and their labels."""
    X, y, lineages, Q, asked = family(5, 10)
    depths = (y % 20 < 15).astype(int) + (y < 58)
    coarse = [lineage[:depth] for lineage, depth in zip(lineages, depths, strict=True)]
    paths = {c: (*lineage, c) for c, lineage in zip(y.tolist(), coarse, strict=True)}
    return fsz.Classifier().fit(X, y, coarse), paths, Q, asked


@pytest.mark.parametrize("confidence", [0.55, 0.9, 0.99])
def test_an_answer_is_the_lowest_node_that_is_so_probable(uneven, confidence):
    classifier, paths, Q, _ = uneven
    Q = np.vstack([Q[::4], 50 + Q[:1]])
    far = classifier.strangeness_of(torch.tensor(Q, device=classifier.device_).float()).far
    rows = zip(classifier.predict_proba(Q), classifier.classify(Q), far, strict=True)
    answers = classifier.answer(Q, confidence)
    for answer, (row, prediction, is_far) in zip(answers, rows, strict=True):
        sums = {}
        for path, probability in zip(paths.values(), row, strict=True):
            for end in range(1, len(path) + 1):
                sums[path[:end]] = sums.get(path[:end], 0) + probability
        sure = [node for node, total in sums.items() if total >= confidence]
        sure = [node for node in sure if not (prediction.unknown and node in paths.values())]
        if is_far or not sure:
            assert (answer.name, str(answer)) == (None, "not sure")
            continue
        node = max(sure, key=len)
        assert (*answer.lineage, answer.name) == node
        assert answer.is_class == (node in paths.values())
        assert answer.probability == pytest.approx(sums[node], abs=1e-5)
    assert (prediction.unknown, answer.name) == (True, None)


def test_fit_counts_the_answers_that_predict_gives_and_saving_keeps_them(uneven):
    classifier, paths, Q, asked = uneven
    classifier.save("model")
    answers = fsz.Classifier.load("model").answer(Q)
    assert list(map(str, answers)) == list(map(str, classifier.answer(Q)))
    found = fsz.fit(model="model", test=(Q, asked))
    at_95 = next(each for each in found.fallbacks if each.confidence == 0.95)
    given = [(a, paths[c]) for a, c in zip(answers, asked, strict=True) if a.name is not None]
    assert at_95.accuracy == pytest.approx(100 * np.mean([a.name in path for a, path in given]))
    assert at_95.accuracy > 93
    assert at_95.shares[-1] == pytest.approx(100 * np.mean([a.is_class for a in answers]))
    predicted = classifier.predict(Q)
    for level, accuracy in enumerate(found.levels.accuracies, 1):
        same = [paths[a][:level] == paths[b][:level] for a, b in zip(predicted, asked, strict=True)]
        assert accuracy == pytest.approx(100 * np.mean(same))
    with pytest.raises(fsz.InputError, match=r"0\.95"):
        classifier.answer(Q, 95)


def test_parents_may_come_later_and_a_name_may_serve_on_two_branches():
    X, y = np.eye(40)[:8], list("aabbccdd")
    classifier = fsz.Classifier().fit(X[::2], y[::2])
    classifier.partial_fit(X[1:4:2], y[1:4:2], [("pets", "other"), ("pets", "cats")])
    classifier.partial_fit(X[5::2], y[5::2], [("plants", "other"), "cats"])
    classifier.save("model")
    assert fsz.Classifier.load("model").taught_.taxonomy.parents == [
        Parent("pets/other", ("pets",)),
        Parent("cats", ("pets",)),
        Parent("plants/other", ("plants",)),
        Parent("cats", ("pets",)),
    ]


def test_predict_gives_answers_in_each_format(cli, photos, run, tmp_path):
    cli("fit", photos, "--backbone", "identity", "--image-size", 4, "--out", "model")
    command = ("predict", photos / "group0" / "kind0", "--model", "model", "--confidence", 0.9)
    answers = [each["answer"] for each in cli(*command, "--json").json]
    assert {answer["name"] for answer in answers} & {"kind0", "group0"}
    assert "90% sure" in cli(*command).out
    cli(*command, "--output", "answers.csv")
    assert "answer,answer_is_class" in (tmp_path / "answers.csv").read_text("utf-8-sig")
