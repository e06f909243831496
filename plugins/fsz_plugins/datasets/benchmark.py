"""The one reader of published benchmarks. It finds their files anywhere below `--data-dir`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import fsz

SPLITS = ("train", "val", "test")


class Place(NamedTuple):
    """Where a class belongs."""

    coarse: str | None
    split: str | None


class Found(NamedTuple):
    label: str
    path: tuple[str, ...]
    image: Any


def on_github(folder: str, **checksums: str) -> tuple[fsz.Remote, ...]:
    """`folder` holds `{}` for each key of `checksums`."""
    url = "https://raw.githubusercontent.com/" + folder
    return tuple(fsz.Remote(url.format(key), f"sha256:{value}") for key, value in checksums.items())


class Benchmark(fsz.Source):
    public = True
    title = ""
    split_files: tuple[fsz.Remote, ...] = ()
    archives: tuple[fsz.Remote, ...] = ()
    """Where its images can be downloaded."""
    packed_names: tuple[str, ...] = ()
    """Patterns for the files that `unpack` reads."""
    class_depth = 1
    """How many folders name a class."""
    images_per_class: int | None = None
    images_in_all: int | None = None

    def __init__(self, context: Path | None) -> None:
        self.folder = context

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        """Every class, from the texts of `split_files`."""
        raise NotImplementedError

    def unpack(self, packed: list[Path]) -> Iterable[Found] | None:
        """The images in files other than folders and zips, if those that it needs are there."""
        return None

    def label_of(self, path: tuple[str, ...]) -> str:
        return "/".join(path[-1 - self.class_depth : -1])

    def choose(self, found: list[Found]) -> list[Found]:
        """The benchmark's images among all that were found in folders and zips."""
        return found

    def split_of(self, found: Found) -> str | None:
        return self.classes[found.label].split

    @cached_property
    def local(self) -> list[Path]:
        return list(fsz.walk(self.folder)) if self.folder else []

    @cached_property
    def split_texts(self) -> list[str]:
        return [path.read_text("utf-8") for path in fsz.fetch(self.split_files, self.local)]

    @cached_property
    def classes(self) -> dict[str, Place]:
        try:
            return self.read_classes(self.split_texts)
        except fsz.InputError as error:
            also = "".join(f"\n  {remote.url}" for remote in self.archives)
            raise fsz.InputError(
                f"{error}\nThe images, as folders or archives, go there too.{also}"
            ) from error

    def _is_ours(self, path: tuple[str, ...]) -> bool:
        return fsz.is_image(path[-1]) and self.label_of(path) in self.classes

    def _packed(self, paths: list[Path]) -> list[Path]:
        others = (path for path in paths if not fsz.is_image(path.name))
        return [p for p in others if any(p.match(f"*{name}") for name in self.packed_names)]

    def files(self) -> list[Path]:
        plain = [path for path in self.local if self._is_ours(path.parts) or fsz.is_zip(path)]
        return plain + self._packed(self.local)

    def samples(self) -> Iterable[fsz.Sample]:
        found = self._find(self.local)
        # The classes come first, since their error names every file that is needed.
        if self.classes and not found and self.archives:
            found = self._find(fsz.fetch(self.archives))
        if isinstance(found, list):
            self._require_complete(Counter(each.label for each in found))
            return list(self._samples(found))
        return self._samples(found)

    def _find(self, paths: list[Path]) -> Iterable[Found]:
        if (unpacked := self.unpack(self._packed(paths))) is not None:
            return unpacked
        files = [file for path in paths if fsz.is_zip(path) for file in fsz.zip_members(path)]
        readers = {file.parts: file.read for file in files} | {p.parts: p.read_bytes for p in paths}
        found = (
            Found(self.label_of(p), p, read) for p, read in readers.items() if self._is_ours(p)
        )
        # An archive often lies beside its unpacked copy.
        unique = {(each.label, self.split_of(each), each.path[-1]): each for each in found}
        return self.choose(list(unique.values())) if unique else []

    def _samples(self, found: Iterable[Found]) -> Iterator[fsz.Sample]:
        counts: Counter[str] = Counter()
        for each in found:
            counts[each.label] += 1
            coarse, name = self.classes[each.label].coarse, "/".join(each.path[-3:])
            yield fsz.Sample(each.image, each.label, name, coarse, self.split_of(each))
        self._require_complete(counts)

    def _require_complete(self, counts: Counter[str]) -> None:
        if not counts:
            raise fsz.InputError(
                f"Found no image of {self.title}{f' below {self.folder}' if self.folder else ''}. "
                "Pass the folder that holds your copy as --data-dir."
            )
        each = self.images_per_class
        wrong = [c for c in self.classes if not counts[c] or (each and counts[c] != each)]
        if wrong:
            need = f"need {each} images each" if each else "need images"
            examples = fsz.listed((f"{label} has {counts[label]}" for label in wrong), 4)
            problem = f"{len(wrong)} classes {need}: {examples}"
        elif self.images_in_all not in (None, counts.total()):
            problem = f"it has {counts.total():,} images, not {self.images_in_all:,}"
        else:
            return
        raise fsz.InputError(
            f"The copy in {self.folder} is not the complete {self.title}; {problem}. Complete it, "
            "or pass its path as --dataset to use it as your own data."
        )
