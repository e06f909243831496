"""One fixed, uneven support set, ready to score any number of queries."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from fsz.data.dataset import coarse_ids, padded
from fsz.data.protocol import Draw
from fsz.errors import InputError
from fsz.evaluate.bank import Bank, episodes_of
from fsz.evaluate.decision import require_finite
from fsz.model.model import Model
from fsz.runtime.device import inference, seeded

LARGEST_PADDED_BYTES = 16 << 30


class SupportSet:
    def __init__(
        self, model: Model, rows: Tensor, ways: np.ndarray, coarse: list[str | None]
    ) -> None:
        """`rows` are features, or images if the model adapts its backbone; `ways` their classes."""
        counts = np.bincount(ways)
        if len(counts) * int(counts.max()) * rows[0].nbytes > LARGEST_PADDED_BYTES:
            raise InputError(
                f"{len(counts):,} classes, of which the largest has {counts.max():,} images, take "
                f"more than {LARGEST_PADDED_BYTES >> 30} GiB. Use fewer images of the largest ones."
            )
        places, mask = padded(counts)
        no_queries = np.zeros((1, 0), np.int64)
        draw = Draw(
            classes=np.arange(len(counts))[None],
            support=np.argsort(ways, kind="stable")[places][None],
            mask=mask[None],
            query=no_queries,
            labels=no_queries,
        )
        bank = Bank(rows, rows.device, embedded=model.embeds_once)
        self.model = model
        self.episode = episodes_of(draw, bank, bank, coarse_ids(coarse, model.context.coarse))
        with inference(rows.device), seeded(rows.device, "evaluation"):
            self.task = None if model.adapter else model.prepare(self.episode)

    def logits(self, queries: Tensor) -> Tensor:
        """Rows like the support set's to `[Q, W]`, on the CPU."""
        with inference(queries.device), seeded(queries.device, "evaluation"):
            if self.task:
                logits = self.model.score_in_chunks(queries[None], self.task)[0].cpu()
            else:
                logits = self.model(replace(self.episode, query=queries[None]))[0].cpu()
        require_finite(logits.amax(1).numpy())
        return logits
