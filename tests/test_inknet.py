"""The character recipe's parts, against their definitions."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import fsz
from fsz_plugins import prototypes
from fsz_plugins.backbones.inknet import InkNet, centred
from fsz_plugins.heads.discriminant import Discriminant
from test_equations import DIM, episode

CONTEXT = fsz.Context((1, 64, 64), (), ())


def character(side=16, left=8, top=8):
    strokes = torch.rand(1, 1, 4, 4, generator=torch.Generator().manual_seed(0)).round()
    ink = F.interpolate(strokes, side)
    return F.pad(ink, (left, 64 - side - left, top, 64 - side - top))


@given(st.integers(0, 32), st.integers(0, 32))
def test_centring_undoes_a_move_and_nearly_undoes_a_change_of_size(left, top):
    view = centred(character(32, left, top))
    assert_close(view, centred(character(32)), atol=0.01, rtol=0)
    assert (view - centred(character(20))).abs().mean() < 0.02 < view.mean()


def test_a_blank_image_stays_blank():
    assert not centred(torch.zeros(1, 3, 64, 64)).any()


def test_dark_ink_on_light_paper_gives_the_same_features():
    net = InkNet(CONTEXT, width=4).eval()
    assert_close(net(0.9 - 0.8 * character()), net(0.8 * character()))


def test_the_views_are_the_eight_turns_and_mirrors():
    one, eight = (InkNet(CONTEXT, width=4, views=views).eval() for views in (1, 8))
    eight.load_state_dict(one.state_dict())
    sides = (character(32), character(32).flip(3))
    expected = torch.cat([one(side.rot90(turns, (2, 3))) for side in sides for turns in range(4)])
    apart = torch.cdist(eight(character(32)).view(8, -1) * 8**0.5, expected)
    assert apart.argmin(1).sort().values.tolist() == list(range(8))
    assert apart.amin(1).max() < 1e-3


@pytest.mark.parametrize("shots", [[2, 1, 3], [DIM, 9, 2], [1, 1, 1]])
def test_the_discriminant_is_a_mahalanobis_distance(shots):
    query, classes, task = episode(shots, prototypes.Mean())
    classes = [torch.stack(list(each)) for each in classes]
    residuals = torch.cat([each - each.mean(0) for each in classes])
    penalty = 2 * residuals.square().sum(1).mean() or 1
    metric = (torch.eye(DIM) + residuals.T @ residuals / penalty).inverse()
    gaps = query[0, :, None] - torch.stack([each.mean(0) for each in classes])
    head = Discriminant(2, 0.1)
    task.weights.update(head.episode_weights(task))
    expected = -0.1 * (gaps @ metric * gaps).sum(2)
    assert_close(head(query, task)[0].log_softmax(1), expected.log_softmax(1))
