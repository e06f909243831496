"""Figures about a classifier, from its answers to photos whose classes are known."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fsz.data.taxonomy import Taxonomy
from fsz.evaluate.fallback import NO_ANSWER, Candidates
from fsz.evaluate.levels import levels_of
from fsz.evaluate.novelty import Strangeness
from fsz.evaluate.scores import calibration_error, overconfidence_by_bin
from fsz.results.assessment import ClassScore, Coverage, Fallback
from fsz.results.result import Confusion, Levels

_PROBABILITIES = (0.0, 0.5, 0.7, 0.9, 0.95, 0.99)
_MOST_CONFUSIONS = 20
_SUSPECT_ODDS, _SUSPECT_PROBABILITY = 10, 0.25
"""How much likelier than its label another class must be, and how likely at all."""


@dataclass(frozen=True)
class Answers:
    """With an entry for each photo."""

    true: np.ndarray
    predicted: np.ndarray
    probability: np.ndarray
    log_odds: np.ndarray
    """Of the predicted class against the true one."""
    candidates: np.ndarray
    sureness: np.ndarray
    """The two fields of `Candidates`."""

    @classmethod
    def of(
        cls,
        logits: Tensor,
        true: np.ndarray,
        taxonomy: Taxonomy,
        strange: Strangeness | None = None,
    ) -> Self:
        best, predicted = logits.max(1)
        log_odds = best - logits[torch.arange(len(true)), torch.tensor(true)]
        candidates = Candidates.of(logits.softmax(1), taxonomy)
        probability = candidates.probabilities[:, -1]
        candidates = candidates.given(strange)
        return cls(true, predicted.numpy(), probability, log_odds.numpy(), *candidates)

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    @property
    def right(self) -> np.ndarray:
        return self.true == self.predicted

    @property
    def calibration_error(self) -> float:
        return calibration_error(
            overconfidence_by_bin(self.probability, self.right), len(self.true)
        )

    def per_class(self, names: list[str], support_ways: np.ndarray) -> list[ClassScore]:
        photos = np.bincount(support_ways, minlength=len(names))
        asked = np.bincount(self.true, minlength=len(names))
        right = np.bincount(self.true, self.right, len(names))
        return [
            ClassScore(
                name=name, photos=shots, asked=count, accuracy=100 * hits / count if count else None
            )
            for name, shots, count, hits in zip(
                names, photos.tolist(), asked.tolist(), right.tolist(), strict=True
            )
        ]

    def confusions(self, names: list[str]) -> list[Confusion]:
        wrong = ~self.right
        pairs = Counter(sorted(zip(self.true[wrong], self.predicted[wrong], strict=True)))
        return [
            Confusion(true=names[true], predicted=names[taken], count=count)
            for (true, taken), count in pairs.most_common(_MOST_CONFUSIONS)
        ]

    def coverage(self) -> list[Coverage]:
        rows = []
        for least in _PROBABILITIES:
            sure = self.probability >= least
            accuracy = percent(self.right[sure])
            rows.append(Coverage(probability=least, coverage=100 * sure.mean(), accuracy=accuracy))
        return rows

    def levels(self, taxonomy: Taxonomy) -> Levels | None:
        true, taken = self.true[~self.right], self.predicted[~self.right]
        return levels_of(taxonomy, true, taken, np.ones(len(true)), len(self.true))

    def fallbacks(self, taxonomy: Taxonomy) -> list[Fallback]:
        candidates = Candidates(self.candidates, self.sureness)
        right, rows = candidates.right(self.true, taxonomy), []
        for confidence in _PROBABILITIES[1:] if taxonomy.depth else ():
            levels = candidates.levels_at(confidence)
            answered = np.flatnonzero(levels != NO_ANSWER)
            shares = 100 * np.bincount(levels[answered], minlength=right.shape[1]) / len(levels)
            accuracy = percent(right[answered, levels[answered]])
            rows.append(Fallback(confidence=confidence, shares=shares.tolist(), accuracy=accuracy))
        return rows

    def suspects(self) -> np.ndarray:
        """The places of the photos that are probably mislabelled, the likeliest first."""
        order = np.argsort(-self.log_odds, kind="stable")
        likelier = self.log_odds > np.log(_SUSPECT_ODDS)
        return order[(likelier & (self.probability > _SUSPECT_PROBABILITY))[order]]


def percent(truths: np.ndarray) -> float | None:
    return 100 * float(truths.mean()) if len(truths) else None
