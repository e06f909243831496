"""One HTML file with everything inside it, and no script."""

import io
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure as Canvas
from PIL import Image

from fsz.errors import InputError
from fsz.plugins.registry import Registry
from fsz.report.charts import Chart, Charts, fullest
from fsz.report.contents import Contents
from fsz.report.figure import Figure
from fsz.report.pages import data_uri, picture_uri, rendered
from fsz.report.tables import TIE, notes_of, tables_of
from fsz.report.wrapping import pieces
from fsz.results.comparison import Section
from fsz.results.result import Result

_STYLE: Any = {
    "text.parse_math": False,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fsz",
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e8eb",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.markersize": 5,
}


def _drawn(chart: Chart) -> dict[str, str]:
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text
        canvas = Canvas((5.2, 3.2), layout="constrained")
        chart.draw(canvas)
        canvas.savefig(buffer, format="svg", dpi=150, metadata={"Date": None})
    return {"title": chart.title, "caption": chart.caption, "uri": data_uri("svg+xml", buffer)}


def _strip(images: np.ndarray) -> str:
    return picture_uri(Image.fromarray(np.hstack(list(images))), "png")


def _best_first(section: Section) -> list[tuple[str, Result]]:
    main = fullest(section)
    cells = sorted(section.cells(), key=lambda each: (each[1] is not main, -each[2].accuracy))
    return [(f"{row}, {column.title}", cell.runs[0]) for row, column, cell in cells]


def _exhibits(run: Result, thumbnails: bool) -> dict[str, np.ndarray]:
    return {
        name: array for name, array in run.exhibits().items() if name in _shown(run, thumbnails)
    }


def _shown(run: Result, thumbnails: bool) -> set[str]:
    """A run of format 1 holds thumbnails that nobody asked for."""
    hidden = set() if thumbnails or run.thumbnails else {"confusions", "support"}
    return run.exhibit_names() - hidden


def _confusions(section: Section, thumbnails: bool) -> dict[str, Any]:
    name, run = _best_first(section)[0]
    images = _exhibits(run, thumbnails).get("confusions")
    pairs = [
        {"pair": pair, "strips": [] if images is None else list(map(_strip, images[place]))}
        for place, pair in enumerate(run.confusions)
    ]
    return {"of": name, "pairs": pairs, "pictured": images is not None}


def _plugin_figures(
    section: Section, registry: Registry, thumbnails: bool, notes: list[str]
) -> Iterator[dict[str, str]]:
    runs = [(name, run, _shown(run, thumbnails)) for name, run in _best_first(section)]
    runs.sort(key=lambda each: each[1].shots == 1)  # one shot leaves little to picture
    for kind in registry.names("figures"):
        try:
            figure: Figure = registry.load("figures", kind)()
            for name, run, _ in [each for each in runs if each[2] >= set(figure.needs)][:1]:
                draw = partial(figure.draw, exhibits=_exhibits(run, thumbnails))
                yield _drawn(Chart(figure.title or kind, f"{name}. {figure.caption}", draw))
        except Exception as error:  # a plugin's picture is not worth the report
            cause = error if isinstance(error, InputError) else repr(error)
            notes.append(f"The figure '{kind}' could not be drawn: {cause}")


def html(contents: Contents, registry: Registry, thumbnails: bool) -> str:
    sections, views = contents.sections, []
    for section in sections:
        notes = notes_of(section)
        figures = [
            *map(_drawn, Charts(section)),
            *_plugin_figures(section, registry, thumbnails, notes),
        ]
        views.append(
            {
                "title": section.title,
                "tables": tables_of(section),
                "figures": figures,
                "confusions": _confusions(section, thumbnails),
                "notes": notes,
            }
        )
    runs = [run for section in sections for *_, cell in section.cells() for run in cell.runs]
    versions = sorted({f"{p} {run.versions[p]}" for run in runs for p in ("fsz", "torch")})
    return rendered(
        "page.html",
        title=contents.title,
        opening=contents.opening,
        sections=views,
        runs=len(runs),
        versions=versions,
        pieces=pieces,
        tie=TIE,
    )
