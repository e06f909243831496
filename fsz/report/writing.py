"""From stored runs to a report file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fsz.errors import InputError
from fsz.files import require_output, write_whole
from fsz.registry import Registry
from fsz.report import text_formats
from fsz.results.comparison import arrange
from fsz.results.result import Result
from fsz.results.store import find_outline, find_results

_TEXT_FORMATS = {
    ".md": text_formats.markdown,
    ".tex": text_formats.latex,
    ".csv": text_formats.comma_separated,
}


def write_report(
    runs: str | Path | Iterable[str | Path | Result],
    output: str | Path,
    *,
    baseline: str | None = None,
    title: str | None = None,
    plugins: Sequence[str | Path] = (),
) -> Path:
    """Report on results, or on every run below directories. The ending picks the format."""
    path = require_output(output, [".html", *_TEXT_FORMATS])
    places = [runs] if isinstance(runs, str | Path) else list(runs)
    results, outline = find_results(places), find_outline(places)
    if not results:
        raise InputError("There are no runs to report on.")
    sections = arrange(results, baseline, outline)
    title = title or outline.title or "Few-shot comparison"
    if render := _TEXT_FORMATS.get(path.suffix.lower()):
        write_whole(path, render(title, sections))
    else:
        from fsz.report.html import html  # matplotlib is slow to import

        write_whole(path, html(title, sections, Registry(plugins)))
    return path
