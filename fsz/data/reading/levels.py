"""Finds a table's levels above the classes, and reads each row's ancestors from them."""

import re
from collections.abc import Callable, Mapping, Sequence

from fsz.data.reading.names import looks
from fsz.data.taxonomy import Lineage, Parent, parents_of

_RANKS = re.compile(r"(sub|super)?(kingdom|phylum|order|family|tribe|genus)|(level|lvl|tier)\d+")
_GROUPINGS = re.compile(
    r"(sub|super|main|master|top|parent)?(group|category|kind|type|department|section|division)"
    r"(name|\d+)?|above|grandparent|toplevel"
)
_CHILDREN_A_SLIP = 20
_PATH = re.compile(r"\s*[/>]\s*")


def level_columns(
    columns: Mapping[int, tuple[str, Callable[[], list[str]]]],
    labels: list[str],
    coarse: list[str] | None,
) -> list[int]:
    """From the top, those whose title suits a level, and that each group the level below.

    `columns` have a title in plain letters, and a function that gives their texts.
    """
    titles = {at: title for at, (title, _) in columns.items()}
    free = {
        at: [looks(text) for text in texts()]
        for at, (title, texts) in columns.items()
        if _RANKS.fullmatch(title) or _GROUPINGS.fullmatch(title)
    }
    below = labels if coarse is None else _filled(coarse, labels)
    found: list[int] = []
    while fitting := [at for at, texts in free.items() if _divides(texts, below)]:
        # In an uneven tree, the lower level is the one with more empty cells.
        found.insert(0, max(fitting, key=lambda at: (free[at].count(""), len(set(free[at])))))
        below = _filled(free.pop(found[0]), below)
    # One column such as `group` may say anything of a class.
    is_doubtful = coarse is None and len(found) == 1 and not _RANKS.fullmatch(titles[found[0]])
    return [] if is_doubtful else found


def _filled(texts: list[str], below: list[str]) -> list[str]:
    return [text or f"\0{other}" for text, other in zip(texts, below, strict=True)]


def _divides(parents: list[str], children: list[str]) -> bool:
    """Gaps and a few slips must not cost every class the level. A later check names a slip."""
    pairs = {(parent, child) for parent, child in zip(parents, children, strict=True) if parent}
    above, below = len({parent for parent, _ in pairs}), len({child for _, child in pairs})
    slips = len(pairs) - below
    few = slips <= max(1, below // _CHILDREN_A_SLIP) and 2 * slips <= below
    return few and len(set(parents)) > 1 and 0 < above - slips < len(set(children))


def parents_in(above: Sequence[list[str]], coarse: list[str], labels: list[str]) -> list[Parent]:
    """For each row. An empty cell is a level that its branch lacks, unless a classmate has it."""
    if not above and (paths := _paths_in(coarse)):
        return [Parent("/".join(paths[t]), paths[t][:-1]) if t else Parent() for t in coarse]
    rows = zip(*map(_spelt_alike, above), coarse, strict=True)
    lineages = _completed([tuple(filter(None, row)) for row in rows], labels)
    parents = parents_of(lineages)
    return [parents[lineage] for lineage in lineages]


def _completed(lineages: list[Lineage], labels: list[str]) -> list[Lineage]:
    rows = list(zip(labels, lineages, strict=True))
    longest = dict(sorted(dict.fromkeys(rows), key=lambda row: len(row[1])))
    return [longest[label] if set(own) < set(longest[label]) else own for label, own in rows]


def _spelt_alike(texts: list[str]) -> list[str]:
    usual: dict[str, str] = {}
    spellings = {text: usual.setdefault(looks(text), text) for text in dict.fromkeys(texts)}
    return [spellings[text] for text in texts]


def _paths_in(texts: list[str]) -> dict[str, Lineage]:
    """Empty unless some start alike, as `fruit/apple` and `fruit > pear` do."""
    paths = {text: tuple(filter(None, _PATH.split(text))) for text in set(texts) if text}
    tops = [path[0] for path in set(paths.values()) if path]
    return paths if all(paths.values()) and len(set(tops)) < len(tops) else {}
