"""Classifies support images with the rest of the support set, since users have nothing else."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsz.evaluate.novelty import Signs
from fsz.evaluate.support import SupportSet

_FOLDS = 5
_MOST_LOGITS = 1 << 25
_MOST_SIGNS = 400
"""In a fold. Each takes a pass over the support set."""
_MOST_PHOTOS_FOR_SIGNS = 10
"""Of a class. Among more, most photos have a near twin from the same sitting, and limits that
suit those would call new photos unknown."""


class HeldOut(NamedTuple):
    rows: np.ndarray
    """Of the support set."""
    logits: Tensor
    signs: Signs
    """Of some of them."""
    kept: float
    """The mean share of its class's photos that was left to judge each by."""


def held_out_photos(support: SupportSet, photos: np.ndarray, askable: np.ndarray) -> HeldOut | None:
    """Five folds of each class's photos. Rows that share a number in `photos` stay together.

    A class's only photo is not asked, unless the head does without shots. None if none is asked.
    """
    places, counts = _places_in_class(support.ways, photos)
    head = support.model.head
    spare = (counts > 1) | head.fixed_classes | (not head.reads_shots)
    folds = np.where(counts > 1, places % _FOLDS, -1)
    asked = _few_folds(np.flatnonzero(askable & spare), folds, _MOST_LOGITS // support.classes)
    large_classes = np.median(counts) > _MOST_PHOTOS_FOR_SIGNS
    rows, logits, signs = [], [], []
    for fold in np.unique(folds[asked]):
        own = asked[folds[asked] == fold]
        rest = support.only(folds != fold) if fold >= 0 else support
        rows.append(own)
        logits.append(rest.logits(support.rows_at(own)))
        if fold >= 0:
            if large_classes:
                rest = support.only((folds != fold) & (places < _MOST_PHOTOS_FOR_SIGNS))
            signs.append(rest.signs(support.rows_at(_thinned(own, _MOST_SIGNS))))
        del rest  # so that two folds never take memory together
    if not rows:
        return None
    kept = 1 - np.mean(1 / counts[asked].clip(2, _FOLDS))
    return HeldOut(np.concatenate(rows), torch.cat(logits), _joined(signs), float(kept))


def held_out_classes(support: SupportSet) -> tuple[Tensor, Signs]:
    """Images whose whole class is left out: the variance of each one's logits, and their signs."""
    classes = np.unique(support.ways)
    folds = np.searchsorted(classes, support.ways) % _FOLDS
    variances, signs = [], []
    for fold in np.unique(folds):
        rest = support.only(folds != fold)
        strangers = support.rows_at(_thinned(np.flatnonzero(folds == fold), _MOST_SIGNS))
        signs.append(rest.signs(strangers))
        if rest.classes > 1:
            variances.append(rest.logits(strangers).var(1))
    return torch.cat(variances or [torch.zeros(0)]), _joined(signs)


def _places_in_class(ways: np.ndarray, photos: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, its photo's place among those of its class, and how many these are."""
    pairs = np.column_stack([ways.astype(np.uint64), photos])
    distinct, of_row = np.unique(pairs, axis=0, return_inverse=True)
    counts = np.bincount(distinct[:, 0].astype(np.int64))
    return of_row.ravel() - (np.cumsum(counts) - counts)[ways], counts[ways]


def _few_folds(rows: np.ndarray, folds: np.ndarray, most: int) -> np.ndarray:
    """At most so many rows, from no more folds than that takes, since each fold is a new fit."""
    if len(rows) > most:
        rows = rows[folds[rows] <= np.sort(folds[rows])[most]]
    return _thinned(rows, most)


def _thinned(rows: np.ndarray, most: int) -> np.ndarray:
    return rows[:: 1 + (len(rows) - 1) // max(1, most)] if len(rows) else rows


def _joined(signs: list[Signs]) -> Signs:
    if not signs:
        return Signs(torch.zeros(0), torch.zeros(0))
    return Signs(*map(torch.cat, zip(*signs, strict=True)))
