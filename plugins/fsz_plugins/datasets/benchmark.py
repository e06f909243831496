"""The one reader of published benchmarks. It finds their files anywhere below `--data-dir`."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import fsz
from fsz_plugins.datasets.pickles import load_pickle, reading

SPLITS = ("train", "val", "test")


class Place(NamedTuple):
    """Where a class belongs."""

    coarse: str | None
    split: str | None
    above: tuple[str, ...] = ()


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
    forms = ""
    """Those files, in words."""
    class_depth = 1
    """How many folders name a class."""
    images_per_class: int | None = None
    images_in_all: int | None = None

    def __init__(self, context: Path | None) -> None:
        self.folder = context
        self.understood = fsz.Reading()

    def reading(self) -> fsz.Reading:
        return self.understood

    def read_classes(self, texts: list[str]) -> dict[str, Place]:
        """Every class, from the texts of `split_files`."""
        raise NotImplementedError

    def unpack(self, packed: list[Path]) -> Iterable[Found] | None:
        """The images in files other than folders and zips, if those that it needs are there."""
        return None

    def label_of(self, path: tuple[str, ...]) -> str:
        return "/".join(path[-1 - self.class_depth : -1])

    def class_named(self, name: str) -> str:
        """The class that a table or a pickle means by a name."""
        return name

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

    @property
    def _accepted_forms(self) -> str:
        forms = ["class folders, or zips of them", self.forms, "Parquet files of image and label"]
        return f"A copy may be: {'; '.join(filter(None, forms))}."

    def _is_ours(self, path: tuple[str, ...]) -> bool:
        return fsz.is_image(path[-1]) and self.label_of(path) in self.classes

    def _packed(self, paths: list[Path]) -> list[Path]:
        names = (*self.packed_names, ".parquet")
        others = (path for path in paths if not fsz.is_image(path.name))
        return [p for p in others if any(p.match(f"*{name}") for name in names)]

    def files(self) -> list[Path]:
        plain = [path for path in self.local if self._is_ours(path.parts) or fsz.is_zip(path)]
        return plain + self._packed(self.local)

    def samples(self) -> Iterable[fsz.Sample]:
        found = self._find(self.local)
        # The classes come first, since their error names every file that is needed.
        if self.classes and not found and self.archives:
            try:
                found = self._find(fsz.fetch(self.archives))
            except fsz.InputError as error:
                raise fsz.InputError(f"{error}\n{self._accepted_forms}") from error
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
        tables = [path for path in paths if path.suffix == ".parquet"]
        return self.choose(list(unique.values())) if unique else self._in_parquet(tables)

    def _in_parquet(self, paths: list[Path]) -> list[Found]:
        """Hugging Face's form. Files of other datasets may lie beside it."""
        found = []
        for path in paths:
            try:
                rows = fsz.parquet_images(path)
            except fsz.InputError:
                continue
            split = path.stem.partition("-")[0]
            for row, (image, name) in enumerate(rows):
                if (label := self.class_named(name)) in self.classes:
                    found.append(Found(label, (split, path.name, str(row)), image))
        return found

    def numbered(
        self, numbers: dict[str, list[int]], names: dict[int, str]
    ) -> dict[tuple[str, int], str]:
        """The class of each number in each split, for files that may not name their classes.

        `names` is taken if it gives every split its own classes. Otherwise the classes stay
        nameless, and must be as many in each split as the benchmark has.
        """
        pairs = [(split, number) for split in numbers for number in sorted(set(numbers[split]))]
        named = {pair: self.class_named(names.get(pair[1], "")) for pair in pairs}
        splits = {label: place.split for label, place in self.classes.items()}
        if all(splits.get(label) == split for (split, _), label in named.items()):
            return named
        found, needed = Counter(split for split, _ in pairs), Counter(splits.values())
        if found != needed:
            raise self.incomplete(f"its splits have {dict(found)} classes, not {dict(needed)}")
        self.classes = {f"{split}-{number}": Place(None, split) for split, number in pairs}
        self.understood.origin = f"{self.title}, numbered"
        self.understood.notes.append(
            "This copy numbers its classes without naming them, so it has no coarse classes, and "
            "only the size of each split was checked."
        )
        return dict(zip(pairs, self.classes, strict=True))

    def _samples(self, found: Iterable[Found]) -> Iterator[fsz.Sample]:
        counts: Counter[str] = Counter()
        for each in found:
            counts[each.label] += 1
            (coarse, _, above), name = self.classes[each.label], "/".join(each.path[-3:])
            yield fsz.Sample(each.image, each.label, name, coarse, self.split_of(each), above)
        self._require_complete(counts)

    def _require_complete(self, counts: Counter[str]) -> None:
        if not counts:
            raise fsz.InputError(
                f"Found no image of {self.title}{f' below {self.folder}' if self.folder else ''}. "
                f"Pass the folder that holds your copy as --data-dir. {self._accepted_forms}"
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
        raise self.incomplete(problem)

    def incomplete(self, problem: str) -> fsz.InputError:
        return fsz.InputError(
            f"The copy in {self.folder} is not the complete {self.title}; {problem}. Complete it, "
            "or pass its path as --dataset to use it as your own data."
        )

    def from_split_pickles(self, paths: dict[str, Path], usual_names: list[str]) -> Iterator[Found]:
        """The form of Gidaris and Komodakis, and of MetaOptNet: `data` and `labels` by split."""
        stored = {split: load_pickle(path) for split, path in paths.items()}
        names = dict(enumerate(usual_names))
        with reading(next(iter(paths.values()))):
            for each in stored.values():
                names |= {int(n): name for name, n in each.get("catname2label", {}).items()}
            numbers = {split: list(map(int, each["labels"])) for split, each in stored.items()}
        classes = self.numbered(numbers, names)
        for split, path in paths.items():
            with reading(path):
                pairs = zip(numbers[split], stored[split]["data"], strict=True)
                for row, (number, image) in enumerate(pairs):
                    yield Found(classes[split, number], (path.name, str(row)), image)


def one_for_each_split(packed: list[Path], **names: str) -> dict[str, Path]:
    """The file that has each split's name. Empty unless all are there."""
    by_name = {path.name.lower(): path for path in packed}
    found = {split: by_name.get(name.lower()) for split, name in names.items()}
    return {split: path for split, path in found.items() if path} if all(found.values()) else {}


def named_by_split(form: str) -> dict[str, str]:
    return {split: form.format(split) for split in SPLITS}
