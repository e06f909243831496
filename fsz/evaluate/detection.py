"""How well a score tells the unknown queries of an open-set task from the known ones."""

import numpy as np
from scipy.stats import rankdata

_RECALL = 0.9


def detection_figures(strangeness: np.ndarray, unknown: np.ndarray) -> dict[str, np.ndarray]:
    """Both are `[E, Q]`, and each figure is `[E]`, in percent. Ties count as in scikit-learn."""
    positives, negatives = unknown.sum(1), (~unknown).sum(1)
    # Mann and Whitney's U: the pairs in which the unknown query is the stranger.
    wins = (rankdata(strangeness, axis=1) * unknown).sum(1) - positives * (positives + 1) / 2

    # Each unknown query's score as a threshold: how many reach it, and how many of those rightly.
    flagged = rankdata(-strangeness, "max", axis=1)
    found = rankdata(np.where(unknown, -strangeness, np.inf), "max", axis=1)
    precision = found / flagged
    enough = unknown & (found / positives[:, None] >= _RECALL)
    strictest = np.where(enough, flagged, np.inf).argmin(1)
    return {
        "auroc": 100 * wins / (positives * negatives),
        "aupr": 100 * (precision * unknown).sum(1) / positives,
        "precision_at_90": 100 * precision[np.arange(len(precision)), strictest],
    }
