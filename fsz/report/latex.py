"""A report as a LaTeX document, or its opening table alone, to paste into a paper."""

import textwrap
from collections.abc import Callable, Iterator, Mapping

from fsz.report.contents import Contents
from fsz.report.latex_text import escaped
from fsz.report.opening import any_tuned, opening_table, runs_of, scope_of
from fsz.report.tables import TIE, Table, Text, distinct, notes_of, tables_of
from fsz.report.wrapping import wrapped
from fsz.results.overview import Overview
from fsz.results.result import Result

_PREAMBLE = r"""\documentclass{article}
\usepackage[landscape,margin=15mm]{geometry}
\usepackage{booktabs,longtable,iftex}
\ifPDFTeX\usepackage[T1]{fontenc}\fi
\setlength{\LTcapwidth}{0.9\textwidth}
\begin{document}"""
_COLUMNS_ON_A_PAGE = 6
_PAGE_WIDTH, _NAME_WIDTHS = 106, (16, 36)
"""In characters. A longer name continues on further lines."""
_MARKS: dict[str, Callable[[Result], str | None]] = {
    "T": lambda run: "transductive" if run.transductive else None,
    "N": lambda run: "uses class names" if run.class_names else None,
    "P": lambda run: run.pretraining and f"pretrained on {run.pretraining}",
}


def document(contents: Contents) -> str:
    lines = [_PREAMBLE, rf"\section*{{{escaped(contents.title)}}}"]
    if opening := contents.opening:
        lines += _long_tables(opening, opening.title, contents.latex)
    for section in contents.sections:
        for table in tables_of(section):
            lines += _long_tables(table, f"{table.title} on {section.title}", contents.latex)
        lines += [escaped(note) + "\n" for note in notes_of(section)]
    return "\n".join([*lines, r"\end{document}", ""])


def _long_tables(table: Table, title: str, own: Mapping[str, str]) -> Iterator[str]:
    """A wide table continues in another."""
    for start in range(1, len(table.header), _COLUMNS_ON_A_PAGE):
        columns = slice(start, start + _COLUMNS_ON_A_PAGE)
        titles = [_stacked(title, own) for title in table.flat_header[columns]]
        yield rf"\begin{{longtable}}{{p{{0.3\textwidth}}{'r' * len(titles)}}}"
        yield rf"\caption{{{escaped(f'{title}. {table.caption}')}}} \\"
        yield from (r"\toprule", _line([table.header[0], *titles]), r"\midrule", r"\endhead")
        for row in table.rows:
            yield _line([_name(row[0].main, own), *map(_figure, row[columns])])
            shown = [row[0], *row[columns]]
            if any(text.below for text in shown):
                yield _line([rf"{{\footnotesize {escaped(text.below)}}}" for text in shown])
        yield from (r"\bottomrule", r"\end{longtable}", "")


def _stacked(title: str, own: Mapping[str, str]) -> str:
    lines = r"\\".join("{" + _name(part, own) + "}" for part in title.split(", "))
    return rf"\shortstack[r]{{{lines}}}"


def tabular(contents: Contents) -> str:
    overview, own = Overview.of(contents.sections), contents.latex
    table = opening_table(overview, ranked=False)
    marks = _marks(overview)
    width = len(table.header)
    lines = [r"% Needs \usepackage{booktabs}. For the caption:"]
    lines += [f"% {line}" for line in _wrapped(escaped(table.caption), 98)]
    lines += [
        rf"\begin{{tabular}}{{@{{}}l*{{{width - 1}}}{{@{{\hspace{{0.6em}}}}l}}@{{}}}}",
        r"\toprule",
    ]
    lines += _group_lines(table, own)
    lines += [_line([_name(title, own) for title in table.header]), r"\midrule"]
    figures_width = sum(_widths(table)[1:])
    name_width = min(max(_PAGE_WIDTH - figures_width, _NAME_WIDTHS[0]), _NAME_WIDTHS[1])
    for name, *figures in table.rows:
        letters = "".join(letter for letter, rows in marks.items() if name.main in rows)
        marked = rf"\textsuperscript{{{letters}}}" if letters else ""
        pieces = [name.main] if name.main in own else wrapped(name.main, name_width).split("\n")
        texts = [_name(piece, own if len(pieces) == 1 else {}) for piece in pieces]
        texts[-1] += marked
        lines.append(_line([texts[0], *map(_figure, figures)]))
        lines += [_line([rf"\quad{{}}{text}"]) for text in texts[1:]]
    lines.append(r"\bottomrule")
    # A line of the notes, in its smaller type, must not widen the table.
    room = figures_width + min(_widths(table)[0], name_width)
    for note in map(escaped, _wrapped(_footnote(overview, marks), max(30, room * 5 // 4))):
        lines.append(rf"\multicolumn{{{width}}}{{@{{}}l@{{}}}}{{\scriptsize {note}}} \\[-2pt]")
    return "\n".join([*lines, r"\end{tabular}", ""])


def _group_lines(table: Table, own: Mapping[str, str]) -> list[str]:
    titles, rules, first = [], [], 1
    for title, span in table.spans:
        titles.append(rf"\multicolumn{{{span}}}{{c}}{{{_name(title, own)}}}")
        if title:
            rules.append(rf"\cmidrule(lr){{{first}-{first + span - 1}}}")
        first += span
    return [_line(titles), "".join(rules)] if rules else []


def _marks(overview: Overview) -> dict[str, dict[str, str]]:
    """For each letter, the rows that it marks, and what it says of each."""
    marks = {}
    for letter, meaning in _MARKS.items():
        said = {
            r: distinct(filter(None, map(meaning, runs_of(overview, r)))) for r in overview.rows
        }
        marks[letter] = {row: text for row, text in said.items() if text}
    return marks


def _footnote(overview: Overview, marks: dict[str, dict[str, str]]) -> str:
    """What the figures cannot be read without, since a caption may be rewritten."""
    cells = [cell for column in overview.columns for cell in column.cells.values()]
    over = distinct(cell.interval_meaning.partition(" over ")[2] for cell in cells)
    about = ", ".join(filter(None, (scope_of(overview), *overview.sections[0].shared)))
    sentences = [about, f"±: 95% interval over {over}"]
    if any(cell.best for cell in cells):
        sentences.append("Bold: significantly best")
    if any(cell.tied for cell in cells):
        sentences.append(f"{TIE}: tied for best")
    if any_tuned(overview):
        sentences.append("Tried: settings searched on validation data")
    sentences += [f"{letter}: {distinct(rows.values())}" for letter, rows in marks.items() if rows]
    return " ".join(f"{sentence}." for sentence in sentences if sentence)


def _widths(table: Table) -> list[int]:
    """Of each column, roughly, in characters."""
    cells = ([text.main.replace(" ± ", "±") for text in row] for row in table.rows)
    return [1 + max(map(len, column)) for column in zip(table.header, *cells, strict=True)]


def _wrapped(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)


def _name(text: str, own: Mapping[str, str]) -> str:
    return f"{{{own[text]}}}" if text in own else escaped(text)


def _figure(text: Text) -> str:
    value, _, interval = text.main.partition(" ± ")
    figure = escaped(value).replace("-", "$-$")
    figure = rf"\textbf{{{figure}}}" if text.bold else figure
    return rf"{figure}\,{{\scriptsize$\pm${escaped(interval)}}}" if interval else figure


def _line(cells: list[str]) -> str:
    return " & ".join(cells) + r" \\"
