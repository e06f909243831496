"""Turns a store's flat index into classes: their hierarchy, their split, and checks of both."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from fsz.data.dataset import ClassInfo
from fsz.data.reading.class_table import read_class_table
from fsz.data.source import SPLITS, Index, Reading
from fsz.data.taxonomy import Parent
from fsz.errors import InputError, listed
from fsz.runtime.files import digest

_SHARES = {"test": 0.2, "val": 0.16}


@dataclass
class Class:
    name: str
    coarse: str | None
    rows: list[int] = field(default_factory=list)
    split: str | None = None
    text: str | None = None
    above: tuple[str, ...] = ()


def without_copies(index: Index, rows: list[int], reading: Reading) -> list[int]:
    """A copy within a class counts once. An image that two classes claim is in neither."""
    by_content = defaultdict(list)
    for row in rows:
        by_content[index.content[row]].append(row)
    repeated, disputed = [], []
    for copies in (copies for copies in by_content.values() if len(copies) > 1):
        # The copy that stays is the one in training, so that testing never sees it.
        copies.sort(key=lambda row: (SPLITS.index(index.split[row] or "train"), index.name[row]))
        if len({(index.label[row], index.coarse[row]) for row in copies}) > 1:
            disputed += copies
        else:
            repeated += copies[1:]
    reading.leave_out("copies of another image in their class", _names(index, repeated))
    reading.leave_out("images that appear under more than one class", _names(index, disputed))
    dropped = {*repeated, *disputed}
    return [row for row in rows if row not in dropped]


def without_further_versions(index: Index, rows: list[int], reading: Reading) -> list[int]:
    """One image of each photo, so that its versions cannot fall on two sides of anything."""
    further = sorted((row for row in rows if index.photo[row] != row), key=index.name.__getitem__)
    reading.leave_out(
        "further versions of a photo, which count once unless dataset.versions=false",
        [f"{index.name[row]} (of {index.name[index.photo[row]]})" for row in further],
    )
    return [row for row in rows if index.photo[row] == row]


def _names(index: Index, rows: list[int]) -> list[str]:
    return sorted(index.name[row] for row in rows)


def group_classes(index: Index, rows: list[int]) -> list[Class]:
    """Classes by name, each with its rows by content. One name under two parents is two classes."""
    parents = defaultdict(set)
    for row in (row for row in rows if index.coarse[row]):
        parents[index.label[row]].add(index.coarse[row])
    # An image with no parent takes that of its class's others.
    only = {label: names.pop() for label, names in parents.items() if len(names) == 1}
    members: dict[tuple[str, str | None], list[int]] = defaultdict(list)
    for row in sorted(rows, key=index.content.__getitem__):
        members[index.label[row], index.coarse[row] or only.get(index.label[row])].append(row)
    uses = Counter(label for label, _ in members)
    classes = [
        Class(f"{coarse}/{label}" if coarse and uses[label] > 1 else label, coarse, own)
        for (label, coarse), own in members.items()
    ]
    for found in classes:
        found.above = max((tuple(index.above[row]) for row in found.rows), key=len)
    return sorted(classes, key=lambda found: found.name)


def take_source_splits(classes: list[Class], index: Index) -> bool:
    """Give classes the splits of their images. True if the source splits images instead."""
    splits = [{index.split[row] for row in found.rows} for found in classes]
    if any(None in of for of in splits) and any(of != {None} for of in splits):
        lacking = [index.name[r] for found in classes for r in found.rows if not index.split[r]]
        having = (index.name[r] for found in classes for r in found.rows if index.split[r])
        folder, *others = {name.partition("/")[0] for name in having}
        apart = not others and not any(name.startswith(f"{folder}/") for name in lacking)
        inside = f" To leave them out, name the folder '{folder}' inside it." if apart else ""
        raise InputError(
            f"These images have no split, though others do: {listed(lacking, 4)}. Give one to "
            f"every image, or to none.{inside}"
        )
    tested = [of for of in splits if "test" in of]
    if tested and all(of == {"test"} for of in tested):
        # The test classes are new, so images for validation are only more of the training classes'.
        splits = [{"train"} if "train" in of else of for of in splits]
    shared = [found.name for found, of in zip(classes, splits, strict=True) if len(of) > 1]
    if shared and (2 * len(shared) > len(classes) or all("train" in of for of in splits)):
        return True
    if shared:
        raise InputError(
            f"These classes are in two splits: {listed(shared)}. Keep each class in one split, "
            "or give every class training images to split by image."
        )
    for found, of in zip(classes, splits, strict=True):
        found.split = of.pop()
    return False


def apply_class_table(classes: list[Class], file: Path, partial: bool) -> None:
    table = read_class_table(file, [found.name for found in classes], partial)
    upper = {name for found in classes for name in found.above}
    known = upper | {found.coarse for found in classes}
    for found in (found for found in classes if found.name in table):
        coarse, split, found.text, above = table[found.name]
        lineage = Parent(found.coarse, found.above).lineage
        if coarse and coarse not in known and found.coarse in upper | set(above):
            above = above or lineage  # the table has a level that this branch of folders skips
        elif coarse and found.coarse and coarse != found.coarse:
            raise InputError(
                f"The class '{found.name}' has two parents: '{found.coarse}' in the dataset and "
                f"'{coarse}' in {file.name}. Keep one."
            )
        found.coarse, found.split = coarse or found.coarse, split or found.split
        found.above = above or found.above


def adopt_orphans(classes: list[Class], reading: Reading) -> None:
    """A class without a parent, among others that have one, is a coarse class of its own."""
    orphans = [found for found in classes if found.coarse is None]
    if 0 < len(orphans) < len(classes):
        above = {found.coarse: found.above for found in classes}
        for found in orphans:
            found.coarse, found.above = found.name, above.get(found.name, ())
        names = listed((found.name for found in orphans), 4)
        reading.notes.append(f"These classes have no coarse class, so each is its own: {names}.")


def require_splits_for_all_or_none(classes: list[Class]) -> None:
    missing = [found.name for found in classes if found.split is None]
    if 0 < len(missing) < len(classes):
        raise InputError(
            f"These classes have no split, though others do: {listed(missing)}. "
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
    split = found.split or "train"
    return ClassInfo(found.name + suffix, found.coarse, split, found.name, found.above)
