"""Reads the tables that users save from spreadsheets: image lists and class tables."""

import csv
import io
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from fsz.data.tree import composed
from fsz.errors import InputError, listed

_SPELLINGS = {
    "path": ("path", "file", "filename", "filepath", "image", "imagepath"),
    "label": ("label", "class", "fine", "classname", "fineclass", "finelabel"),
    "coarse": ("coarse", "coarseclass", "coarselabel", "superclass", "parent"),
    "split": ("split",),
}
_COLUMNS = {spelling: name for name, spellings in _SPELLINGS.items() for spelling in spellings}
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


class Row(NamedTuple):
    place: str
    """The file and line, for messages."""
    path: str
    label: str
    coarse: str | None
    split: str | None


def split_name(text: str, place: str) -> str:
    if text.lower() not in SPLIT_NAMES:
        raise InputError(f"{place}: the split '{text}' is none of train, val and test.")
    return SPLIT_NAMES[text.lower()]


def read_table(file: Path, required: Sequence[str], example: str) -> list[Row]:
    """The rows below the header, which is the first row that names the `required` columns."""
    try:
        text = composed(file.read_text("utf-8-sig"))
        readings = [_below_header(file, text, separator, required) for separator in ",;\t|"]
    except OSError as error:
        raise InputError(f"Cannot read '{file}': {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"'{file}' is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    header, lines = max(readings, key=lambda reading: len(reading[0]))
    if not header:
        raise InputError(
            f"'{file}' has no header row that names {' and '.join(required)}. Use: {example}"
        )
    columns = _columns(file, header)
    rows: list[Row] = []
    for number, cells in lines:
        place = f"{file.name}, line {number}"
        if cells == header:
            continue
        if any(cells[len(header) :]):
            raise InputError(f"{place} has more cells than the header. Quote its separators.")
        for cell in (cell for cell, name in zip(cells, columns, strict=False) if name):
            if any(unicodedata.category(character) == "Cc" for character in cell):
                raise InputError(
                    f"{place}: {cell[:60]!r} holds a line break or another control character. "
                    "Remove it, or check the quotation marks."
                )
        found = defaultdict(str, zip(columns, cells, strict=False))
        for name in (name for name in columns if name and not found[name]):
            if name in required or any(getattr(row, name) for row in rows[:1]):
                raise InputError(f"{place} has no {name}. Fill it in, or remove the row.")
        split = split_name(found["split"], place) if found["split"] else None
        rows.append(Row(place, found["path"], found["label"], found["coarse"] or None, split))
    if not rows:
        raise InputError(f"'{file}' has no rows below its header.")
    return rows


def _letters(title: str) -> str:
    return "".join(filter(str.isalnum, title.lower()))


def _below_header(
    file: Path, text: str, separator: str, required: Sequence[str]
) -> tuple[list[str], list[tuple[int, list[str]]]]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    stripped = ([cell.strip() for cell in cells] for cells in reader)
    header: list[str] = []
    try:
        for cells in stripped:
            if {_COLUMNS.get(_letters(cell)) for cell in cells} >= set(required):
                header = cells
                return header, [(reader.line_num, cells) for cells in stripped if any(cells)]
    except csv.Error as error:
        if header:
            raise InputError(f"{file.name}, line {reader.line_num}: {error}.") from None
    return [], []


def _columns(file: Path, header: list[str]) -> list[str | None]:
    columns = [_COLUMNS.get(_letters(title)) for title in header]
    for title, name in zip(header, columns, strict=True):
        if name and columns.count(name) > 1:
            raise InputError(f"{file.name}: two columns could be the {name}. Rename '{title}'.")
        absent = [known for known in ("coarse", "split") if known not in columns]
        if not name and (close := get_close_matches(_letters(title), absent, n=1, cutoff=0.7)):
            raise InputError(f"{file.name}: is the column '{title}' '{close[0]}'? Rename it.")
    return columns


def refuse_two_parents(rows: Iterable[Row]) -> None:
    first: dict[str, Row] = {}
    for row in rows:
        if (other := first.setdefault(row.label, row)).coarse != row.coarse:
            raise InputError(
                f"The class '{row.label}' has two parents: '{other.coarse or ''}' ({other.place}) "
                f"and '{row.coarse or ''}' ({row.place}). Keep one, or rename one class."
            )


def refuse_case_twins(names: Iterable[str | None], remedy: str) -> None:
    first: dict[str, str] = {}
    for name in filter(None, names):
        if (other := first.setdefault(name.casefold(), name)) != name:
            raise InputError(f"'{other}' and '{name}' differ only in letter case. {remedy}")


def read_class_table(file: Path, classes: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """The coarse class and the split of each of `classes`."""
    exact, folded = set(classes), defaultdict(list)
    for name in classes:
        folded[name.casefold()].append(name)
    rows = []
    for row in read_table(file, ["label"], "class,coarse,split"):
        matches = [row.label] if row.label in exact else folded[row.label.casefold()]
        if len(matches) != 1:
            close = get_close_matches(row.label, classes, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else "Correct or remove the row."
            raise InputError(f"{row.place}: the dataset has no class '{row.label}'. {hint}")
        rows.append(row._replace(label=matches[0]))
    refuse_two_parents(rows)
    refuse_case_twins((row.coarse for row in rows), f"Spell them alike in {file.name}.")
    table: dict[str, tuple[str | None, str | None]] = {}
    for row in rows:
        if table.setdefault(row.label, (row.coarse, row.split))[1] != row.split:
            raise InputError(f"{row.place}: the class '{row.label}' is in two splits. Keep one.")
    if missing := [name for name in classes if name not in table]:
        raise InputError(f"{file.name} has no row for these classes: {listed(missing)}. Add them.")
    return table
