"""Sorts the files of a folder or an archive into images and others."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from fsz.data import tree
from fsz.data.pixels.formats import holds_an_image
from fsz.data.source import HIDDEN, Reading
from fsz.data.tree import File


class Contents(NamedTuple):
    root: Path
    images: list[File]
    others: list[File]


def contents_of(root: Path, reading: Reading) -> Contents:
    """A file that is named as an image counts as one, so that it is refused if it is broken."""
    found = Contents(root, [], [])
    for file in tree.files_below(root, lambda name: reading.leave_out(HIDDEN, [name])):
        is_image = tree.is_image(file.parts[-1]) or _holds_an_image(file)
        (found.images if is_image else found.others).append(file)
    return found


def _holds_an_image(file: File) -> bool:
    with suppress(Exception), file.open() as opened:  # archives raise a dozen unrelated types
        return holds_an_image(opened)
    return False
