"""The table that a report opens with: methods by datasets."""

from collections import Counter
from collections.abc import Callable
from itertools import takewhile
from typing import NamedTuple

from fsz.report.tables import (
    ABSENT,
    TIE,
    Table,
    Text,
    accuracy_text,
    auroc_text,
    distinct,
    interval_meanings,
    what_all_share,
)
from fsz.results.comparison import Cell, Column, Section
from fsz.results.overview import Overview
from fsz.results.result import Result


class _Figures(NamedTuple):
    """One column of the table."""

    group: str
    title: str
    by_row: dict[str, Text]


def opening_table(overview: Overview, ranked: bool = True) -> Table:
    """If `ranked`, the best method comes first, and the summary before the datasets."""
    figures, summaries = _of_datasets(overview), _summaries(overview)
    columns = summaries + figures if ranked else figures + summaries
    rows = overview.rows
    if ranked:
        rows = sorted(rows, key=lambda row: -overview.means.get(row, -1))
    cells = [
        [
            Text(row, _remarks(runs_of(overview, row))),
            *(c.by_row.get(row, Text(ABSENT)) for c in columns),
        ]
        for row in rows
    ]
    header, groups = ["Method", *(c.title for c in columns)], ["", *(c.group for c in columns)]
    return Table("Overview", _caption(overview), header, cells, groups if any(groups) else ())


def runs_of(overview: Overview, row: str) -> list[Result]:
    return [column.cells[row].runs[0] for column in overview.columns if row in column.cells]


def _remarks(runs: list[Result]) -> str:
    """What a reader must know before comparing this row with another."""
    pretraining = distinct(run.pretraining for run in runs if run.pretraining)
    marks = distinct(run.marks for run in runs if run.marks)
    return ", ".join(filter(None, (marks, pretraining and f"pretrained on {pretraining}")))


def shared_words(overview: Overview) -> list[str]:
    """How the titles of all columns start, such as `5-way`. The header leaves that out."""
    titles = [column.title.split() for column in overview.columns]
    alike = takewhile(lambda words: len(set(words)) == 1, zip(*titles, strict=False))
    common = [words[0] for words in alike]
    used_up = {len(title) == len(common) for title in titles}
    return [] if len(used_up) > 1 or (len(overview.sections) == 1 and all(used_up)) else common


def scope_of(overview: Overview) -> str:
    """What holds for every column."""
    alone = overview.sections[0].title if len(overview.sections) == 1 else ""
    parts = {_part_of(section) for section in overview.sections}
    part = min(parts) if len(parts) == 1 and not alone else ""
    return ", ".join(filter(None, (alone, " ".join(shared_words(overview)).rstrip(","), part)))


def _part_of(section: Section) -> str:
    run = section.columns[0].example
    return f"{run.split} {run.holds_out}"


def _of_datasets(overview: Overview) -> list[_Figures]:
    skipped, sections = len(shared_words(overview)), overview.sections
    names = Counter(section.dataset for section in sections)
    same_part = len({_part_of(section) for section in sections}) == 1
    found = []
    for section in sections:
        group = section.dataset if len(sections) > 1 else ""
        if group and not same_part and (names[group] > 1 or _part_of(section) != "test classes"):
            group += f" ({_part_of(section)})"
        for column in section.columns:
            title = " ".join(column.title.split()[skipped:])
            found.append(_Figures(group, title, _texts(column, accuracy_text)))
            if any(cell.auroc for cell in column.cells.values()):
                auroc = ", ".join(filter(None, (title, "AUROC")))
                found[-1] = found[-1]._replace(title=title or "Accuracy")
                found.append(_Figures(group, auroc, _texts(column, auroc_text)))
    if any(each.title for each in found):
        return found
    return [_Figures("", each.group, each.by_row) for each in found]


def _texts(column: Column, text: Callable[[Cell], Text]) -> dict[str, Text]:
    return {row: text(cell) for row, cell in column.cells.items()}


def _summaries(overview: Overview) -> list[_Figures]:
    found = []
    if len(overview.sections) > 1 and overview.means:
        means = {row: Text(f"{mean:.2f}") for row, mean in overview.means.items()}
        ranks = {row: Text(f"{rank:.2f}") for row, rank in overview.ranks.items()}
        found += [_Figures("", "Mean", means), _Figures("", "Rank", ranks)]
    if any_tuned(overview):
        tried = {row: max(run.tried for run in runs_of(overview, row)) for row in overview.rows}
        found.append(_Figures("", "Tried", {row: Text(str(n)) for row, n in tried.items()}))
    return found


def any_tuned(overview: Overview) -> bool:
    return any(cell.runs[0].tuned for column in overview.columns for cell in column.cells.values())


def _caption(overview: Overview) -> str:
    cells = [cell for column in overview.columns for cell in column.cells.values()]
    scope = scope_of(overview)
    sentences = [
        f"Accuracy in percent{scope and f': {scope}'}.",
        f"± is a {interval_meanings(cells)}.",
        f"Bold is significantly above the rest of its column, and {TIE} marks a tie for the top.",
    ]
    if len(overview.sections) > 1 and overview.means:
        sentences.append(
            "Mean is the mean accuracy, and Rank the mean place among the methods that have one. "
            "Each dataset weighs the same, and no test pairs across datasets."
        )
    if overview.uncounted:
        sentences.append("A column that half of the methods lack counts in neither.")
    if any_tuned(overview):
        sentences.append(
            "Tried counts the settings that a search on validation data chose among; 1 is a "
            "method as it came."
        )
    return " ".join(sentences) + what_all_share(overview.sections[0])
