"""A user's own data as a source, whatever its form."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fsz.data import tree
from fsz.data.reading.listing import Listing
from fsz.data.reading.objects import Items, is_frame, list_frame
from fsz.data.reading.options import ReadingOptions
from fsz.data.reading.paths import list_path
from fsz.data.source import PHOTOS, Reading, Sample, Source
from fsz.errors import InputError
from fsz.runtime.files import digest


class OwnData(Source):
    published = False
    can_skip = True

    def __init__(self, given: Any, options: ReadingOptions) -> None:
        """`given` is a path that exists, or a Python object."""
        self.given, self.options = given, options
        self.augmentation = replace(PHOTOS, flip=options.flip)
        self.find_versions, self.skip_unreadable = options.versions, options.skip_unreadable
        self.packed = isinstance(given, Path) and tree.is_archive(given) and not options.images
        if not isinstance(given, Path) and (options.pattern or options.table):
            raise InputError("dataset.pattern and dataset.table are for folders and archives.")

    @cached_property
    def _listed(self) -> Listing | Items:
        if isinstance(self.given, Path):
            return list_path(self.given, self.options)
        if is_frame(self.given):
            return list_frame(self.given, self.options)
        return Items(self.given, self.options)

    def identity(self) -> Any:
        """What besides its files decides the samples. None if they are not all in files."""
        if self.packed:  # so that a cached archive is not unpacked again
            return repr(self.options)
        if not isinstance(self.given, Path):
            return None
        about = [sample[1:] for sample in self.samples()]
        return digest(about, self.reading(), self.find_versions, self.skip_unreadable)

    def files(self) -> list[Path]:
        if self.packed:
            return [self.given]
        if isinstance(self._listed, Items):
            return []
        archive = [self.given] if isinstance(self.given, Path) and self.given.is_file() else []
        return archive + [file.path for file in self._listed.files]

    def samples(self) -> Iterable[Sample]:
        return self._listed if isinstance(self._listed, Items) else self._listed.samples

    def reading(self) -> Reading:
        return (
            Reading("pairs of image and label")
            if isinstance(self._listed, Items)
            else self._listed.reading
        )

    def label_values(self) -> dict[str, Any]:
        """Once the samples were read: each label as a Python caller gave it, by its text."""
        return {} if isinstance(self.given, Path) else self._listed.values
