"""Turns a store's flat index into classes: their hierarchy, their split, and checks of both."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fsz.data.dataset import ClassInfo
from fsz.data.source import SPLITS
from fsz.data.store import Index
from fsz.data.tables import read_class_table
from fsz.errors import InputError, listed
from fsz.runtime.files import digest

_SHARES = {"test": 0.2, "val": 0.16}


@dataclass
class Class:
    name: str
    coarse: str | None
    rows: list[int] = field(default_factory=list)
    split: str | None = None


def group_classes(index: Index, drop_copies: bool, notes: list[str]) -> list[Class]:
    """Classes by name, each with its rows by content. One name under two parents is two classes."""
    dropped = _copies(index, notes) if drop_copies else set()
    rows: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for row in np.argsort(np.array(index.content, np.uint64), kind="stable").tolist():
        if row not in dropped:
            rows[index.label[row], index.coarse[row]].append(row)
    if not rows:
        raise InputError(f"No image is left. {' '.join(notes)}")
    uses = Counter(label for label, _ in rows)
    classes = [
        Class(f"{coarse}/{label}" if coarse and uses[label] > 1 else label, coarse, members)
        for (label, coarse), members in rows.items()
    ]
    return sorted(classes, key=lambda found: found.name)


def _copies(index: Index, notes: list[str]) -> set[int]:
    rows = defaultdict(list)
    for row, content in enumerate(index.content):
        rows[content].append(row)
    repeated, disputed = [], []
    for copies in (copies for copies in rows.values() if len(copies) > 1):
        # The copy that stays is the one in training, so that testing never sees it.
        copies.sort(key=lambda row: (SPLITS.index(index.split[row] or "train"), index.name[row]))
        if len({(index.label[row], index.coarse[row]) for row in copies}) > 1:
            disputed += copies
        else:
            repeated += copies[1:]
    for what, found in (
        ("copies of another image in their class", repeated),
        ("images that appear under more than one class", disputed),
    ):
        if found:
            names = listed(sorted(index.name[row] for row in found), 4)
            notes.append(f"Left out {what} ({len(found)}): {names}.")
    return {*repeated, *disputed}


def take_source_splits(classes: list[Class], index: Index) -> bool:
    """Give classes the splits of their images. True if the source splits images instead."""
    splits = [{index.split[row] for row in found.rows} for found in classes]
    shared = [found.name for found, of in zip(classes, splits, strict=True) if len(of) > 1]
    if 2 * len(shared) > len(classes) and all("train" in of and None not in of for of in splits):
        return True
    if shared:
        raise InputError(
            f"These classes are in two splits: {listed(shared)}. Keep each class in one split, "
            "or give every class training images to split by image."
        )
    for found, of in zip(classes, splits, strict=True):
        found.split = of.pop()
    return False


def apply_class_table(classes: list[Class], file: Path) -> None:
    table = read_class_table(file, [found.name for found in classes])
    for found in classes:
        coarse, split = table[found.name]
        if coarse and found.coarse and coarse != found.coarse:
            raise InputError(
                f"The class '{found.name}' has two parents: '{found.coarse}' in the dataset and "
                f"'{coarse}' in {file.name}. Keep one."
            )
        found.coarse, found.split = coarse or found.coarse, split or found.split


def require_all_or_none(classes: list[Class]) -> None:
    for what, attribute in (("coarse class", "coarse"), ("split", "split")):
        missing = [found.name for found in classes if getattr(found, attribute) is None]
        if 0 < len(missing) < len(classes):
            raise InputError(
                f"These classes have no {what}, though others do: {listed(missing)}. "
                "Give one to every class, or to none."
            )


def draw_split(classes: list[Class]) -> None:
    """A fixed pseudo-random 64 / 16 / 20 split that keeps every coarse class in training."""
    order = sorted(classes, key=lambda found: digest(found.name))
    anchors = {found.coarse: found for found in order}
    free = [found for found in order if found is not anchors[found.coarse]]
    names = [name for name, share in _SHARES.items() for _ in range(round(share * len(classes)))]
    for found in classes:
        found.split = "train"
    for found, name in zip(free, names, strict=False):
        found.split = name


def describe(found: Class, turns: int | None) -> ClassInfo:
    suffix = "" if turns is None else f"/rot{90 * turns:03}"
    return ClassInfo(found.name + suffix, found.coarse, found.split or "train", found.name)
