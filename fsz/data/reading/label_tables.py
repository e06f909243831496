"""Finds the tables within a folder that label its images, and weighs them against the folders."""

from collections import Counter
from fnmatch import fnmatchcase
from typing import NamedTuple

from fsz.data.reading.columns import Row, known_titles, rows_of
from fsz.data.reading.contents import Contents
from fsz.data.reading.folders import Layout
from fsz.data.reading.locating import Located, Locator
from fsz.data.reading.names import split_of_path
from fsz.data.reading.options import ReadingOptions, setting
from fsz.data.reading.table import Table
from fsz.data.reading.table_files import is_table, read_table
from fsz.data.tree import File, is_image
from fsz.errors import InputError, listed

_MOST_IN_A_FOLDER = 50


class LabelTable(NamedTuple):
    file: File
    rows: Located

    @property
    def images(self) -> list[tuple[Row, File]]:
        return [(row, image) for row, image in self.rows if image]

    def unused(self, cause: str) -> InputError:
        return InputError(
            f"The table {self.file.name} {cause}. To read the table, pass "
            f"{setting('table', self.file.name)}. To read the folders, pass "
            f"{setting('table', 'none')}."
        )


def find_label_tables(
    contents: Contents, layout: Layout, options: ReadingOptions
) -> tuple[list[LabelTable], list[InputError]]:
    """Those whose rows name or hold images, and why others that were meant to could not be read."""
    locators = [Locator(lambda: contents.images, None)]
    if options.images:
        locators = [Locator.in_folder(options.images)]
    elif contents.root.is_dir():
        locators.append(Locator(list, contents.root))  # for paths that lead out of the folder
    found, failures = [], []
    for file in _candidates(contents, layout, options.table):
        table = None
        try:
            table = read_table(file)
            rows, start = rows_of(table, options.columns), () if options.images else file.parts[:-1]
            for locator in locators:
                located = LabelTable(file, locator.locate(table, rows, start))
                if located.images:
                    break
        except InputError as error:
            if options.table or _was_meant_to_label(file, table):
                failures.append(error)
            continue
        holds_images = any(not isinstance(row.image, str | None) for row in rows)
        inside = any(not layout.place(image).outside for _, image in located.images)
        if (
            options.table
            or holds_images
            or inside
            or (_is_authoritative(file) and not located.images)
        ):
            found.append(located)
    return found, failures


def _candidates(contents: Contents, layout: Layout, wanted: str | None) -> list[File]:
    tables = [file for file in contents.others if is_table(file.parts[-1])]
    if wanted == "none":
        return []
    if wanted:
        chosen = [file for file in tables if file.name == wanted]
        chosen = chosen or [file for file in tables if fnmatchcase(f"/{file.name}", f"*/{wanted}")]
        if not chosen:
            there = listed(file.name for file in tables) or "none"
            raise InputError(f"No table in '{contents.root}' is named '{wanted}'. It has: {there}.")
        return chosen
    # Files within a class's folder, or one for each image, hold boxes or captions.
    class_folders = layout.class_folders() if len(layout.lineages) > 1 else set()
    counts = Counter(file.parts[:-1] for file in tables)

    def may_label(file: File) -> bool:
        folder, is_sample_answer = file.parts[:-1], "submission" in file.parts[-1].lower()
        crowded = counts[folder] > _MOST_IN_A_FOLDER and file.parts[-1].endswith((".txt", ".json"))
        return not (folder in class_folders or crowded or is_sample_answer)

    return [file for file in tables if _is_authoritative(file) or may_label(file)]


def _is_authoritative(file: File) -> bool:
    """Hugging Face and Roboflow put the labels in these, whatever the folders are called."""
    name = file.parts[-1].lower()
    return name in ("metadata.csv", "metadata.jsonl", "_classes.csv") or name.endswith(".parquet")


def _was_meant_to_label(file: File, table: Table | None) -> bool:
    if table is None:
        return file.parts[-1].lower().endswith((".csv", ".tsv", ".jsonl", ".parquet"))
    lists_images = any(isinstance(cell, str) and is_image(cell) for cell in table.rows[0])
    return len(table.titles) > 1 and (lists_images or known_titles(table.titles) > 1)


def say_more(tables: list[LabelTable], contents: Contents, layout: Layout) -> bool:
    """Whether to read by the tables, though the folders give classes. Refuses if they disagree."""
    disagreeing = [table for table in tables if not _agrees(table, layout)]
    if any(_is_authoritative(table.file) for table in disagreeing):
        return True
    if disagreeing:
        raise disagreeing[0].unused("gives other classes than the folders do")
    folder_splits = {place.split for place in layout.places.values() if place.lineage}
    splits = {row.split or split_of_path(t.file.name) for t in tables for row, _ in t.rows}
    adds_splits = len(splits - {None}) > 1 and len(folder_splits) == 1
    is_flat = all(len(lineage) == 1 for lineage in layout.lineages)
    adds_parents = is_flat and any(row.coarse for table in tables for row, _ in table.rows)
    if not (adds_splits or adds_parents):
        return False
    listed_images = {image.parts for table in tables for _, image in table.images}
    if not all(file.parts in listed_images for file in contents.images if layout.lineage(file)):
        raise tables[0].unused("adds a split or coarse classes, but only for some of the images")
    return True


def _agrees(table: LabelTable, layout: Layout) -> bool:
    """Whether its labels and the folders group the images alike, whatever their names."""
    lineages = ((row.label, layout.lineage(image)) for row, image in table.images)
    pairs = {(label, lineage[-1]) for label, lineage in lineages if label and lineage}
    one_to_one = len(pairs) == len(dict(pairs)) == len({folder for _, folder in pairs})
    swapped = any(label != folder and label in dict(pairs).values() for label, folder in pairs)
    return bool(table.images) and one_to_one and not swapped


def merged_rows(tables: list[LabelTable], layout: Layout) -> list[LabelTable]:
    """Each row with its split, and without the rows that repeat another table's."""
    first_seen: dict[tuple[str, ...], tuple[Row, File]] = {}
    merged = []
    for table in sorted(tables, key=lambda table: not split_of_path(table.file.name)):
        merged.append(LabelTable(table.file, []))
        own_split = split_of_path(table.file.name)
        for row, image in table.rows:
            folder_split = layout.place(image).split if image else None
            row = row._replace(split=row.split or own_split or folder_split)
            earlier, source = row, table.file
            if image and row.label:
                earlier, source = first_seen.setdefault(image.parts, (row, table.file))
            if source is table.file:
                merged[-1].rows.append((row, image))
            elif earlier.label != row.label or (own_split and row.split != earlier.split):
                raise InputError(
                    f"{earlier.place} and {row.place} give one image different classes or splits. "
                    f"Name the table to read, as in {setting('table', source.name)}."
                )
    return merged
