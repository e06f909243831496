"""What every format of a report is made from."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fsz.report.opening import any_tuned, opening_table
from fsz.report.tables import Table
from fsz.results.comparison import Section
from fsz.results.overview import Overview


class Contents(NamedTuple):
    title: str
    sections: Sequence[Section]
    latex: Mapping[str, str]
    """What the user wants in LaTeX for a row's or a dataset's name. It is not escaped."""

    @property
    def opening(self) -> Table | None:
        """None where it would only repeat the first section's table."""
        overview = Overview.of(self.sections)
        tells_more = len(overview.sections) > 1 or any_tuned(overview)
        return opening_table(overview) if tells_more else None
