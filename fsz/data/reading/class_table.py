"""Reads `--classes FILE`: the coarse class and the split of each class."""

from collections import defaultdict
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from fsz.data.reading.columns import Row, rows_of, titled
from fsz.data.reading.names import lookalikes, looks
from fsz.data.reading.table_files import read_table
from fsz.data.tree import on_disk
from fsz.errors import InputError, listed


def read_class_table(file: Path, classes: list[str]) -> dict[str, tuple[str | None, str | None]]:
    """The coarse class and the split of each of `classes`."""
    table = read_table(on_disk(file, file.parent))
    if not titled("label", table.titles):
        raise InputError(
            f"'{file}' has no header row that names the class. Use: class,coarse,split"
        )
    exact, alike = set(classes), defaultdict(list)
    for name in classes:
        alike[looks(name)].append(name)
    rows = []
    for row in rows_of(table, None, has_images=False):
        if not row.label:
            raise InputError(f"{row.place} has no class. Fill it in, or remove the row.")
        matches = [row.label] if row.label in exact else alike[looks(row.label)]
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
    found: dict[str, tuple[str | None, str | None]] = {}
    for row in rows:
        if found.setdefault(row.label, (row.coarse, row.split))[1] != row.split:
            raise InputError(f"{row.place}: the class '{row.label}' is in two splits. Keep one.")
    if missing := [name for name in classes if name not in found]:
        raise InputError(f"{file.name} has no row for these classes: {listed(missing)}. Add them.")
    if not any(coarse or split for coarse, split in found.values()):
        raise InputError(
            f"{file.name} gives neither a coarse class nor a split. Title those columns 'coarse' "
            f"and 'split'. It has: {listed(table.titles)}."
        )
    return found


def refuse_two_parents(rows: Iterable[Row]) -> None:
    first: dict[str, Row] = {}
    for row in rows:
        other = first.setdefault(row.label, row)
        if looks(other.coarse or "") != looks(row.coarse or ""):
            raise InputError(
                f"The class '{row.label}' has two parents: '{other.coarse or ''}' ({other.place}) "
                f"and '{row.coarse or ''}' ({row.place}). Keep one, or rename one class."
            )
