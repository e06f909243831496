import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import fsz
from conftest import features, plan_of
from fsz.data.episodes import EpisodeSampler, Shape
from fsz.data.loading import DataRequest, load_dataset


def sampler_of(subset, shape, seed):
    return EpisodeSampler(subset, shape, 10_000, seed)


def subset_of(sizes, families=1):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    data = fsz.Features(np.arange(len(labels))[:, None], labels, labels % families)
    return load_dataset(DataRequest(data), None).split("all")


@st.composite
def samplers(draw):
    shots, queries = draw(st.integers(1, 3)), draw(st.integers(1, 4))
    sizes = draw(st.lists(st.integers(shots + queries, 15), min_size=2, max_size=9))
    imbalance = draw(st.sampled_from([None, None, 0.01, 2.0]))
    sizes[0] += bool(imbalance)
    shape = Shape(draw(st.integers(2, len(sizes))), shots, queries, imbalance=imbalance)
    return sampler_of(subset_of(sizes), shape, draw(st.integers(0, 2**40)))


@given(samplers())
def test_an_episode_holds_distinct_images_of_its_classes(sampler):
    draw, labels, shape = sampler.draw(0, 8), sampler.support.labels, sampler.shape
    for classes, support, _, query, ways in zip(*draw, strict=True):
        assert len(set(classes)) == shape.ways
        assert len({*support.ravel(), *query}) == shape.ways * (shape.shots + shape.queries)
        assert (labels[support] == classes[:, None]).all()
        assert (labels[query] == classes[ways]).all()
        assert shape.imbalance or (np.bincount(ways) == shape.queries).all()


@given(samplers(), st.integers(0, 9))
def test_an_episode_depends_on_its_index_and_not_on_its_batch(sampler, index):
    for whole, alone in zip(sampler.draw(0, 10), sampler.draw(index, index + 1), strict=True):
        assert (whole[index] == alone[0]).all()


def test_the_list_of_episodes_is_stable_between_releases():
    draw = sampler_of(subset_of([5] * 6), Shape(3, 1, 2), seed=7).draw(41, 42)
    assert (draw.classes.tolist(), draw.query.tolist()) == ([[4, 0, 1]], [[6, 2, 4, 8, 24, 23]])


def test_position_says_nothing_about_class_image_or_label():
    draw = sampler_of(subset_of([7] * 9), Shape(4, 2, 3), seed=0).draw(0, 6000)
    columns = [*draw.classes.T, *draw.labels.T, *draw.query.T, *draw.support.reshape(6000, -1).T]
    assert min(stats.chisquare(np.bincount(column)).pvalue for column in columns) > 1e-4


def test_ways_can_come_from_one_coarse_class():
    subset = subset_of([4] * 12, families=3)
    draw = sampler_of(subset, Shape(3, 1, 1, within_coarse=True), 0).draw(0, 60)
    coarse = subset.coarse_ids(())[draw.classes]
    assert (coarse == coarse[:, :1]).all()
    assert set(coarse[:, 0]) == {0, 1, 2}
    with pytest.raises(fsz.InputError, match="No coarse class"):
        sampler_of(subset, Shape(5, 1, 1, within_coarse=True), 0)


def test_imbalance_needs_room_and_gets_it_by_default():
    options = {"dataset": features(6, 20), "split": "all", "imbalance": 2}
    tasks = plan_of(**options).tasks
    counts = [np.bincount(labels, minlength=5) for labels in tasks.draw(0, 200).labels]
    assert tasks.queries == 5
    assert np.std(counts) > 2.5
    with pytest.raises(fsz.ImpossibleTaskError, match="could not change its share"):
        plan_of(queries=15, **options)


def test_imbalanced_shares_follow_the_dirichlet_distribution():
    draw = sampler_of(subset_of([600] * 5), Shape(5, 1, 100, imbalance=2.0), 0).draw(0, 1000)
    assert stats.kstest((draw.labels == 2).mean(1), stats.beta(2, 8).cdf).pvalue > 0.01


def test_the_hash_follows_the_episodes_and_not_the_method(run, photos, tmp_path):
    first = run()
    assert run("mahinet", train_seed=3, image_size=32).episodes_hash == first.episodes_hash
    changes = [{"seed": 1}, {"episodes": 21}, {"ways": 4}, {"queries": 2}, {"split": "val"}]
    assert len({run(**change).episodes_hash for change in changes} | {first.episodes_hash}) == 6
    for number, path in enumerate(sorted(photos.rglob("*.png"), reverse=True)):
        renamed = tmp_path / "renamed" / path.parent.relative_to(photos) / f"{number}.png"
        renamed.parent.mkdir(parents=True, exist_ok=True)
        renamed.write_bytes(path.read_bytes())
    assert run(dataset=tmp_path / "renamed").episodes_hash == first.episodes_hash


def test_queries_default_to_what_the_smallest_class_leaves():
    options = {"split": "all", "episodes": 2, "shots": 4}
    assert fsz.run("protonet", dataset=features(images=10), **options).queries == 6
    assert fsz.run("protonet", dataset=features(images=40), **options).queries == 15
