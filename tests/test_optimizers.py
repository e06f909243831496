import math

import pytest
import torch
from torch.testing import assert_close

import fsz
from conftest import plan_of
from fsz.train.optimizers import Muon, Optimizers, rate


@pytest.mark.parametrize("shape", [(8, 16, 3, 3), (40, 16, 1, 1)])
def test_muon_is_nesterov_momentum_and_five_newton_schulz_steps(shape):
    torch.manual_seed(0)
    kernels = [torch.nn.Parameter(torch.randn(shape).double()) for _ in range(2)]
    optimizer = Muon([{"params": kernels, "lr": 0.1}], momentum=0.9, weight_decay=0.5)
    expected, velocity = kernels[1].detach().clone(), 0
    for _ in range(3):
        for kernel in kernels:
            kernel.grad = torch.randn_like(kernel)
        velocity = 0.9 * velocity + kernels[1].grad
        ahead = (kernels[1].grad + 0.9 * velocity).flatten(1)
        left, values, right = torch.linalg.svd(ahead / ahead.norm(), full_matrices=False)
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        assert 0.6 < values.min() < values.max() < 1.3
        expected = expected * (1 - 0.1 * 0.5) - 0.1 * (left * values @ right).view(shape)
        optimizer.step()
    assert_close(kernels[1].detach(), expected)


def test_by_default_muon_takes_the_wide_kernels_and_adamw_the_rest(photos):
    model = plan_of(dataset=photos, set={"backbone.width": 16}).model
    muon, adamw = Optimizers(fsz.Learner(), model).all
    wide = [block.conv.weight for block in model.backbone.blocks[1:]]
    assert (type(muon), type(adamw)) == (Muon, torch.optim.AdamW)
    assert set(muon.param_groups[0]["params"]) == set(wide)
    assert set(adamw.param_groups[0]["params"]) == set(model.parameters()) - set(wide)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("triangle", [0.2, 1, 75 / 95, 1 / 95]),
        ("linear", [1, 0.96, 0.75, 0.01]),
        ("cosine", [math.cos(math.pi * step / 200) ** 2 for step in (0, 4, 25, 99)]),
        ("halving", [1, 1, 1 / 2, 1 / 8]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_a_schedule_sets_each_steps_rate(photos, schedule, expected):
    learner = fsz.Learner(steps=100, schedule=schedule, halve_every=25, lr=0.5)
    assert [rate(learner, step) for step in (0, 4, 25, 99)] == pytest.approx(expected)
    optimizers = Optimizers(learner, plan_of(dataset=photos).model)
    optimizers.step(25)
    assert optimizers.all[1].param_groups[0]["lr"] == pytest.approx(0.5 * expected[2])


def test_drops_scale_the_schedule_from_their_share_of_the_steps():
    learner = fsz.Learner(steps=10, schedule="constant", drops=((0.8, 0.01), (0.5, 0.1)))
    assert [rate(learner, step) for step in range(10)] == [1] * 5 + [0.1] * 3 + [0.01] * 2
