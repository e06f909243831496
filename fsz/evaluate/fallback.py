"""The most specific answer that a classifier is sure of: a class, or else an ancestor."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from fsz.data.taxonomy import Taxonomy
from fsz.evaluate.novelty import Strangeness, is_unknown

NO_ANSWER = -1


class Candidates(NamedTuple):
    """For each image, the likeliest node of each level from the top, and last the likeliest class.

    A node's probability is the sum of its classes'. Both fields are `[N, depth + 1]`.
    """

    places: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, probabilities: Tensor, taxonomy: Taxonomy) -> Self:
        nodes = len(taxonomy.nodes)
        best = []
        for ancestors in torch.from_numpy(taxonomy.ancestors).unbind(1):
            sums = probabilities.new_zeros(len(probabilities), nodes + 1)
            sums.index_add_(1, ancestors.where(ancestors >= 0, nodes), probabilities)
            best.append(sums[:, :nodes].max(1))
        best.append(probabilities.max(1))
        values, places = (torch.stack(each, 1).numpy() for each in zip(*best, strict=True))
        return cls(places, values.clip(max=1))

    def given(self, strangeness: Strangeness | None) -> Self:
        """An unknown image gets no class. If it resembles some, it may share their ancestors."""
        if strangeness is None:
            return self
        probabilities = self.probabilities * ~strangeness.far.numpy()[:, None]
        probabilities[is_unknown(strangeness.novelty).numpy(), -1] = 0
        return self._replace(probabilities=probabilities)

    def levels_at(self, confidence: float) -> np.ndarray:
        """For each image the deepest column that reaches it, or `NO_ANSWER`."""
        columns = np.arange(self.places.shape[1])
        return np.where(self.probabilities >= confidence, columns, NO_ANSWER).max(1)

    def right(self, true: np.ndarray, taxonomy: Taxonomy) -> np.ndarray:
        """Whether each is its image's `true` class or an ancestor of that."""
        return self.places == np.column_stack([taxonomy.ancestors[true], true])
