"""The coarse classifier that a support set teaches by itself: a class's relatives vote for it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.ridge import ridge_inverse
from fsz_plugins.hierarchy.levels import Level

_PENALTY = 1.0
_HALF_TRUSTED_SIZE = 4
"""The mean score of a group of so many classes counts half."""
_CLEAR_LIKENESS = 0.03
_COLUMNS_AT_ONCE = 64
_LEAST = 1e-12


class Relatives(NamedTuple):
    """A ridge regression gives each way a score, and a way's votes are a weighted sum of its
    relatives' standardised scores. But for their spread, that is linear in the query."""

    centre: Tensor  # [E, 1, D]
    voting: Tensor  # [E, W, D]
    spreading: Tensor
    """`[E, min(W, D), D]`. Its product with a query is as long as the scores' spread."""
    trust: Tensor
    """`[E, 1, 1]`. It is 0 unless relatives are more alike than other classes."""

    @classmethod
    def of(cls, shots: fsz.Shots, levels: list[Level]) -> Self:
        # With very many classes these tables are large, so they change in place or go early.
        units = shots.class_means()
        centre = units.mean(1, keepdim=True)
        F.normalize(units.sub_(centre), dim=2, out=units)
        sizes = [level.sizes(units) for level in levels]
        trusts, likeness = _trusts(units, levels, sizes)
        # A class with no ancestor votes for itself, so that it is not the only one without votes.
        voting = [torch.ones_like(levels[0].present), *(level.present for level in levels[1:])]
        most = torch.stack(trusts).amax(0)
        trusts[0] = trusts[0].where(levels[0].present, most)
        shares = [
            trust * votes / (size + _HALF_TRUSTED_SIZE)
            for trust, votes, size in zip(trusts, voting, sizes, strict=True)
        ]
        length = _length(shares, sizes)
        scoring = ridge_inverse(units, _PENALTY)
        del units
        scoring -= scoring.mean(1, keepdim=True)
        spreading = _shortened(scoring) / scoring.shape[1] ** 0.5
        for columns in scoring.split(_COLUMNS_AT_ONCE, 2):
            weighted = zip(shares, levels, strict=True)
            columns[:] = sum(share * level.sums(columns) for share, level in weighted) / length
        return cls(centre, scoring, spreading, most * (1 - likeness))

    def joined(self, logits: Tensor, query: Tensor, weight: Tensor) -> Tensor:
        """`logits` `[E, W, Q]` with the votes at this `weight`, and as far apart as they were."""
        query = (query - self.centre).mT
        of_scores = fsz.root((self.spreading @ query).square().sum(1, keepdim=True))
        logits = logits - logits.mean(1, keepdim=True)
        spread = _spread(logits)
        joined = logits.baddbmm(self.voting, query * (weight * self.trust * spread / of_scores))
        return joined * (spread / _spread(joined - joined.mean(1, keepdim=True)))


def _shortened(rows: Tensor) -> Tensor:
    """No more rows than columns, with the same product RᵀR."""
    return rows if rows.shape[1] <= rows.shape[2] else torch.linalg.qr(rows, mode="r").R


def _trusts(units: Tensor, levels: list[Level], sizes: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """For each level, how surely its groups are tighter than those above. And the top likeness.

    A likeness is the mean cosine between two classes of one group.
    """
    ways, lengths = units.shape[1], units.square().sum((1, 2), keepdim=True)
    gram = units @ units.mT if ways < units.shape[2] else units.mT @ units
    squares = (gram.square().sum((1, 2), keepdim=True) - lengths).clamp_min(0)
    variance = squares / max(1, ways * (ways - 1))
    likeness, trusts = torch.zeros_like(lengths), []
    for level, size in zip(levels, sizes, strict=True):
        pairs = (size - 1).sum(1, keepdim=True).clamp_min(1)  # each one twice
        products = torch.linalg.vector_norm(level.totals(units), dim=2, keepdim=True).square()
        own = (products.sum(1, keepdim=True) - lengths) / pairs
        error = fsz.root(2 * variance / pairs)
        trusts.append(((own - likeness - error) / _CLEAR_LIKENESS).clamp(0, 1))
        likeness = likeness.maximum(own)
    return trusts, likeness


def _length(shares: list[Tensor], sizes: list[Tensor]) -> Tensor:
    """Of each way's weights on all ways' scores. At equal lengths, no group is favoured."""
    squared: Tensor | int = 0
    above: Tensor | int = 0
    for share, size in zip(shares, sizes, strict=True):
        squared, above = squared + size * share * (share + 2 * above), above + share
    return torch.as_tensor(squared).clamp_min(_LEAST).sqrt()


def _spread(centred: Tensor) -> Tensor:
    return fsz.root(centred.square().mean(1, keepdim=True))
