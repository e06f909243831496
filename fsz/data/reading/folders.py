"""Works out which folders are splits, which are classes, and which lie above or below them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fsz.data.reading import names
from fsz.data.taxonomy import Lineage, Parent, parents_of
from fsz.data.tree import File

Folder = tuple[str, ...]


class Place(NamedTuple):
    """What a folder says of the images directly in it."""

    split: str | None = None
    lineage: tuple[str, ...] = ()
    """The class's ancestors from the top, and then the class. Empty if it gives no class."""
    outside: bool = False
    """It lies beside the split folders, and is none itself."""
    roles: tuple[str, ...] = ()
    """For each part of the folder's path: `{split}`, `{name}` if it is in the lineage, or `*`."""


@dataclass
class _Node:
    images: int = 0
    children: dict[str, "_Node"] = field(default_factory=dict)

    def at(self, path: Folder) -> "_Node":
        node = self
        for name in path:
            node = node.children.setdefault(name, _Node())
        return node

    @property
    def total(self) -> int:
        return self.images + sum(child.total for child in self.children.values())

    def walk(self, path: Folder = ()) -> Iterator[tuple[Folder, "_Node"]]:
        yield path, self
        for name, child in self.children.items():
            yield from child.walk((*path, name))


def _tree(counts: dict[Folder, int]) -> _Node:
    root = _Node()
    for folder, count in counts.items():
        root.at(folder).images += count
    return root


class Layout:
    """What the folders say of each image."""

    def __init__(self, images: list[File]) -> None:
        self.places = _places_of(Counter(file.parts[:-1] for file in images))
        self.lineages = {p.lineage for p in self.places.values() if p.lineage and not p.outside}

    def place(self, file: File) -> Place:
        return self.places.get(file.parts[:-1], Place())

    def lineage(self, file: File) -> tuple[str, ...]:
        """Empty if the folders give it no class."""
        place = self.place(file)
        return () if place.outside else place.lineage

    def class_folders(self) -> set[Folder]:
        return {
            folder[: 1 + max(at for at, role in enumerate(place.roles) if role == "{name}")]
            for folder, place in self.places.items()
            if place.lineage
        }

    def ancestry(self) -> dict[Lineage, Parent]:
        if all(len(lineage) == 1 for lineage in self.lineages):
            return dict.fromkeys(self.lineages, Parent())
        # A class at the top, among others that lie deeper, is a coarse class of its own.
        above = {lineage: lineage[:-1] or lineage for lineage in self.lineages}
        parents = parents_of(above.values())
        return {lineage: parents[path] for lineage, path in above.items()}

    def in_words(self) -> str:
        """The commonest form, such as `split/coarse/class`."""
        forms = Counter(p.roles for p in self.places.values() if p.lineage and not p.outside)
        words, remaining = [], ["coarse", "class"]
        for role in reversed(forms.most_common(1)[0][0]):
            if role == "{name}":
                words.append(remaining.pop() if remaining else "group")
            elif role == "{split}":
                words.append("split")
        return "/".join([*reversed(words), "image"])


def _places_of(counts: dict[Folder, int]) -> dict[Folder, Place]:
    """`counts` has the number of images directly in each folder."""
    places = dict(_without_splits(_tree(counts), (), Place()))
    inside = {folder: place for folder, place in places.items() if not place.outside}
    inside = _without_shared_names(inside)

    by_lineage: Counter[Folder] = Counter()
    for folder, place in inside.items():
        by_lineage[place.lineage] += counts[folder]
    classes = dict(_classes(_tree(by_lineage), ()))
    for folder, place in inside.items():
        depth = len(classes.get(place.lineage, ()))
        places[folder] = _keeping(place, range(depth))
    return _with_moved_classes(_without_unlabelled(places))


def _without_splits(node: _Node, folder: Folder, place: Place) -> Iterator[tuple[Folder, Place]]:
    """Each folder with images, and its path without the splits and the mere containers."""
    if node.images:
        yield folder, place
    splits = {} if place.split else _split_folders(node, is_top=not place.lineage)
    for name, child in node.children.items():
        only_child = len(node.children) == 1 and not node.images
        repeats_split = place.split and names.split_in(name)[0] == place.split
        wraps = not place.lineage and not place.split and child.children and _is_wrapper(child)
        if name in splits:
            below = place._replace(split=splits[name], roles=(*place.roles, "{split}"))
        elif only_child and (repeats_split or wraps or names.is_container(name)):
            below = place._replace(roles=(*place.roles, "*"))
        else:
            lineage, roles = (*place.lineage, name), (*place.roles, "{name}")
            below = Place(place.split, lineage, place.outside or bool(splits), roles)
        yield from _without_splits(child, (*folder, name), below)


def _is_wrapper(node: _Node) -> bool:
    """A lone folder is a class only if its images mostly lie directly in it."""
    return node.images < node.total / 2


def _split_folders(node: _Node, is_top: bool) -> dict[str, str]:
    """The split of each child that is one."""
    found = {name: names.split_in(name) for name in node.children}
    named = {name: (split, rest) for name, (split, rest) in found.items() if split}
    # `bullet_train` and `test_tube` are classes, but `seg_train` and `seg_test` are not.
    rests = Counter(rest for _, rest in named.values())
    splits = {
        name: split
        for name, (split, rest) in named.items()
        if names.plain_split(name) or rests[rest] > 1 or node.children[name].children
    }
    held = sum(node.children[name].total for name in splits)
    if len(set(splits.values())) > 1:
        most_folders = 2 * len(splits) >= len(node.children)
        return splits if most_folders or 2 * held > node.total else {}
    # One alone may be a class or a coarse class: trains, say. Not if it alone has the classes.
    with_folders = [name for name, child in node.children.items() if child.children]
    if is_top and with_folders == list(splits) and 2 * held > node.total:
        return {name: split for name, split in splits.items() if names.plain_split(name)}
    return {}


def _without_shared_names(places: dict[Folder, Place]) -> dict[Folder, Place]:
    """A first or last folder that all paths share, such as `raw` in `CLASS/raw`, says nothing."""
    if any(place.split and place.roles.index("{split}") > 0 for place in places.values()):
        places = {folder: _with_lone_split(folder, place) for folder, place in places.items()}
    for end in (0, -1):
        while True:
            lineages = [place.lineage for place in places.values() if place.lineage]
            if len({path[end] for path in lineages}) != 1 or min(map(len, lineages)) < 2:
                break
            if end == 0 and any(map(_starts_below_its_split, places.values())):
                break  # the one coarse class
            places = {
                folder: _keeping(place, range(1 + end, len(place.lineage) + end))
                for folder, place in places.items()
            }
    return places


def _starts_below_its_split(place: Place) -> bool:
    telling = [role for role in place.roles if role != "*"]
    return telling[:2] == ["{split}", "{name}"]


def _with_lone_split(folder: Folder, place: Place) -> Place:
    """Where other classes have `CLASS/train` and `CLASS/test`, one may have only the first."""
    if place.split or len(place.lineage) < 2 or not names.plain_split(folder[-1]):
        return place
    roles = (*place.roles[:-1], "{split}")
    return Place(names.plain_split(folder[-1]), place.lineage[:-1], roles=roles)


def _keeping(place: Place, kept: range) -> Place:
    """With only these places of its lineage."""
    positions = [at for at, role in enumerate(place.roles) if role == "{name}"]
    dropped = {at for number, at in enumerate(positions) if number not in kept}
    roles = tuple("*" if at in dropped else role for at, role in enumerate(place.roles))
    return place._replace(lineage=place.lineage[kept.start : max(0, kept.stop)], roles=roles)


def _classes(node: _Node, path: Folder) -> Iterator[tuple[Folder, Folder]]:
    """Each path below `node` that has a class, and the path of that class."""
    children = node.children.values()
    has_leaves = any(not child.children for child in children)
    has_parents = any(not child.images and not _holds_batches(child) for child in children)
    for name, child in node.children.items():
        own = (*path, name)
        # Images beside sub-folders are the class's own, unless they are a few strays among classes.
        in_each_folder = (child.total - child.images) / max(1, len(child.children))
        has_own = child.images and (
            2 * child.images >= in_each_folder or (has_leaves and not has_parents)
        )
        if has_own or (has_leaves and _holds_batches(child)):
            yield from ((below, own) for below, _ in child.walk(own))
        else:
            yield from _classes(child, own)


def _holds_batches(node: _Node) -> bool:
    return all(names.is_batch(name) or names.is_container(name) for name in node.children)


def _without_unlabelled(places: dict[Folder, Place]) -> dict[Folder, Place]:
    """`test/unknown` is no class, if it is all that its split has."""
    classes = defaultdict(set)
    for place in places.values():
        if place.lineage and not place.outside:
            classes[place.split].add(place.lineage)
    unlabelled = {
        split
        for split, found in classes.items()
        if split and len(found) == 1 and names.means_unlabelled(min(found)[-1])
    }
    return {
        folder: _keeping(place, range(0)) if place.split in unlabelled else place
        for folder, place in places.items()
    }


def _with_moved_classes(places: dict[Folder, Place]) -> dict[Folder, Place]:
    """Where the splits share their classes, one of them may file a class under another parent."""
    splits = defaultdict(set)
    for place in places.values():
        if place.lineage and place.split and not place.outside:
            splits[place.lineage].add(place.split)
    if all(len(found) == 1 for found in splits.values()):
        return places
    namesakes = defaultdict(list)
    for lineage in sorted(splits, key=lambda lineage: ("train" not in splits[lineage], lineage)):
        namesakes[lineage[-1]].append(lineage)
    moved: dict[Folder, Folder] = {}
    for lineages in namesakes.values():
        in_splits = [split for lineage in lineages for split in splits[lineage]]
        if len(set(in_splits)) == len(in_splits):  # no split has two of that name
            moved |= dict.fromkeys(lineages, lineages[0])
    return {
        folder: place._replace(lineage=moved.get(place.lineage, place.lineage))
        for folder, place in places.items()
    }
