"""Refuses readings of folders that are probably wrong, with the pattern that settles each."""

import re
from collections import Counter
from pathlib import Path

from fsz.data.reading import names
from fsz.data.reading.folders import Layout, Place
from fsz.data.reading.options import setting
from fsz.errors import InputError, listed


def refuse_doubtful(layout: Layout) -> None:
    classes = {p.lineage: p for p in layout.places.values() if p.lineage and not p.outside}
    _refuse_splits_as_classes(classes)
    _refuse_recurring_names(classes)


def _refuse_splits_as_classes(classes: dict[tuple[str, ...], Place]) -> None:
    like_splits = {
        lineage[-1]: place
        for lineage, place in classes.items()
        if lineage[-1].lower().startswith(("train", "val", "test"))
        and names.plain_split(lineage[-1])
    }
    if len(set(map(names.plain_split, like_splits))) > 1:
        pattern = _pattern(next(iter(like_splits.values())), "{class}")
        raise InputError(
            f"Some classes would be named like splits: {listed(like_splits)}. If they are classes, "
            f"pass {pattern}. If not, put each split's images in class folders, or move them away."
        )


def _refuse_recurring_names(classes: dict[tuple[str, ...], Place]) -> None:
    nested = [lineage for lineage in classes if len(lineage) > 1]
    parents = {lineage[:-1] for lineage in nested}
    uses = Counter(lineage[-1] for lineage in nested)
    # Under every parent, or nearly: one batch may lack a class.
    everywhere = sorted(name for name, count in uses.items() if count > max(1, 0.75 * len(parents)))
    recurring = len(everywhere) > 1 and 2 * sum(map(uses.__getitem__, everywhere)) >= len(classes)
    batches = 2 * sum(names.is_batch(lineage[-1]) for lineage in nested) > len(classes)
    if len(parents) < 2 or not (recurring or batches):
        return
    example = classes[nested[0]]
    upper, lower = listed(sorted(path[-1] for path in parents), 3), listed(everywhere or uses, 3)
    pictures = next(filter(names.is_container, everywhere), "*")  # as beside `masks`
    readings = [
        f"If the classes are {lower}, pass {_pattern(example, '*', '{class}')}.",
        f"If the classes are {upper}, pass {_pattern(example, '{class}', pictures)}.",
    ]
    if batches or pictures != "*":
        readings.reverse()
    cause = "recur under every parent" if recurring else "look like batches, and not like classes"
    raise InputError(
        f"The folders {lower} {cause}. {' '.join(readings)} If each pair of the two is a class of "
        f"its own, pass {_pattern(example, '{coarse}', '{class}')}."
    )


def _pattern(example: Place, *last_roles: str) -> str:
    """The option that gives the last folders of a lineage these roles."""
    roles, remaining = list(example.roles), list(last_roles)
    for at in reversed(range(len(roles))):
        if roles[at] == "{name}":
            roles[at] = remaining.pop() if remaining else "*"
    return setting("pattern", "/".join([*roles, "**"]))


def no_classes_error(root: Path, image_names: list[str]) -> InputError:
    """For images that the folders put in one class, or in none."""
    folders = sorted({name.split("/")[-2] for name in image_names if "/" in name})
    cause = f"The images in '{root}' would make one class only"
    remedies = ["Put them in a folder for each class, or add a table of path and label."]
    if by_name := _pattern_for_file_names(image_names):
        remedies.insert(0, f"If their names start with the class, pass {by_name}.")
    if len(folders) > 1:
        cause = (
            f"The folders {listed(folders)} in '{root}' seem to be splits or batches, not classes"
        )
        remedies.append(f"If they are the classes, pass {setting('pattern', '**/{class}/*')}.")
    return InputError(f"{cause}. {' '.join(remedies)}")


def one_label_error(table: Path, label: str) -> InputError:
    return InputError(
        f"Every image in '{table}' has the label '{label}', which makes one class only. Add rows "
        f"of other classes, or name the label's column with {setting('columns.label', 'NAME')}."
    )


def _pattern_for_file_names(image_names: list[str]) -> str | None:
    """The option for names such as `cat.12.jpg`, if they would give a few classes."""
    for separator in "._- ":
        numbered = re.compile(rf"(?:.*/)?([^/\d][^/]*){re.escape(separator)}\d+\.\w+")
        starts = Counter(match[1] for match in map(numbered.fullmatch, image_names) if match)
        if 1 < len(starts) <= starts.total() / 2 and starts.total() > len(image_names) / 2:
            return setting("pattern", f"**/{{class}}{separator}{{number}}.*")
    return None
