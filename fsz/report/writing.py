"""From stored runs to a report file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fsz.errors import InputError, unknown
from fsz.plugins.registry import Registry
from fsz.report import latex as latex_formats
from fsz.report import text_formats
from fsz.report.contents import Contents
from fsz.results.comparison import Section, arrange
from fsz.results.outline import find_outline
from fsz.results.result import Result
from fsz.results.store import find_results
from fsz.runtime.outputs import Output
from fsz.settings.options import checked
from fsz.settings.request import Interval

_TEXT_FORMATS = {
    ".md": text_formats.markdown,
    ".tex": latex_formats.document,
    ".csv": text_formats.comma_separated,
}
_TABLE_FORMATS = {".tex": latex_formats.tabular, ".md": text_formats.markdown_table}


def write_report(
    runs: str | Path | Iterable[str | Path | Result],
    output: str | Path,
    *,
    table: bool = False,
    interval: Interval = "cautious",
    latex: Mapping[str, str] | None = None,
    baseline: str | None = None,
    title: str | None = None,
    plugins: Sequence[str | Path] = (),
    thumbnails: bool = False,
    overwrite: bool = False,
) -> Path:
    """Report on results, or on every run below directories. The ending picks the format.

    With `table` it is only the table of methods by datasets. `latex` has the LaTeX that stands for
    a row's or a dataset's name.
    """
    formats = _TABLE_FORMATS if table else _TEXT_FORMATS
    file = Output(output, [*formats] if table else [".html", *formats], overwrite)
    interval = checked("--interval", interval, Interval)
    places = [runs] if isinstance(runs, str | Path) else list(runs)
    results, outline = find_results(places), find_outline(places)
    if not results:
        raise InputError("There are no runs to report on.")
    registry = Registry(plugins)
    sections = arrange(results, baseline, outline, registry.default("method"), interval)
    title = title or outline.title or "Few-shot comparison"
    contents = Contents(title, sections, _latex_by_name(sections, outline.latex, latex or {}))
    if render := formats.get(file.path.suffix.lower()):
        return file.write(render(contents))
    from fsz.report.html import html  # matplotlib is slow to import

    return file.write(html(contents, registry, thumbnails))


def _latex_by_name(
    sections: Sequence[Section], stored: Mapping[str, str], asked: Mapping[str, str]
) -> dict[str, str]:
    """A row may also be named by its runs' label, which has the options that all rows share."""
    rows_of = defaultdict(set)
    for section in sections:
        rows_of[section.dataset].add(section.dataset)
        for row, _, cell in section.cells():
            rows_of[cell.runs[0].label].add(row)
    names = {label: min(rows) for label, rows in rows_of.items() if len(rows) == 1}
    names |= {row: row for rows in rows_of.values() for row in rows}
    if strange := asked.keys() - names.keys():
        raise unknown("row or dataset", min(strange), set(names.values()))
    return {names[name]: text for name, text in {**stored, **asked}.items() if name in names}
