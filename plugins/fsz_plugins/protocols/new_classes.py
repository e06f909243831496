"""What the protocols that test on new classes share."""

from collections.abc import Callable
from typing import Any

import fsz


def divide_classes(dataset: fsz.Dataset, split: str, least_images: int = 0) -> fsz.Division:
    """Classes of `split` with fewer than `least_images` are left out."""
    everything = dataset.split(split)
    test = everything.with_at_least(least_images)
    dropped = sorted(info.name for info in {*everything.classes} - {*test.classes})
    return fsz.Division(dataset.split("train"), dataset.split("val"), test, tuple(dropped))


def require_classes(
    test: fsz.Subset,
    needed: int,
    what: str,
    fitting: Callable[[int], dict[str, Any] | None],
    *for_own_data: fsz.Remedy,
) -> None:
    """`fitting` gives the options that suit a number of classes, or None if none do."""
    found, dataset = len(test.classes), test.dataset
    if needed <= found:
        return
    remedies = []
    if (changes := fitting(found)) is not None:
        remedies.append(fsz.Remedy(changes))
    if not found and (changes := fitting(len(dataset.split("val").classes))) is not None:
        remedies.append(fsz.Remedy({"split": "val"} | changes))
    # For a user's few classes, the answer is seldom fewer ways.
    if not dataset.published and test.name != "all":
        if (changes := fitting(len(dataset.classes))) is not None:
            remedies.append(fsz.Remedy({"split": "all"} | changes, "to draw from all classes"))
        remedies += for_own_data
    raise fsz.ImpossibleTaskError(
        f"{what} need {needed} classes, and the {test.name} split of {dataset.name} has {found}.",
        remedies,
        otherwise="Use data with more classes.",
    )
