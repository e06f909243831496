"""One fixed, uneven support set, ready to score any number of queries."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fsz.data.taxonomy import Taxonomy
from fsz.evaluate.decision import require_finite
from fsz.evaluate.gathering import Classes, one_episode
from fsz.evaluate.novelty import Signs, distances, positions
from fsz.model.model import Model
from fsz.runtime.device import inference, seeded, upload

_DISTANCES_PER_BLOCK = 1 << 23
_MOST_LANDMARKS = 1 << 16
_LARGEST_COPIED_BYTES = 128 << 20
_ROWS_AT_ONCE = 4096


class SupportSet:
    def __init__(
        self,
        model: Model,
        rows: Tensor,
        ways: np.ndarray,
        taxonomy: Taxonomy,
        names: Tensor | None = None,
        weights: dict[str, Tensor] | None = None,
        real: np.ndarray | None = None,
    ) -> None:
        """`rows` are features, or images if the model adapts its backbone; `ways` their classes.

        `names` go by class. `weights` are the head's for this set, if they were kept. Rows that
        are not `real` count as padding.
        """
        self.model, self.rows, self.ways = model, rows, ways
        self.taxonomy, self.names, self.classes = taxonomy, names, len(taxonomy.parents)
        self.episode = one_episode(model, rows, ways, Classes(model, taxonomy, names, rows.device))
        self.real = np.ones(len(rows), bool) if real is None else real
        if real is not None and self.episode.rows:
            flags = upload(real[None, :, None], rows.device).to(rows.dtype)
            self.episode = replace(self.episode, rows=replace(self.episode.rows, real=flags))
        with inference(rows.device), seeded(rows.device, "evaluation"):
            self.task = None if model.adapter else model.prepare(self.episode, weights)
            if self.task and not model.transductive:  # the parts' work on the shots is done now
                model.score(rows.new_zeros(1, 1, *rows.shape[1:]), self.task)

    def only(self, kept: np.ndarray) -> Self:
        """With the rows where `kept` is true. A class that has none left goes."""
        classes, ways = np.unique(self.ways[kept], return_inverse=True)
        large = self.episode.rows and self.rows.nbytes > _LARGEST_COPIED_BYTES
        if large and len(classes) == self.classes:
            return type(self)(
                self.model, self.rows, self.ways, self.taxonomy, self.names, real=kept
            )
        if self.model.head.fixed_classes:
            classes, ways = np.arange(self.classes), self.ways[kept]
        names = None if self.names is None else self.names[upload(classes, self.rows.device)]
        taxonomy = Taxonomy([self.taxonomy.parents[way] for way in classes])
        return type(self)(self.model, self.rows_at(np.flatnonzero(kept)), ways, taxonomy, names)

    def rows_at(self, places: np.ndarray) -> Tensor:
        return self.rows[upload(places, self.rows.device)]

    def logits(self, queries: Tensor) -> Tensor:
        """Rows like the support set's to `[Q, W]`, on the CPU."""
        with inference(queries.device), seeded(queries.device, "evaluation"):
            if self.task:
                logits = self.model.score_in_chunks(queries[None], self.task)[0].cpu()
            else:
                logits = self.model(replace(self.episode, query=queries[None]))[0].cpu()
        require_finite(logits.amax(1).numpy())
        return logits

    def signs(self, queries: Tensor) -> Signs:
        """What novelty is made of, on the CPU."""
        with inference(queries.device):
            widest = max(len(self.positions), self.classes)
            chunks = queries.split(max(1, _DISTANCES_PER_BLOCK // widest))
            each = zip(*map(self.signs_at_once, chunks), strict=True)
            return Signs(*(torch.cat(pieces).cpu() for pieces in each))

    def signs_at_once(self, queries: Tensor) -> Signs:
        distance = distances(positions(self.model, queries), self.positions).amin(1)
        if self.task is None:
            return Signs(distance, torch.zeros_like(distance))
        return Signs(distance, self.model.familiarity(queries[None], self.task)[0])

    @cached_property
    def positions(self) -> Tensor:
        """Of all rows, or in a very large set of the first ones of each class."""
        places = np.flatnonzero(self.real)
        if len(places) > _MOST_LANDMARKS:
            places = places[np.argsort(self.ways[places], kind="stable")]
            ranks = np.arange(len(places)) - np.searchsorted(self.ways[places], self.ways[places])
            places = places[ranks < max(1, _MOST_LANDMARKS // self.classes)]
        with inference(self.rows.device):
            length = positions(self.model, self.rows[:1]).shape[1]
            table = self.rows.new_empty(len(places), length)
            for start in range(0, len(places), _ROWS_AT_ONCE):
                part = slice(start, start + _ROWS_AT_ONCE)
                table[part] = positions(self.model, self.rows_at(places[part]))
        return table
