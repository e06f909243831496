"""Accuracy at each level of a taxonomy, and how far up it the mistakes go."""

import numpy as np

from fsz.data.taxonomy import Taxonomy
from fsz.results.result import Levels


def levels_of(
    taxonomy: Taxonomy, true: np.ndarray, taken: np.ndarray, counts: np.ndarray, answers: int
) -> Levels | None:
    """The mistakes are pairs of classes, made `counts` times among so many `answers`."""
    if not taxonomy.depth:
        return None
    shared = taxonomy.shared(true, taken)
    lost = np.bincount(shared, counts, taxonomy.depth + 1).cumsum()[:-1]
    heights = np.bincount(taxonomy.depths[true] - shared, counts, taxonomy.depth + 1)
    return Levels(
        accuracies=(100 - 100 * lost / answers).tolist(),
        mistake_heights=(100 * heights / counts.sum()).tolist() if len(counts) else [],
    )
