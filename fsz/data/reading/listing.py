"""The one list of samples that every form of a user's data becomes."""

import re
from collections.abc import Iterable
from typing import Any

from fsz.data.reading.arrays import as_picture
from fsz.data.reading.class_table import refuse_two_parents
from fsz.data.reading.columns import Row
from fsz.data.reading.names import lookalikes
from fsz.data.reading.options import ReadingOptions, setting
from fsz.data.source import Reading, Sample
from fsz.data.tree import File
from fsz.errors import InputError, listed

_ROBOFLOW = re.compile(r"(.+)\.rf\.\w{20,}\.\w+")


class Listing:
    """Each file and row goes into `samples`, or is named in `reading`."""

    def __init__(self, options: ReadingOptions) -> None:
        self.options, self.reading = options, Reading()
        self.samples: list[Sample] = []
        self.files: list[File] = []
        """Those that the samples come from."""
        self.values: dict[str, Any] = {}
        """Labels that were not text, by their text."""

    def add_file(self, file: File, label: str, **about: Any) -> None:
        if match := _ROBOFLOW.fullmatch(file.parts[-1]):
            about["photo"] = about.get("photo") or match[1]
        self.files.append(file)
        self.samples.append(Sample(file.read, label, about.pop("name", file.name), **about))

    def add_rows(self, located: Iterable[tuple[Row, File | None]]) -> None:
        """Each row comes with the file that it names, if it names one that exists."""
        unlabelled, missing, used = [], [], []
        for row, file in located:
            about: dict[str, Any] = {"coarse": row.coarse, "split": row.split, "photo": row.photo}
            about["above"] = row.above
            if not row.label:
                unlabelled.append(row.place)
            elif file:
                self.add_file(file, row.label, name=f"{file.name} ({row.place})", **about)
            elif isinstance(row.image, str | float | None):
                missing.append(f"{row.image or 'no path'} ({row.place})")
            else:
                self.samples.append(
                    Sample(as_picture(row.image, row.place), row.label, row.place, **about)
                )
            if row.label:
                used.append(row)
                self.values.setdefault(row.label, row.value)
        refuse_two_parents(used)
        skip = setting("skip_unreadable", "true")
        if unlabelled and not self.options.skip_unreadable:
            raise InputError(
                f"These rows have no label, or several: {listed(unlabelled, 4)}. Give each one "
                f"label, or pass {skip} to leave them out."
            )
        if missing and not (self.options.skip_unreadable and self.samples):
            way_out = f", or pass {skip} to leave them out" if self.samples else ""
            raise InputError(
                f"These images do not exist: {listed(missing, 4)}. Name their folder with "
                f"--set dataset.images=FOLDER{way_out}."
            )
        self.reading.leave_out("rows without one label", unlabelled)
        self.reading.leave_out("rows whose image does not exist", missing)

    def forget_a_lone_split(self) -> None:
        """The name of one folder or file, such as `train`, divides nothing."""
        if len({sample.split for sample in self.samples}) == 1:
            self.samples = [sample._replace(split=None) for sample in self.samples]

    def settle_lookalikes(self) -> None:
        """Merge or refuse the names that differ only in letter case or spacing."""
        if self.options.case_sensitive:
            return
        for role in ("coarse", "label"):
            groups = lookalikes(filter(None, (getattr(sample, role) for sample in self.samples)))
            if groups and not self.options.merge_lookalikes:
                raise InputError(
                    f"{' and '.join(map(repr, groups[0]))} differ only in a detail such as letter "
                    "case or spacing. If they are one class, pass "
                    f"{setting('merge_lookalikes', 'true')}. If they "
                    f"differ, pass {setting('case_sensitive', 'true')}."
                )
            if usual := {name: group[0] for group in groups for name in group[1:]}:
                merged = listed((f"{name!r} as {kept!r}" for name, kept in usual.items()), 4)
                self.reading.notes.append(f"Read {merged}.")
                self.samples = [_renamed(sample, role, usual) for sample in self.samples]


def _renamed(sample: Sample, role: str, usual: dict[str, str]) -> Sample:
    change: dict[str, Any] = {role: usual.get(getattr(sample, role), getattr(sample, role))}
    return sample._replace(**change)
