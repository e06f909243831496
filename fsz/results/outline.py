"""How a comparison wants its runs presented."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from fsz.errors import InputError
from fsz.results.result import Result
from fsz.results.store import holds_a_run
from fsz.runtime.files import write_whole

_OUTLINE = "comparison.fsz.json"


class Outline(BaseModel):
    title: str | None = None
    baseline: str | None = None
    order: list[str] = []
    datasets: list[str] = []
    latex: dict[str, str] = {}
    latest: list[str] = []
    """The keys of the last comparison's runs, which may have been finished long before."""


def save_outline(directory: Path, outline: Outline) -> None:
    if holds_a_run(directory):
        raise InputError(f"'{directory}' holds a single run. Choose another --out.")
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to '{directory}': {error.strerror}.") from None
    write_whole(directory / _OUTLINE, outline.model_dump_json(indent=1))


def find_outline(places: Iterable[str | Path | Result]) -> Outline:
    """The outline of the first of `places` that has an intact one."""
    for place in places:
        if not isinstance(place, Result):
            with suppress(OSError, ValidationError):
                return Outline.model_validate_json(
                    (Path(place).expanduser() / _OUTLINE).read_bytes()
                )
    return Outline()
