"""Turns a head's logits into probabilities that can be believed, and its signs into novelty.

docs/methods/pretrained.md gives the reasons, and where the constants come from.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fsz.evaluate.held_out import HeldOut, held_out_classes
from fsz.evaluate.novelty import Limits
from fsz.evaluate.support import SupportSet

_USUAL_MARGIN, _USUAL_SPREAD = 12.0, 1.55
"""Of well-calibrated logits: a shot's lead over other classes, and the spread among wrong ones."""
_MOST_SAY_OF_SPREAD, _ENOUGH_VALUES = 0.6, 6
_GROWTH_WITH_WAYS = 0.15
_UNSEEN_MISTAKES = 0.5
_DOUBT = 0.3
"""The prior's standard deviation, of the scale's log."""
_MOST_OWN_SHOTS, _MOST_OWN_LOGITS = 500, 1 << 23
_MOST_LOGITS = 1 << 21
_LEAST = 1e-20


@dataclass(frozen=True)
class Calibration:
    scale: float = 1.0
    """Multiplies the logits. It is one over the temperature."""
    limits: Limits | None = None


def calibrate(support: SupportSet, held: HeldOut | None) -> Calibration:
    """Where most classes have one photo, whole classes are held out in place of photos."""
    if not len(support.rows):
        return Calibration()
    variances = _variances_among_wrong(held, support.ways) if held else torch.zeros(0)
    classes = len(np.unique(support.ways))
    if classes < 2:
        limits = None
    elif held and 2 * len(held.signs.distance) >= min(classes, _MOST_OWN_SHOTS):
        limits = Limits.of_known(held.signs, held.kept, support.positions)
    else:
        variances, signs = held_out_classes(support)
        limits = Limits.of_strangers(signs)
    scale = _expected_scale(support, variances)
    return Calibration(_fitted_scale(held, support.ways, scale) if held else scale, limits)


def _variances_among_wrong(held: HeldOut, ways: np.ndarray) -> Tensor:
    count = held.logits.shape[1]
    if count < 3:
        return torch.zeros(0)
    step = 1 + held.logits.numel() // _MOST_LOGITS
    wrong = torch.arange(count) != torch.from_numpy(ways[held.rows][::step])[:, None]
    return held.logits[::step][wrong].view(-1, count - 1).var(1)


def _expected_scale(support: SupportSet, variances: Tensor) -> float:
    """What suits most tasks, judged by two sizes of the logits that need no held-out labels."""
    ways = support.classes
    count = min(_MOST_OWN_SHOTS, 1 + _MOST_OWN_LOGITS // ways)
    places = np.arange(0, len(support.rows), 1 + len(support.rows) // count)
    logits = support.logits(support.rows_at(places)).double()
    own = logits[torch.arange(len(places)), torch.tensor(support.ways[places])]
    margin = float((own - logits.mean(1)).mean()) * ways / (ways - 1)
    if not margin > _LEAST:  # the head cannot tell its own shots apart
        return 1.0
    log_scale = math.log(_USUAL_MARGIN / margin)
    if len(variances) and (spread := float(variances.mean().sqrt())) > margin * 1e-4:
        values = len(variances) * (ways - 2)
        say = _MOST_SAY_OF_SPREAD * values / (values + _ENOUGH_VALUES)
        log_scale += say * (math.log(_USUAL_SPREAD / spread) - log_scale)
    return math.exp(log_scale) * (ways / 10) ** _GROWTH_WITH_WAYS


def _fitted_scale(held: HeldOut, ways: np.ndarray, expected: float) -> float:
    """By the posterior mean of the temperature, which stays finite if every answer was right."""
    step = 1 + held.logits.numel() // _MOST_LOGITS
    logits, labels = held.logits[::step] * expected, torch.from_numpy(ways[held.rows][::step])
    logs = torch.linspace(-5, 3, 161)
    # As in Platt's scaling, a few photos are not taken to prove that nothing goes wrong.
    rivals = logits.scatter(1, labels[:, None], -torch.inf).argmax(1)
    own, rival = (F.one_hot(each, logits.shape[1]).float() for each in (labels, rivals))
    targets = own.lerp(rival, _UNSEEN_MISTAKES / (len(labels) + 1))
    losses = torch.empty_like(logs)  # a list of small tensors would keep large blocks from reuse
    for place, log in enumerate(logs):
        losses[place] = F.cross_entropy(logits * log.exp(), targets, reduction="sum")
    posterior = (-losses - (logs / _DOUBT).square() / 2).softmax(0)
    return expected / float(posterior @ (-logs).exp())
