"""Work that is too large shrinks, with the same result, or is refused before it trains."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import fsz
from conftest import SMALL
from fsz import testing
from fsz.runtime import memory
from fsz.train.trainer import Trainer
from fsz_plugins.gradient_steps import GradientSteps
from fsz_plugins.learners.meta import Maml, Reptile

OF_CUDA = torch.OutOfMemoryError("CUDA out of memory")
OF_MPS = RuntimeError("MPS backend out of memory (MPS allocated: 8.00 GB)")


@given(st.integers(0, 200), st.integers(1, 300), st.integers(1, 50))
def test_portions_cover_each_item_once(count, size, most):
    def work(rows):
        if rows.stop - rows.start > most:
            raise OF_MPS
        return range(count)[rows]

    done = [items for _, items in fsz.Portions("").of(count, size, work)]
    assert [item for items in done for item in items] == list(range(count))


def test_only_a_lack_of_memory_shrinks_a_portion():
    def failing(error):
        def work(rows):
            raise error

        return list(fsz.Portions("Too large.").of(8, 8, work))

    with pytest.raises(fsz.FszError, match="Too large"):
        failing(OF_CUDA)
    with pytest.raises(RuntimeError, match="shapes"):
        failing(RuntimeError("The shapes differ"))


def test_counted_bytes_are_those_alive_at_once():
    earlier = torch.zeros(1000)

    def work():
        first = earlier.view(10, 100) + 1
        for _ in range(5):
            first.add_(first * 2)

    assert memory.peak_bytes(work) == 2 * 4000


@pytest.mark.parametrize("error", [OF_CUDA, OF_MPS])
@pytest.mark.parametrize("learner", [Maml, Reptile])
def test_running_out_halfway_leaves_the_gradient_as_it_was(monkeypatch, learner, error):
    subject = testing.Subject("maml", set=SMALL | {"adapter.steps": 1})
    data = SimpleNamespace(episodes=lambda *_: (subject.episodes(), subject.labels()))
    monkeypatch.setattr(GradientSteps, "together", lambda self, episodes: len(episodes) > 1)

    class Cramped(learner):
        def of_episodes(self, model, episodes, labels):
            outcome = super().of_episodes(model, episodes, labels)
            if len(episodes) > 1:
                raise error
            return outcome

    outcomes = []
    for each in (learner(), Cramped()):
        model = subject.model()
        outcomes.append([each.backward(model, data, 0), *(w.grad for w in model.parameters())])
    assert_close(*outcomes)


def test_embedding_shrinks_its_batches(run):
    class Cramped(torch.nn.Flatten):
        def forward(self, images):
            if len(images) > 3:
                raise OF_MPS
            return super().forward(images)

    assert run(backbone=Cramped()).accuracy == run(backbone=torch.nn.Flatten()).accuracy


def test_a_step_that_runs_out_of_memory_names_its_options(run):
    class Cramped(torch.nn.Conv2d):
        def forward(self, images):
            if self.training:
                raise OF_CUDA
            return super().forward(images)

    with pytest.raises(fsz.FszError, match=r"does not fit .* Lower train\.ways"):
        run(backbone=Cramped(3, 4, 3))


@pytest.mark.parametrize(
    ("method", "too_large", "advised"),
    [
        ("maml", {"train": {"ways": 19, "shots": 4}}, {"train": {"ways": 2, "shots": 1}}),
        ("simpleshot", {"pretrain.batch": 150}, {"pretrain.batch": 8}),
    ],
)
def test_a_stage_that_cannot_fit_is_refused_before_any_trains(
    run, monkeypatch, method, too_large, advised
):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 40 << 20)
    small = {"backbone.width": 48, "pretrain.batch": 8}
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self: pytest.fail("It trained."))
        with pytest.raises(fsz.InputError, match=r"takes at least .* Lower \w*train\."):
            run(method, small | too_large)
    assert run(method, small | advised, steps=1, episodes=2).stages


def test_an_episode_that_cannot_fit_is_refused_before_training(run, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 40 << 20)
    with pytest.raises(fsz.InputError, match="One episode of finetune takes at least"):
        run("finetune", {"backbone.width": 64}, image_size=128, ways=6, shots=6)
