"""The page of `fsz fit --html`: its figures, with the support photos that they are about."""

from collections import defaultdict
from functools import cache

from fsz.data.examples import Examples
from fsz.data.pixels.preprocessing import Preprocessing, as_image
from fsz.errors import encodable
from fsz.report.fit_tables import class_table, coverage_table, fallback_table
from fsz.report.pages import picture_uri, rendered
from fsz.results.assessment import Assessment

_EXAMPLES_OF_A_CLASS, _MOST_PICTURED = 3, 200


def fit_page(found: Assessment, support: Examples | None) -> str:
    """Only the photos of `support` can be shown, since a saved classifier keeps none."""
    how = support and support.preprocessing
    paths = support.paths if support and isinstance(how, Preprocessing) else []
    place_of = {path: place for place, path in enumerate(paths)}
    suspected = {suspect.path for suspect in found.suspects}
    trusted = defaultdict(list)
    for path, label in zip(paths, support.labels if support else (), strict=False):
        if path not in suspected:
            trusted[str(label)].append(path)

    @cache
    def photo(path: str) -> list[str]:
        if not (support and isinstance(how, Preprocessing) and path in place_of):
            return []
        (pixels,) = support.pictures([place_of[path]])
        pixels = 255 - pixels if how.invert else pixels
        return [picture_uri(as_image(pixels), "jpeg")]

    def examples(label: str) -> list[str]:
        return [uri for path in trusted[label][:_EXAMPLES_OF_A_CLASS] for uri in photo(path)]

    tables = (make(found) for make in (coverage_table, fallback_table, class_table))
    page = rendered(
        "fit_page.html",
        title="fsz fit",
        found=found,
        tables=[table for table in tables if table.rows],
        photo=photo,
        examples=examples,
        most_pictured=_MOST_PICTURED,
    )
    return encodable(page)
