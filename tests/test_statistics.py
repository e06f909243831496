import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fsz
from conftest import features
from fsz.results.comparison import Cell, Column
from fsz.results.statistics import holm, paired_test, welch_p


@given(st.integers(0, 999), st.integers(2, 700))
def test_the_tests_agree_with_scipy(seed, count):
    first, second = np.random.default_rng(seed).normal(80, 3, (2, count))
    ours, theirs = paired_test(first, second), stats.ttest_rel(first, second)
    assert ours.p == pytest.approx(theirs.pvalue)
    assert (ours.mean - ours.ci95, ours.mean + ours.ci95) == pytest.approx(
        theirs.confidence_interval()
    )
    assert welch_p(first, second[:5]) == pytest.approx(
        stats.ttest_ind(first, second[:5], equal_var=False).pvalue
    )


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8))
def test_holm_rejects_what_the_step_down_procedure_rejects(p_values):
    rejected = 0
    for rank, p in enumerate(sorted(p_values)):
        if p * (len(p_values) - rank) > 0.05:
            break
        rejected += 1
    assert sum(p <= 0.05 for p in holm(p_values)) == rejected


def null_scores(random, methods):
    """Equally good methods on episodes of shared difficulty."""
    return 100 * random.binomial(75, random.beta(20, 4, 600), (methods, 600)) / 75


def test_without_a_difference_about_one_comparison_in_twenty_is_significant():
    random = np.random.default_rng(0)
    false_alarms = np.mean([paired_test(*null_scores(random, 2)).p < 0.05 for _ in range(4000)])
    assert 0.04 < false_alarms < 0.06


class Simulated(Cell):
    def __init__(self, episodes):
        self.episodes, self.by_seed = episodes, episodes.mean(keepdims=True)

    def minus(self, other):
        return paired_test(self.episodes, other.episodes)


def test_without_a_difference_bold_and_ties_rarely_claim_one():
    random, claims = np.random.default_rng(0), []
    for _ in range(1000):
        column = Column("", None, dict(enumerate(map(Simulated, null_scores(random, 6)))))
        column.mark_best()
        claims.append(not all(cell.tied for cell in column.cells.values()))
    assert np.mean(claims) <= 0.055


def test_runs_on_different_episodes_are_never_paired():
    first, second = (fsz.run("protonet", dataset=features(), split="all", seed=s) for s in (0, 1))
    with pytest.raises(fsz.InputError, match="different episodes"):
        fsz.difference(first, second)


def test_on_a_small_dataset_more_episodes_do_not_buy_significance():
    options = {"dataset": features(6, 8, seed=2), "split": "all", "episodes": 20_000}
    first, second = (fsz.run("protonet", head=head, **options) for head in ("euclidean", "cosine"))
    by_episode = paired_test(first.scores()["episodes"], second.scores()["episodes"])
    assert fsz.difference(first, second).ci95 > 20 * by_episode.ci95
