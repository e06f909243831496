"""The one way from indices to the episodes that a model takes."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fsz.data.dataset import padded
from fsz.data.protocol import Draw
from fsz.data.taxonomy import Taxonomy
from fsz.evaluate.bank import Bank
from fsz.model.limits import too_costly
from fsz.model.model import Model
from fsz.model.parts import Episodes, Tree
from fsz.model.shots import Shots
from fsz.runtime.device import upload

_FEW_PLACES, _MANY_PLACES = 256, 1 << 16
_LARGEST_PADDED_BYTES, _LARGEST_WASTED_BYTES = 16 << 30, 1 << 30


class Classes:
    """What a model is told of each class, besides its shots."""

    def __init__(
        self, model: Model, taxonomy: Taxonomy, names: Tensor | None, device: torch.device
    ) -> None:
        self.names, self.device = names, device
        self.coarse = taxonomy.coarse_ids(model.context.coarse)
        ancestors = taxonomy.ancestors_by_coarse(model.context.coarse)
        self.tree = Tree(upload(ancestors, device), len(taxonomy.nodes))

    def episodes(
        self, ways: np.ndarray, support: Tensor, mask: np.ndarray, query: Tensor, embedded: bool
    ) -> Episodes:
        """`ways` `[E, W]` are indices of the classes."""
        return Episodes(
            support=support,
            mask=upload(mask, self.device),
            query=query,
            coarse=upload(self.coarse[ways], self.device),
            coarse_count=len(self.tree.ancestors),
            embedded=embedded,
            names=None if self.names is None else self.names[upload(ways, self.device)],
            tree=self.tree,
        )


def episodes_of(model: Model, draw: Draw, support: Bank, query: Bank, classes: Classes) -> Episodes:
    queries = query.gather(draw.query)
    if len(draw.mask) == 1 and draw.mask.size > _FEW_PLACES and not draw.mask.all():
        rows, ways = support.gather(draw.support[draw.mask]), draw.mask[0].nonzero()[0]
        return replace(one_episode(model, rows, ways, classes, draw.classes[0]), query=queries)
    shots = support.gather(draw.support)
    return classes.episodes(draw.classes, shots, draw.mask, queries, support.embedded)


def one_episode(
    model: Model, rows: Tensor, ways: np.ndarray, classes: Classes, chosen: np.ndarray | None = None
) -> Episodes:
    """With no queries. `ways` are each row's place among the classes, or among the `chosen`."""
    chosen = np.arange(len(classes.coarse)) if chosen is None else chosen
    counts = np.bincount(ways[:0] if model.head.fixed_classes else ways, minlength=len(chosen))
    places = len(counts) * int(counts.max())
    unpadded = model.takes_rows and places > (_MANY_PLACES if places == len(rows) else _FEW_PLACES)
    if not unpadded:
        _require_room(counts, rows[:1].nbytes)
    order, mask = padded(counts * (not unpadded))
    support = rows[upload(np.argsort(ways, kind="stable")[order], rows.device)]
    episode = classes.episodes(
        chosen[None], support[None], mask[None], rows[None, :0], model.embeds_once
    )
    if not unpadded:
        return episode
    real = rows.new_ones(1, len(rows), 1)
    return replace(
        episode, rows=Shots(rows[None], upload(ways, rows.device)[None], real, len(counts))
    )


def _require_room(counts: np.ndarray, row_bytes: int) -> None:
    size, needed = len(counts) * int(counts.max()) * row_bytes, int(counts.sum()) * row_bytes
    if size > _LARGEST_PADDED_BYTES or size - needed > max(_LARGEST_WASTED_BYTES, needed):
        raise too_costly(
            f"This method pads each of {len(counts):,} classes to the {counts.max():,} images of "
            f"the largest, which would take {size / 2**30:,.1f} GiB."
        )
