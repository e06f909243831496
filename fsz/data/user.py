"""A user's own images: class folders, a zip of them, or a table of paths."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fsz.data import tables, tree
from fsz.data.source import PHOTOS, Sample, Source
from fsz.errors import InputError, listed

_LAYOUTS = "class/image or coarse/class/image, perhaps below train, val and test"


class UserFiles(Source):
    published = False

    def __init__(self, context: Path, flip: bool = False, case_sensitive: bool = False) -> None:
        """`flip` is off since it ruins text. `case_sensitive` admits labels such as a and A."""
        self.root, self.case_sensitive = context, case_sensitive
        self.augmentation = replace(PHOTOS, flip=flip)

    def files(self) -> list[Path]:
        if self.root.is_dir():
            return [path for path in tree.walk(self.root) if tree.is_image(path.name)]
        return [self.root] if tree.is_zip(self.root) else [self.root, *self._listed]

    def samples(self) -> list[Sample]:
        if self.root.is_dir() or tree.is_zip(self.root):
            return folder_samples(self.root)
        return [
            Sample(path.read_bytes, row.label, f"{row.path} ({row.place})", row.coarse, row.split)
            for path, row in zip(self._listed, self._rows, strict=True)
        ]

    @cached_property
    def _rows(self) -> list[tables.Row]:
        if self.root.suffix.lower() not in (".csv", ".tsv", ".txt"):
            raise InputError(f"'{self.root}' is not a folder, a .zip or a .csv. Convert it to one.")
        rows = tables.read_table(self.root, ["path", "label"], "path,label,coarse,split")
        if not self.case_sensitive:
            remedy = "Spell them alike, or pass --set dataset.case_sensitive=true if they differ."
            tables.refuse_case_twins((row.label for row in rows), remedy)
            tables.refuse_case_twins((row.coarse for row in rows), remedy)
        tables.refuse_two_parents(rows)
        return rows

    @cached_property
    def _listed(self) -> list[Path]:
        paths = [self.root.parent / row.path.replace("\\", "/") for row in self._rows]
        pairs = zip(paths, self._rows, strict=True)
        if missing := [f"{row.path} ({row.place})" for path, row in pairs if not path.is_file()]:
            raise InputError(
                f"These images do not exist: {listed(missing)}. Paths start at the table's folder."
            )
        return paths


def folder_samples(root: Path) -> list[Sample]:
    files = tree.images_below(root)
    if not files:
        raise InputError(f"There are no images in '{root}'. Lay them out as {_LAYOUTS}.")
    folders = [file.parts[:-1] for file in files]
    # Zipping a folder adds its name above everything.
    while len({parts[:1] for parts in folders}) == 1 and all(len(parts) > 1 for parts in folders):
        folders = [parts[1:] for parts in folders]
    split_folders = [len(parts) > 1 and parts[0].lower() in tables.SPLIT_NAMES for parts in folders]
    tops = {parts[0] for parts, split in zip(folders, split_folders, strict=True) if split}
    has_splits = len(tops) > 1  # one alone may be a coarse class: trains, say
    depth = Counter(map(len, folders)).most_common(1)[0][0]
    misplaced = [
        file.name
        for file, parts, split in zip(files, folders, split_folders, strict=True)
        if len(parts) != depth or depth - has_splits not in (1, 2) or (has_splits and not split)
    ]
    if misplaced:
        raise InputError(
            f"These images in '{root}' do not fit one layout: {listed(misplaced, 4)}. "
            f"Lay all of them out as {_LAYOUTS}."
        )
    return [
        Sample(
            file.read,
            label=parts[-1],
            name=file.name,
            coarse=parts[-2] if depth - has_splits == 2 else None,
            split=tables.SPLIT_NAMES[parts[0].lower()] if has_splits else None,
        )
        for file, parts in zip(files, folders, strict=True)
    ]
