"""The options with which a user settles how their data is read: `--set dataset.NAME=VALUE`."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from fsz.data.pixels.preprocessing import Fit, Levels

Role = Literal["path", "label", "coarse", "above", "split", "photo"]
Band = Annotated[int, Field(ge=1)]


@dataclass(frozen=True)
class ReadingOptions:
    pattern: str | None = None
    """What each folder means, such as `{split}/{class}/images/*`."""
    table: str | None = None
    """Which of a folder's tables give the labels: a name or a glob, or `none`."""
    columns: dict[Role, str] | None = None
    """A table's column for each role: its title, its number from 1, or `none`.
    `above` takes several, from the top and with commas between."""
    images: Path | None = None
    """The folder in which a table's images lie."""
    skip_unreadable: bool = False
    """Leave out broken or missing images, and rows without a label, on record."""
    case_sensitive: bool = False
    """Names that differ only in case or spacing are different classes."""
    merge_lookalikes: bool = False
    """They are one class."""
    versions: bool = True
    """Find the versions of each photo, and let it count once."""
    fit: Fit | None = None
    levels: Levels | None = None
    bands: tuple[Band] | tuple[Band, Band, Band] | None = None
    flip: bool = False
    """Mirror images in training. It is off since it ruins text."""


def setting(name: str, value: object) -> str:
    """An option as a message gives it, ready to paste into a shell."""
    return "--set " + shlex.quote(f"dataset.{name}={value}")
