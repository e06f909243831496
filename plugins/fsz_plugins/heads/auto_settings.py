"""How the head `auto` chooses its settings from the support set alone.

Each choice is a posterior mean over a grid. So with few shots it stays near its prior, and no
chance result decides it.
"""

import itertools
import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import fsz

SCALE = 12.0
"""From the regression's scores to logits."""
_SCALES = (4.0, 6.0, 9.0, 13.0, 19.0, 28.0, 42.0)
_INNER_IMPORTANCES = (0.015, 0.08, 0.4, 2.0)
_INNER_POWER, _INNER_DOUBT = 5, 1.2
_EMPHASIS = 4.0
_PENALTIES = {0.02: 0.85, 0.3: 0.15}
"""With their prior probabilities."""
_NAME_SCALES = (0.0, 0.4, 0.7, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6)
_CHANCE_OF_NO_MEANING = 0.6
_LEAST = 1e-6
_USUAL_SPREAD, _ITS_WEIGHT = 0.03, 5
"""Of the cosines between images and names, and the number of shots that this counts as."""


def class_weights(counts: Tensor) -> Tensor:
    """Targets of 1 / √shots keep a regression from favouring large classes. Even ones get 1."""
    counts = counts.clamp_min(1)
    return (counts.log().mean(-1, keepdim=True).exp() / counts).sqrt()


def chosen_settings(
    grams: Tensor, shots: fsz.Shots, spreads: Tensor, networks: list[int]
) -> tuple[Tensor, Tensor]:
    """Each piece's importance `[E, B]`, and the penalty `[E, 1, 1]`.

    `grams` `[E, B, N, N]` and `spreads` `[E, B]` are the pieces'. `networks` counts each one's.
    """
    grid = _grid(tuple(networks))
    log_spreads = spreads.clamp_min(_LEAST).log()
    of_own_network = log_spreads @ _like(spreads, grid.output_of_piece)
    log_importances = (
        of_own_network.unsqueeze(1) / 2 + _like(spreads, grid.log_factors)
    ).log_softmax(2)
    penalties = _like(spreads, grid.penalties)

    # Inner layers help where the outputs hardly vary, as on images unlike the networks' own.
    inner_to_outputs = log_spreads @ _like(spreads, grid.inner_minus_outputs)
    expected = (_INNER_POWER * inner_to_outputs).clamp_max(0).unsqueeze(1)
    surprise = (_like(spreads, grid.log_depths) - expected) / _INNER_DOUBT
    prior = _like(spreads, grid.log_priors) - surprise.square() / 2

    mixed = torch.einsum("ecb,ebij->ecij", log_importances.exp(), grams)
    posterior = (prior + _held_out_evidence(mixed, shots, penalties)).softmax(1)
    importance = (posterior.unsqueeze(2) * log_importances).sum(1).softmax(1)
    return importance, (posterior @ penalties.log()).exp()[:, None, None]


class _Grid(NamedTuple):
    """C candidates for B pieces."""

    log_factors: np.ndarray  # [C, B]
    log_depths: np.ndarray  # [C], the inner layers' factor
    penalties: np.ndarray  # [C]
    log_priors: np.ndarray  # [C]
    output_of_piece: np.ndarray  # [B, B], picks for each piece its network's output
    inner_minus_outputs: np.ndarray  # [B], takes the difference of the two means


@cache
def _grid(networks: tuple[int, ...]) -> _Grid:
    """Each network stressed or none, times each importance of inner layers, times each penalty."""
    outputs = np.cumsum(networks) - networks
    owners = np.repeat(outputs, networks)
    pieces = np.arange(len(owners))
    inner = pieces != owners
    candidates = itertools.product(
        [-1, *outputs] if len(outputs) > 1 else [-1],
        _INNER_IMPORTANCES if inner.any() else [1.0],
        _PENALTIES,
    )
    stressed, depths, penalties = map(np.array, zip(*candidates, strict=True))
    log_depths = np.log(depths)
    return _Grid(
        log_factors=math.log(_EMPHASIS) * (owners == stressed[:, None])
        + np.outer(log_depths, inner),
        log_depths=log_depths,
        penalties=penalties,
        log_priors=np.log([_PENALTIES[penalty] for penalty in penalties]),
        output_of_piece=pieces[:, None] == owners,
        inner_minus_outputs=inner / max(1, int(inner.sum())) - ~inner / len(outputs),
    )


def _held_out_evidence(grams: Tensor, shots: fsz.Shots, penalties: Tensor) -> Tensor:
    """The log-likelihood `[E, C]` of the shots' labels, as the other shots would predict each.

    With G = (K + λI)⁻¹, the prediction for shot i without it is Yᵢ - (GY)ᵢ / Gᵢᵢ.
    """
    labels, real = shots.labels.unsqueeze(1), shots.real.unsqueeze(1)
    identity = torch.eye(grams.shape[2], device=grams.device, dtype=grams.dtype)
    kernels = (grams + 1) * (real * real.mT) + penalties[:, None, None] * identity
    inverses = torch.linalg.inv_ex(kernels).inverse
    scores = labels - inverses @ labels / inverses.diagonal(dim1=2, dim2=3).unsqueeze(3)
    counts = labels.sum(2, keepdim=True)
    scores = scores * class_weights(counts - labels)
    asked = labels * (counts > 1)  # a class's only shot leaves nothing to learn it from
    return _log_likelihoods(scores, asked, _SCALES).logsumexp(-1)


def name_scale(cosines: Tensor, shots: fsz.Shots) -> Tensor:
    """`[E, 1, 1]`: the factor under which `cosines` alone would best explain the shots' labels."""
    centred = cosines - cosines.mean(2, keepdim=True)
    squares = (centred.square().mean(2, keepdim=True) * shots.real).sum(1, keepdim=True)
    count = shots.real.sum(1, keepdim=True)
    spread = ((squares + _ITS_WEIGHT * _USUAL_SPREAD**2) / (count + _ITS_WEIGHT)).sqrt()
    scales = _like(cosines, _NAME_SCALES)
    odds = _CHANCE_OF_NO_MEANING / (1 - _CHANCE_OF_NO_MEANING) * (len(_NAME_SCALES) - 1)
    evidence = _log_likelihoods(centred / spread, shots.labels, _NAME_SCALES)
    posterior = (evidence + math.log(odds) * (scales == 0)).softmax(1)
    return (posterior @ scales)[:, None, None] / spread


def _like(tensor: Tensor, values: Sequence[float] | np.ndarray) -> Tensor:
    return fsz.upload(np.array(values, np.float32), tensor.device).to(tensor.dtype)


def _log_likelihoods(scores: Tensor, labels: Tensor, scales: tuple[float, ...]) -> Tensor:
    """`[..., scales]`: of the labels, under the softmax of the scores times each scale."""
    each = [((scale * scores).log_softmax(-1) * labels).sum((-2, -1)) for scale in scales]
    return torch.stack(each, -1)
