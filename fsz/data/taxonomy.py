"""The tree above some classes. It may have any depth, and a different one on each branch."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fsz.data.reading.names import looks

Lineage = tuple[str, ...]
"""Names from the top of the tree down."""


class Parent(NamedTuple):
    coarse: str | None = None
    above: Lineage = ()

    @property
    def lineage(self) -> Lineage:
        """It ends with the coarse class, whose name may repeat those above it."""
        if self.coarse is None:
            return ()
        return (*self.above, self.coarse.removeprefix("/".join((*self.above, ""))))


def parents_of(lineages: Iterable[Lineage]) -> dict[Lineage, Parent]:
    """A name that ends several lineages tells no coarse class, so those go by their whole path."""
    distinct = set(lineages)
    uses = Counter(lineage[-1] for lineage in distinct if lineage)
    return {(): Parent()} | {
        lineage: Parent(lineage[-1] if uses[lineage[-1]] == 1 else "/".join(lineage), lineage[:-1])
        for lineage in distinct - {()}
    }


class Taxonomy:
    """A *node* is an ancestor of some class, and *level* 0 is the top."""

    def __init__(self, parents: Sequence[Parent]) -> None:
        """`parents` has one for each class."""
        self.parents = parents
        self.coarse = [parent.coarse for parent in parents]
        lineages = {parent: parent.lineage for parent in dict.fromkeys(parents)}
        self.depth = max(map(len, lineages.values()), default=0)
        numbers: dict[Lineage, int] = {}
        rows = {
            parent: [numbers.setdefault(path[: at + 1], len(numbers)) for at in range(len(path))]
            + [-1] * (self.depth - len(path))
            for parent, path in lineages.items()
        }
        self.nodes = list(numbers)
        self.ancestors = np.array([rows[parent] for parent in parents], np.int64)
        """`[classes, depth]`: places in `nodes`, and -1 below the class's parent."""
        self._coarse_ids: dict[tuple[str, ...], np.ndarray] = {}

    def coarse_ids(self, known: tuple[str, ...]) -> np.ndarray:
        """Each class's parent's index in `known`. Parents that are not there get later indices."""
        if known not in self._coarse_ids:
            ids: dict[str | None, int] = {name: place for place, name in enumerate(known)}
            names = as_spelt_in(known, self.coarse)
            self._coarse_ids[known] = np.array([ids.setdefault(n, len(ids)) for n in names], "i8")
        return self._coarse_ids[known]

    def ancestors_by_coarse(self, known: tuple[str, ...]) -> np.ndarray:
        """`ancestors`, with a row for each index that `coarse_ids` may give."""
        ids = self.coarse_ids(known)
        table = np.full((ids.max() + 1, self.depth), -1)
        table[ids] = self.ancestors
        return table

    @cached_property
    def depths(self) -> np.ndarray:
        """How many ancestors each class has."""
        return (self.ancestors >= 0).sum(1)

    def shared(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """How many ancestors each pair of classes has in common."""
        own = self.ancestors[first]
        return ((own == self.ancestors[second]) & (own >= 0)).sum(1)

    @property
    def above(self) -> dict[str, Lineage]:
        """The ancestors of each coarse class that has some."""
        return {coarse: above for coarse, above in self.parents if coarse and above}


def with_ancestors(coarse: Iterable[str | None], above: Mapping[str, Lineage]) -> list[Parent]:
    """Undoes `Taxonomy.coarse` and `Taxonomy.above`."""
    return [Parent(name, above.get(name or "", ())) for name in coarse]


def reconciled(parents: Iterable[Parent]) -> dict[Parent, Parent]:
    """For parents from several sources, so that names and lineages go one to one.

    One without ancestors takes those of its only namesake.
    """
    distinct = sorted(set(parents), key=lambda parent: len(parent.coarse or ""))
    namesakes = defaultdict(list)
    for parent in (parent for parent in distinct if parent.above):
        namesakes[parent.coarse].append(parent)

    def settled(parent: Parent) -> Parent:
        others = namesakes[parent.coarse]
        if len(others) > 1 and parent.above:
            return Parent("/".join(parent.lineage), parent.above)
        return others[0] if len(others) == 1 else parent

    longest = {each.lineage: each for each in map(settled, distinct)}
    return {parent: longest[settled(parent).lineage] for parent in distinct}


def as_spelt_in(known: tuple[str, ...], names: Sequence[str | None]) -> list[str | None]:
    """A name that differs from a known one only in letter case or spacing becomes that one."""
    new = set(names).difference(known, [None])
    usual = {looks(name): name for name in known} if new else {}
    respelt = {name: usual.get(looks(name), name) for name in new if name and usual}
    return [respelt.get(name, name) if name else name for name in names]
