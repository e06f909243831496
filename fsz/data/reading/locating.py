"""Finds the files that a table's rows name, though it was written elsewhere or holds bare ids."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from fsz.data.reading.columns import Row
from fsz.data.reading.contents import contents_of
from fsz.data.reading.names import split_in, split_of_path
from fsz.data.reading.options import setting
from fsz.data.reading.table import Table
from fsz.data.source import Reading
from fsz.data.tree import File, is_image, on_disk
from fsz.errors import InputError, listed

Parts = tuple[str, ...]
Located = list[tuple[Row, File | None]]
"""Each row, with the file that it names if there is one."""


def _parts(path: str) -> Parts:
    return tuple(part for part in path.replace("\\", "/").split("/") if part not in ("", "."))


def _loosely(parts: Parts) -> Parts:
    """Without letter case and the image's ending, which tables often lack."""
    last = parts[-1].rpartition(".")[0] if is_image(parts[-1]) else parts[-1]
    return tuple(part.casefold() for part in (*parts[:-1], last))


def _shared_tail(first: Parts, second: Parts) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(first), len(second)))


class Locator:
    """`images` lists the files to choose from. It is called only if a path does not lead to one."""

    def __init__(self, images: Callable[[], Sequence[File]], root: Path | None) -> None:
        """`root` is where the files' parts start, unless they are in an archive."""
        self.list_images, self.root = images, root

    @cached_property
    def by_parts(self) -> dict[Parts, File]:
        return {file.parts: file for file in self.list_images()}

    @cached_property
    def by_name(self) -> dict[str, list[File]]:
        found = defaultdict(list)
        for file in self.by_parts.values():
            found[_loosely(file.parts[-1:])[0]].append(file)
        return found

    @cached_property
    def by_folder_and_name(self) -> dict[Parts, list[File]]:
        found = defaultdict(list)
        for file in self.by_parts.values():
            found[_loosely(file.parts[-2:])].append(file)
        return found

    @classmethod
    def in_folder(cls, folder: Path) -> "Locator":
        folder = folder.expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"dataset.images names '{folder}', which is not a folder.")
        return cls(lambda: contents_of(folder, Reading()).images, folder)

    def locate(self, table: Table, rows: list[Row], start: Parts = ()) -> Located:
        """`start` is the table's folder."""
        if table.lists_folders:
            return self._in_folders(rows)
        with_paths = [row for row in rows if isinstance(row.image, str)]
        files = iter(self._files(with_paths, start, split_of_path(table.name)))
        return [(row, next(files) if isinstance(row.image, str) else None) for row in rows]

    def _files(self, rows: list[Row], start: Parts, split: str | None) -> list[File | None]:
        found = [self._at(row.image, start) for row in rows]
        if all(found):
            return found
        if 2 * sum(map(bool, found)) >= len(rows):
            # The paths are right, so a file of the same name elsewhere is another image.
            return [f or self._respelt(row, start) for f, row in zip(found, rows, strict=True)]
        if self.root and (beside := self._beside_the_parent(rows, self.root.joinpath(*start))):
            return beside
        return self._by_name(rows, start, split)

    def _at(self, path: str, start: Parts) -> File | None:
        if self.root is None:
            return self.by_parts.get((*start, *_parts(path)))
        return self._on_disk(self.root.joinpath(*start, path.replace("\\", "/")))

    def _on_disk(self, path: Path) -> File | None:
        try:
            if not path.is_file():
                return None
        except (OSError, ValueError):  # a cell that is too long or odd to be a path
            return None
        inside = self.root and ".." not in path.parts and path.is_relative_to(self.root)
        return on_disk(path, self.root if inside else None)

    def _respelt(self, row: Row, start: Parts) -> File | None:
        wanted = _loosely((*start, *_parts(row.image)) or ("",))
        alike = [
            f for f in self.by_folder_and_name.get(wanted[-2:], ()) if _loosely(f.parts) == wanted
        ]
        return alike[0] if len(alike) == 1 else None

    def _beside_the_parent(self, rows: list[Row], folder: Path) -> list[File | None]:
        """A list often lies in a folder of lists, beside the images. Empty if this one does not."""
        for base in (folder.parent, folder.parent / "images"):
            found = [self._on_disk(base.joinpath(*_parts(row.image))) for row in rows[:20]]
            if 2 * sum(map(bool, found)) > len(found) and not self._has_named(rows[0]):
                return [self._on_disk(base.joinpath(*_parts(row.image))) for row in rows]
        return []

    def _has_named(self, row: Row) -> bool:
        return _loosely(_parts(row.image) or ("",))[-1] in self.by_name

    def _by_name(self, rows: list[Row], start: Parts, split: str | None) -> list[File | None]:
        found = [self._best(row, start, split) for row in rows]
        # A file that two different paths lead to is the one that fits better, and only that.
        fits: dict[Parts, Counter[int]] = defaultdict(Counter)
        tails = {}
        for row, file in zip(rows, found, strict=True):
            if file and (row.image, file.parts) not in tails:
                tail = _shared_tail(_loosely(_parts(row.image)), _loosely(file.parts))
                tails[row.image, file.parts] = tail
                fits[file.parts][tail] += 1
        for number, (row, file) in enumerate(zip(rows, found, strict=True)):
            if file:
                tail, rivals = tails[row.image, file.parts], fits[file.parts]
                if tail < max(rivals) or rivals[tail] > 1:
                    found[number] = None
        return found

    def _best(self, row: Row, start: Parts, split: str | None) -> File | None:
        parts = _parts(row.image) or ("",)
        wanted = _loosely(parts)
        folder = wanted[-2] if len(wanted) > 1 else row.label.casefold()
        candidates = self.by_folder_and_name.get((folder, wanted[-1]))
        candidates = candidates or self.by_name.get(wanted[-1], [])
        if len(candidates) < 2:
            return candidates[0] if candidates else None
        own_split = row.split or split or "train"

        def fit(file: File) -> tuple[int, ...]:
            return (
                _shared_tail(wanted, _loosely(file.parts)),
                file.parts[: len(start)] == start,
                any(split_in(name)[0] == own_split for name in file.parts[:-1]),
                file.parts[-1] == parts[-1],
            )

        best = max(map(fit, candidates))
        equals = [file for file in candidates if fit(file) == best]
        if len(equals) > 1:
            raise InputError(
                f"{row.place}: '{row.image}' could be {listed((f.name for f in equals), 3)}. Name "
                f"the images' folder, as in {setting('images', equals[0].path.parent)}."
            )
        return equals[0]

    def _in_folders(self, rows: list[Row]) -> Located:
        """For rows that name a folder each: a pair for each of its images."""
        folders: dict[str, dict[Parts, list[File]]] = defaultdict(lambda: defaultdict(list))
        for file in self.by_parts.values():
            folders["".join(file.parts[-2:-1])][file.parts[:-1]].append(file)
        pairs: Located = []
        for row in rows:
            wanted = _parts(row.image) or ("",)
            alike = folders.get(wanted[-1], {})
            best = max(alike, key=lambda folder: _shared_tail(wanted, folder), default=None)
            pairs += [(row, file) for file in alike[best]] if best else [(row, None)]
        return pairs
