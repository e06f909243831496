"""From stored runs to a report file."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fsz.errors import InputError
from fsz.plugins.registry import Registry
from fsz.report import text_formats
from fsz.results.comparison import arrange
from fsz.results.outline import find_outline
from fsz.results.result import Result
from fsz.results.store import find_results
from fsz.runtime.outputs import Output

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
    thumbnails: bool = False,
    overwrite: bool = False,
) -> Path:
    """Report on results, or on every run below directories. The ending picks the format."""
    file = Output(output, [".html", *_TEXT_FORMATS], overwrite)
    places = [runs] if isinstance(runs, str | Path) else list(runs)
    results, outline = find_results(places), find_outline(places)
    if not results:
        raise InputError("There are no runs to report on.")
    registry = Registry(plugins)
    sections = arrange(results, baseline, outline, registry.default("method"))
    title = title or outline.title or "Few-shot comparison"
    if render := _TEXT_FORMATS.get(file.path.suffix.lower()):
        return file.write(render(title, sections))
    from fsz.report.html import html  # matplotlib is slow to import

    return file.write(html(title, sections, registry, thumbnails))
