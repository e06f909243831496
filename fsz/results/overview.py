"""Methods by datasets: each method's mean accuracy and mean rank. It pairs nothing."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy.stats import rankdata

from fsz.results.comparison import Column, Section


class Overview(NamedTuple):
    sections: list[Section]
    rows: list[str]
    means: dict[str, float]
    ranks: dict[str, float]
    """Both only of the rows that have every column which counts. Each dataset weighs the same."""
    uncounted: int
    """The columns that at least half of the rows lack."""

    @classmethod
    def of(cls, sections: Sequence[Section]) -> Self:
        current = [section for section in sections if not section.outdated]
        # Validation chose the settings, so its figures do not belong in a mean with the others.
        shown = [s for s in current if s.columns[0].example.split != "val"] or current
        rows = list(dict.fromkeys(row for section in shown for row in section.rows))
        columns = [(section.dataset, column) for section in shown for column in section.columns]
        counted = [each for each in columns if 2 * len(each[1].cells) > len(rows)]
        whole = [row for row in rows if all(row in column.cells for _, column in counted)]
        if not (counted and whole):
            return cls(shown, rows, {}, {}, 0)
        sizes = Counter(dataset for dataset, _ in counted)
        weights = [1 / sizes[dataset] for dataset, _ in counted]
        accuracies = np.array([[c.cells[row].accuracy for _, c in counted] for row in whole])
        # Rounded, so that equal figures tie however they were summed.
        ranks = rankdata(-accuracies.round(9), axis=0)
        by_row = (np.average(table, 1, weights).tolist() for table in (accuracies, ranks))
        means, mean_ranks = (dict(zip(whole, values, strict=True)) for values in by_row)
        return cls(shown, rows, means, mean_ranks, len(columns) - len(counted))

    @property
    def columns(self) -> list[Column]:
        return [column for section in self.sections for column in section.columns]
