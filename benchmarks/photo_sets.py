"""The images behind the figures for pretrained backbones. None of them served to choose a setting.

DATA is a folder with Grocery's `dataset`, `EuroSAT_RGB`, TrashNet's `dataset-resized`, and
CIFAR-100 as `cifar/test/CLASS` with the class lists in `splits/`, each anywhere below it.
"""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np


class PhotoSet(NamedTuple):
    pool: dict[str, list[Path]]
    """What support sets are drawn from, by class."""
    test: dict[str, list[Path]]

    def draw(self, shots, number):
        """The draws share no image until the pool runs out, and are random from then on."""
        random = np.random.default_rng(number)
        drawn = {}
        for name, paths in self.pool.items():
            turn = paths[number * shots : (number + 1) * shots]
            drawn[name] = turn if len(turn) == shots else list(random.permutation(paths)[:shots])
        return drawn


def by_class(folder, start, count):
    """`count` images of each class, in an order that their names fix. Those before `start` are
    for development."""
    found = defaultdict(list)
    for path in folder.rglob("*"):
        if path.suffix in (".jpg", ".png"):
            found[path.parent.name].append(path)
    for paths in found.values():
        paths.sort(key=lambda path: hashlib.sha256(path.name.encode()).hexdigest())
    return {name: found[name][start : start + count] for name in sorted(found)}


def grocery(data):
    folder = next(data.rglob("iconic-images-and-descriptions")).parent
    return PhotoSet(by_class(folder / "train", 5, 10), by_class(folder / "test", 4, 10))


def photo_sets(data):
    eurosat, trash = next(data.rglob("EuroSAT_RGB")), next(data.rglob("dataset-resized"))
    return {
        "Grocery": grocery(data),
        "EuroSAT": PhotoSet(by_class(eurosat, 36, 48), by_class(eurosat, 84, 60)),
        "TrashNet": PhotoSet(by_class(trash, 36, 25), by_class(trash, 61, 70)),
    }


def flat(classes):
    """Paths and labels."""
    labels = [name for name, paths in classes.items() for _ in paths]
    return [path for paths in classes.values() for path in paths], labels
