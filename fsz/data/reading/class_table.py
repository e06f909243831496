"""Reads `--classes FILE`: the coarse class, the split and the readable name of each class."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

from fsz.data.phrases import phrase_of
from fsz.data.reading.columns import Row, rows_of, titled, with_title
from fsz.data.reading.names import lookalikes, looks
from fsz.data.reading.table import Table
from fsz.data.reading.table_files import read_table
from fsz.data.tree import on_disk
from fsz.errors import InputError, listed

_NAMES = "name readablename displayname commonname classname labelname title text"
_DESCRIPTIONS = "description classdescription definition"


class About(NamedTuple):
    coarse: str | None
    split: str | None
    text: str | None
    above: tuple[str, ...]


def read_class_table(file: Path, classes: list[str], partial: bool) -> dict[str, About]:
    """What the table says of `classes`. If these are `partial`, it may hold others too."""
    table = read_table(on_disk(file, file.parent))
    if not titled("label", table.titles):
        raise InputError(
            f"'{file}' has no header row that names the class. Use: class,coarse,split,name"
        )
    exact, alike = set(classes), defaultdict(list)
    for name in classes:
        alike[looks(name)].append(name)
    rows = []
    key = _key_column(table, alike.keys())
    for row in rows_of(table, None if key is None else {"label": str(key + 1)}, has_images=False):
        if not row.label:
            raise InputError(f"{row.place} has no class. Fill it in, or remove the row.")
        matches = [row.label] if row.label in exact else alike[looks(row.label)]
        if partial and not matches:
            matches = [row.label]
        if len(matches) != 1:
            close = get_close_matches(row.label, classes, n=1)
            hint = f"Did you mean '{close[0]}'?" if close else "Correct or remove the row."
            raise InputError(f"{row.place}: the dataset has no class '{row.label}'. {hint}")
        rows.append(row._replace(label=matches[0]))
    if twins := lookalikes(row.coarse for row in rows if row.coarse):
        raise InputError(
            f"{' and '.join(map(repr, twins[0]))} differ only in a detail such as letter case or "
            f"spacing. Spell them alike in {file.name}."
        )
    refuse_two_parents(rows)
    found: dict[str, About] = {}
    names, descriptions = (_texts(table, titles, key) for titles in (_NAMES, _DESCRIPTIONS))
    for row, name, description in zip(rows, names, descriptions, strict=True):
        text = phrase_of(name or row.label, description) if name or description else None
        first = found.setdefault(row.label, About(row.coarse, row.split, text, row.above))
        if first.split != row.split:
            raise InputError(f"{row.place}: the class '{row.label}' is in two splits. Keep one.")
    only_names = not any(about.coarse or about.split for about in found.values())
    if not (only_names or partial) and (missing := [name for name in classes if name not in found]):
        raise InputError(f"{file.name} has no row for these classes: {listed(missing)}. Add them.")
    if not any(map(any, found.values())):
        raise InputError(
            f"{file.name} gives neither a coarse class nor a split nor a name. Title those columns "
            f"'coarse', 'split', and 'name' or 'description'. It has: {listed(table.titles)}."
        )
    return found


def _key_column(table: Table, known: Collection[str]) -> int | None:
    """If there is a column of names, it or another may hold the dataset's own words for them."""
    if not (names := with_title(f"{_NAMES} {_DESCRIPTIONS}", table.titles)):
        return None
    candidates = [*titled("label", table.titles), *names]
    return max(candidates, key=lambda at: sum(looks(text) in known for text in table.texts(at)))


def _texts(table: Table, titles: str, key: int | None) -> list[str]:
    columns = [column for column in with_title(titles, table.titles) if column != key]
    return table.texts(columns[0]) if columns else [""] * len(table.rows)


def refuse_two_parents(rows: Iterable[Row]) -> None:
    first: dict[str, Row] = {}
    for row in (row for row in rows if row.coarse):
        other = first.setdefault(row.label, row)
        if looks(other.coarse or "") != looks(row.coarse or ""):
            raise InputError(
                f"The class '{row.label}' has two parents: '{other.coarse}' ({other.place}) "
                f"and '{row.coarse}' ({row.place}). Keep one, or rename one class."
            )
