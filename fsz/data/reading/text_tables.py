"""Reads the tables that people save from spreadsheets, and lists with no header."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from itertools import islice

from fsz.data.reading.table import Table
from fsz.data.tree import IMAGE_ENDINGS, composed, is_image
from fsz.errors import InputError

Line = tuple[int, list[str]]
_SEPARATORS = (",", ";", "\t", "|", " ")
_MOST_TITLE_LINES = 30
_ENDINGS = "|".join(map(re.escape, IMAGE_ENDINGS))
_PATH_FIRST = re.compile(rf"(.+?(?:{_ENDINGS}))\s+(.+)", re.IGNORECASE)


def decoded_text(content: bytes, name: str) -> str:
    try:
        return composed(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"'{name}' is not UTF-8 text. Save it as 'CSV UTF-8'.") from None


def read_text_table(content: bytes, name: str, known_titles: Callable[[list[str]], int]) -> Table:
    """`known_titles` counts the cells of a row that it knows as titles, and is 0 for no header."""
    text = decoded_text(content, name)
    starts = {each: _start(text, each, known_titles) for each in _SEPARATORS}
    separator = max(starts, key=lambda each: starts[each][0])
    _, first, has_header = starts[separator]
    lines = list(islice(_lines(text, separator, name), first, None))
    header = lines.pop(0)[1] if has_header else None
    lines = [line for line in lines if line[1] != header]
    if not lines:
        raise InputError(f"'{name}' has no rows{' below its header' * has_header}.")

    width = len(header or lines[0][1])
    rows, places = [], [f"{name}, line {number}" for number, _ in lines]
    for place, (_, cells) in zip(places, lines, strict=True):
        if len(cells) > width:
            above = "the header" if header else "the first row"
            raise InputError(f"{place} has more cells than {above}. Quote its separators.")
        rows.append(cells + [""] * (width - len(cells)))
    return Table(name, header, list(rows), places)


def _start(
    text: str, separator: str, known_titles: Callable[[list[str]], int]
) -> tuple[tuple[int, ...], int, bool]:
    """How well a separator fits, the line at which the table starts, and if that is a header."""
    try:
        lines = [cells for _, cells in islice(_lines(text, separator, ""), _MOST_TITLE_LINES)]
    except InputError:
        return (-1,), 0, False
    sharp = separator != " "
    first_image = next(
        (at for at, cells in enumerate(lines) if len(cells) > 1 and any(map(is_image, cells))), None
    )
    titled = [known_titles(cells) for cells in lines[:first_image]]
    if any(titled):
        first = titled.index(max(titled))
        # Split at spaces, any sentence may hold a title or two.
        if sharp or all(len(cells) == len(lines[first]) for cells in lines[first:]):
            return (2, sharp and len(lines[first]) > 1, max(titled), len(lines[first])), first, True
    if first_image is not None:
        width = len(lines[first_image])
        has_header = first_image > 0 and len(lines[first_image - 1]) == width
        return (1, sharp, width), first_image - has_header, has_header
    width = len(lines[-1]) if lines else 0
    first = next((at for at, cells in enumerate(lines) if len(cells) == width), 0)
    return (0, sharp and width > 1, sharp, width), first, bool(lines)


def _lines(text: str, separator: str, name: str) -> Iterator[Line]:
    """The rows that hold anything, without their empty last cells."""
    if separator == " ":
        numbered = enumerate(map(_split_at_spaces, text.splitlines()), 1)
        yield from ((number, cells) for number, cells in numbered if cells)
        return
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{name}, line {reader.line_num}: {error}.") from None


def _split_at_spaces(line: str) -> list[str]:
    """A path may hold spaces, and so may a label that follows it."""
    if not (match := _PATH_FIRST.fullmatch(line.strip())):
        return line.split()
    rest = match[2].split()
    return [match[1], *rest] if rest[-1].isdigit() and rest[0].isdigit() else [match[1], match[2]]


def refuse_control_characters(text: str, place: str) -> None:
    if not text.isprintable() and any(unicodedata.category(c) == "Cc" for c in text):
        raise InputError(
            f"{place}: {text[:60]!r} holds a line break or another control character. Remove it, "
            "or check the quotation marks."
        )
