"""Works out which column of a table is which, by its title and by what it holds."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any, NamedTuple

from fsz.data.reading.levels import level_columns, parents_in
from fsz.data.reading.names import plain_split, split_name
from fsz.data.reading.options import Role, setting
from fsz.data.reading.table import Table, cell_text
from fsz.data.reading.text_tables import refuse_control_characters
from fsz.data.tree import is_image
from fsz.errors import InputError, listed

# For each role, the titles that surely mean it, and then those that may.
_SPELLINGS: dict[Role, tuple[str, str]] = {
    "path": (
        "path file filename filepath image imagepath img imgpath imagename imgname fname imagefile",
        "imageid imgid id idcode imagefilename relativepath pixelvalues",
    ),
    "label": (
        "label class fine classname fineclass finelabel labelname",
        "labels category categoryname target choice classid labelid classindex categoryid tag y",
    ),
    "coarse": (
        "coarse coarseclass coarselabel superclass parent coarseclassname",
        "supercategory coarseclassid",
    ),
    "split": ("split", "set subset partition phase usage fold kfold dataset datasplit"),
}
_FLAGS = {
    **dict.fromkeys(("isvalid", "isval", "isvalidation"), ("val", "train")),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
    **dict.fromkeys(("istest", "istesting"), ("test", "train")),
}
"""For a column of true and false, the split of each."""
_TRUTHS = {**dict.fromkeys(("1", "true", "yes"), 0), **dict.fromkeys(("0", "false", "no"), 1)}
_ZERO_OR_ONE = re.compile(r"[01]([.,]0+)?([eE][-+]?0+)?")
_LOOKED_AT = 200


class Row(NamedTuple):
    place: str
    image: Any
    """A path as text, or the image itself."""
    label: str
    """Empty if the row has none, or several."""
    coarse: str | None
    split: str | None
    photo: str | None
    value: Any = None
    """The label as the table held it."""
    above: tuple[str, ...] = ()


def _letters(title: str) -> str:
    return "".join(filter(str.isalnum, re.sub(r"\(.*\)", "", title).lower()))


def titled(role: Role, titles: list[str], surely: bool = False) -> list[int]:
    return with_title(" ".join(_SPELLINGS[role][: 1 if surely else 2]), titles)


def with_title(spellings: str, titles: list[str]) -> list[int]:
    return [column for column, title in enumerate(titles) if _letters(title) in spellings.split()]


def known_titles(cells: list[str]) -> int:
    words = [cell for cell in cells if len(cell) > 1]  # `y` is as likely a class
    return sum(bool(titled(role, words)) for role in _SPELLINGS)


def rows_of(table: Table, chosen: Mapping[Role, str] | None, has_images: bool = True) -> list[Row]:
    """`chosen` are the columns that the user named. A table of classes has no images."""
    finder = _Finder(table, chosen or {})
    path = finder.path() if has_images else None
    split, labels = finder.split(), finder.labels()
    coarse = finder.coarse(labels)
    above, photo = finder.above(labels, coarse), finder.named("photo")

    def texts(column: int | None) -> list[str]:
        return [""] * len(table.rows) if column is None else table.texts(column)

    flags = _FLAGS.get(_letters(table.titles[split])) if split is not None else None
    parents = parents_in([table.texts(column) for column in above], texts(coarse), labels)
    rows = []
    for place, cells, label, parent, part, of in zip(
        table.places, table.rows, labels, parents, texts(split), texts(photo), strict=True
    ):
        image = None if path is None else cell_text(cells[path]) or cells[path]
        for text in (image if isinstance(image, str) else "", label, *parent.lineage):
            refuse_control_characters(text, place)
        if flags and part.lower() in _TRUTHS:
            part = flags[_TRUTHS[part.lower()]]
        value = label if finder.label is None else cells[finder.label]
        named_split = split_name(part, place) if part else None
        rows.append(
            Row(place, image, label, parent.coarse, named_split, of or None, value, parent.above)
        )
    lacking = [row.place for row in rows if row.label and not row.split]
    if lacking and any(row.split for row in rows):
        raise InputError(f"{lacking[0]} has no split. Fill it in, or remove the row.")
    return rows


def image_column(table: Table, chosen: Mapping[Role, str] | None) -> int:
    return _Finder(table, chosen or {}).path()


class _Finder:
    def __init__(self, table: Table, chosen: Mapping[Role, str]) -> None:
        self.table, self.titles, self.chosen = table, table.titles, chosen
        self.taken = {self.named(role) for role in chosen if role != "above"}
        self.taken.update(self._named_levels())
        self.label: int | None = None

    def named(self, role: Role) -> int | None:
        """The column that the user gave for a role."""
        return self._column(self.chosen.get(role, "none"))

    def _named_levels(self) -> list[int]:
        names = self.chosen.get("above", "none").split(",")
        return [column for name in names if (column := self._column(name.strip())) is not None]

    def _column(self, name: str) -> int | None:
        if name in self.titles:
            return self.titles.index(name)
        if name == "none":
            return None
        if alike := [
            at for at, title in enumerate(self.titles) if _letters(title) == _letters(name)
        ]:
            return alike[0]
        if name.isdigit() and 0 < int(name) <= len(self.titles):
            return int(name) - 1
        raise InputError(f"{self.table.name} has no column '{name}'. It has: {self._all}.")

    @property
    def _all(self) -> str:
        return listed(self.titles, 20)

    def _free(self, columns: Any = None) -> list[int]:
        columns = range(len(self.titles)) if columns is None else columns
        return [column for column in columns if column not in self.taken]

    def _take(self, column: int) -> int:
        self.taken.add(column)
        return column

    def _sample(self, column: int) -> list[Any]:
        return [row[column] for row in self.table.rows[:: 1 + len(self.table.rows) // _LOOKED_AT]]

    def _unsure(self, role: Role, candidates: list[int]) -> InputError:
        if candidates:
            cause = (
                f"{listed(self.titles[column] for column in candidates)} could each be the {role}"
            )
        else:
            cause = f"no column is titled as the {role}. It has: {self._all}"
        example = self.titles[(candidates or self._free() or [0])[0]]
        return InputError(
            f"In {self.table.name}, {cause}. Name the right one, as in "
            f"{setting(f'columns.{role}', example)}."
        )

    def path(self) -> int:
        if (named := self.named("path")) is not None:
            return named
        with_images = [
            column
            for column in self._free()
            if 2 * sum(map(_is_image_cell, sample := self._sample(column))) > len(sample)
        ]
        surely, perhaps = (self._free(titled("path", self.titles, s)) for s in (True, False))
        for candidates in ([c for c in surely if c in with_images], with_images, surely, perhaps):
            if len(candidates) == 1 or (candidates and self._name_the_same_files(candidates)):
                return self._take(max(candidates, key=lambda c: len(cell_text(self._sample(c)[0]))))
            if candidates:
                raise self._unsure("path", candidates)
        raise self._unsure("path", [])

    def _name_the_same_files(self, columns: list[int]) -> bool:
        """As a file's name and its whole path do."""
        rows = zip(*(map(cell_text, self._sample(column)) for column in columns), strict=True)
        return all(text and max(row, key=len).endswith(text) for row in rows for text in row)

    def split(self) -> int | None:
        if "split" in self.chosen:
            return self.named("split")
        for column in self._free(titled("split", self.titles, surely=True)):
            return self._take(column)
        others = [c for c in self._free() if c not in titled("label", self.titles)]
        found = [column for column in others if self._holds_splits(column)]
        if len(found) > 1:
            raise self._unsure("split", found)
        if found:
            return self._take(found[0])
        for column in self._free(titled("split", self.titles)):
            values = sorted(set(self.table.texts(column)))
            if len(values) > 1 and _letters(self.titles[column]) != "dataset":
                raise InputError(
                    f"In {self.table.name}, the column '{self.titles[column]}' looks like a split, "
                    f"but holds {listed(values, 4)}. Write train, val and test there, or pass "
                    f"{setting('columns.split', 'none')} to let fsz draw a split."
                )
        return None

    def _holds_splits(self, column: int) -> bool:
        values = [text for text in map(cell_text, self._sample(column)) if text]
        if _letters(self.titles[column]) in _FLAGS:
            return all(value.lower() in _TRUTHS for value in values)
        return 2 * sum(plain_split(value) is not None for value in values) > len(values)

    def labels(self) -> list[str]:
        if (column := self.named("label")) is None:
            column = self._label_column()
        if column is not None:
            self.label = self._take(column)
            return self.table.texts(column)
        flags = [column for column in self._free() if self._holds_only_0_and_1(column)]
        self.taken.update(flags)
        marked = (
            [self.titles[column] for column in flags if cell_text(row[column]).startswith("1")]
            for row in self.table.rows
        )
        return [names[0] if len(names) == 1 else "" for names in marked]

    def _label_column(self) -> int | None:
        """None where each class has a column of its own, of 0 and 1."""
        if self.table.header is None and self._free():
            return self._free()[0]
        surely, perhaps = (self._free(titled("label", self.titles, s)) for s in (True, False))
        if candidates := surely or perhaps:
            first = self.table.texts(candidates[0])
            if not all(_pair_up(first, self.table.texts(other)) for other in candidates[1:]):
                raise self._unsure("label", candidates)
            # Where a number and a name stand side by side, the name is the better label.
            named = [c for c in self._free() if c in perhaps or _letters(self.titles[c]) == "name"]
            alike = [*candidates, *(c for c in named if _pair_up(first, self.table.texts(c)))]
            return min(alike, key=self._holds_numbers)
        coarse = titled("coarse", self.titles)
        rest = [c for c in self._free() if any(self.table.texts(c)) and c not in coarse]
        if sum(map(self._holds_only_0_and_1, rest)) > 1:
            return None
        # A class recurs, and an id or a caption does not.
        recurring = [c for c in rest if 1 < len(set(self.table.texts(c))) < len(self.table.rows)]
        if len(recurring) == 1 and (len(rest) == 1 or not self._holds_numbers(recurring[0])):
            return recurring[0]
        raise self._unsure("label", recurring)

    def _holds_only_0_and_1(self, column: int) -> bool:
        return all(map(_ZERO_OR_ONE.fullmatch, set(self.table.texts(column))))

    def _holds_numbers(self, column: int) -> bool:
        texts = map(cell_text, self._sample(column))
        return all(re.fullmatch(r"[-+]?[\d.,]*", text) for text in texts)

    def coarse(self, labels: list[str]) -> int | None:
        if "coarse" in self.chosen:
            return self.named("coarse")
        if candidates := self._free(titled("coarse", self.titles)):
            first = self.table.texts(candidates[0])
            if not all(_pair_up(first, self.table.texts(other)) for other in candidates[1:]):
                raise self._unsure("coarse", candidates)
            return min(candidates, key=self._holds_numbers)
        rest = self._free()
        if self.table.header is None:
            return (
                rest[0] if len(rest) == 1 and _groups(self.table.texts(rest[0]), labels) else None
            )
        for column in rest:
            title = self.titles[column]
            misspelt = get_close_matches(_letters(title), ["coarse"], cutoff=0.82)
            if misspelt and _groups(self.table.texts(column), labels):
                raise InputError(
                    f"In {self.table.name}, is the column '{title}' the coarse class? If so, title "
                    "it 'coarse'. If not, give it a title less like that."
                )
        return None

    def above(self, labels: list[str], coarse: int | None) -> list[int]:
        """Further levels, from the top. Without a coarse column, the last one serves as that."""
        if "above" in self.chosen or self.chosen.get("coarse") == "none":
            return self._named_levels()
        free = (column for column in self._free() if column != coarse)
        columns = {at: (_letters(self.titles[at]), partial(self.table.texts, at)) for at in free}
        return level_columns(columns, labels, None if coarse is None else self.table.texts(coarse))


def _groups(parents: list[str], labels: list[str]) -> bool:
    """Whether each class has one of these, and they are fewer than the classes."""
    return len(set(parents)) < len(set(labels)) == len(set(zip(parents, labels, strict=True)))


def _is_image_cell(cell: Any) -> bool:
    if text := cell_text(cell):
        return is_image(text)
    holds_pixels = getattr(cell, "ndim", 0) >= 2 or hasattr(cell, "getbands")
    is_file = isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)
    return holds_pixels or is_file or callable(cell)


def _pair_up(first: list[str], second: list[str]) -> bool:
    """Whether two columns name the same classes."""
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))
