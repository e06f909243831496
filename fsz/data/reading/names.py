"""What the names that people give to splits, folders and classes mean."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from fsz.errors import InputError

_SPLITS = {
    **dict.fromkeys(("train", "training", "trainval", "base", "support", "background"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "novel", "query", "eval", "evaluation"), "test"),
}
_CONTAINERS = {"images", "image", "imgs", "img", "photos", "pictures", "jpegimages", "data"}
_UNLABELLED = {"unknown", "unlabeled", "unlabelled", "unsorted", "all", "none", *_CONTAINERS}
_ANY_DATASET = {"dataset", "datasets", "labels", "metadata", "annotations", "raw", "all"}
_ANY_DATASET |= _CONTAINERS - {"photos", "pictures"}
_BATCH = re.compile(
    r"(part|batch|chunk|shard|session|day|take|run|new folder|more|extra)[ _(-]*\d*\)?"
    r"|(19|20)\d\d([ _.-]?\d\d){0,2}"
)


@lru_cache(4096)
def split_in(name: str) -> tuple[str | None, str]:
    """The split that a name such as `meta_train` or `TestSet` speaks of, and the rest of it."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|^meta|(?=(set|data)$)", r"\g<0> ", name).lower()
    words = re.findall(r"[^\W\d_]+|\d+", spaced)
    splits = {_SPLITS[word] for word in words if word in _SPLITS}
    if len(splits) != 1:
        return None, name
    return splits.pop(), " ".join(word for word in words if word not in _SPLITS)


def split_of_path(path: str) -> str | None:
    """The split that a file's name speaks of, or else the nearest folder above it."""
    parts = reversed(path.rpartition(".")[0].split("/"))
    return next(filter(None, (split_in(part)[0] for part in parts)), None)


def plain_split(name: str) -> str | None:
    """The split of a name that says nothing else."""
    split, rest = split_in(name)
    return split if rest in ("", "meta", "set") else None


def split_name(text: str, place: str) -> str:
    if not (split := plain_split(text)):
        raise InputError(f"{place}: the split '{text}' is none of train, val and test.")
    return split


def is_container(name: str) -> bool:
    return name.lower() in _CONTAINERS


def dataset_name(path: Path) -> str:
    """A last name such as `train` or `labels.csv` gets the nearest folder that says more."""
    if _tells_what(path.name.partition(".")[0]):
        return path.name
    for folder in path.parents:
        if folder == Path.home():  # a report must not give away who made it
            return f"~/{path.name}"
        if folder.name and _tells_what(folder.name):
            return f"{folder.name}/{path.name}"
    return path.name


def _tells_what(name: str) -> bool:
    return not (plain_split(name) or name.lower() in _ANY_DATASET)


def means_unlabelled(name: str) -> bool:
    return name.lower() in _UNLABELLED


def is_batch(name: str) -> bool:
    """Whether a folder's name, such as `part2` or a date, tells when and not what."""
    return bool(_BATCH.fullmatch(name.lower()))


def looks(name: str) -> str:
    """Equal for names that differ only in letter case, spacing, letter width or a last dot."""
    name = re.sub(r"[\uff01-\uff5e]", lambda wide: unicodedata.normalize("NFKC", wide[0]), name)
    name = re.sub(r"(?<=\w)\.\s*$", "", name)
    visible = "".join(c for c in name if unicodedata.category(c) != "Cf").casefold()
    # A gap between digits counts: 1_12 is not 11_2.
    return re.sub(r"[\s_]+", "", re.sub(r"(?<=\d)[\s_]+(?=\d)", "-", visible))


def lookalikes(names: Iterable[str]) -> list[list[str]]:
    """The groups of names that look alike, each with its commonest spelling first."""
    groups = defaultdict(list)
    for name, _ in sorted(Counter(names).items(), key=lambda pair: (-pair[1], len(pair[0]), pair)):
        groups[looks(name)].append(name)
    return [group for group in groups.values() if len(group) > 1]
