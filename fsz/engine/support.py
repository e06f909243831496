"""One fixed, uneven support set, ready to score any number of queries."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from fsz.data.dataset import coarse_ids, padded
from fsz.engine.device import inference, upload
from fsz.engine.model import Model
from fsz.errors import InputError
from fsz.parts import Episodes

LARGEST_PADDED_BYTES = 16 << 30


class SupportSet:
    def __init__(
        self, model: Model, rows: Tensor, ways: np.ndarray, coarse: list[str | None]
    ) -> None:
        """`rows` are features, or images if the model adapts its backbone; `ways` their classes."""
        counts, device = np.bincount(ways), rows.device
        if len(counts) * int(counts.max()) * rows[0].nbytes > LARGEST_PADDED_BYTES:
            raise InputError(
                f"{len(counts):,} classes, of which the largest has {counts.max():,} images, take "
                f"more than {LARGEST_PADDED_BYTES >> 30} GiB. Use fewer images of the largest ones."
            )
        places, mask = padded(counts)
        ids = coarse_ids(coarse, model.context.coarse)
        self.model = model
        self.episode = Episodes(
            support=rows[upload(np.argsort(ways, kind="stable")[places], device)][None],
            mask=upload(mask[None], device),
            query=rows[None, :0],
            coarse=upload(ids[None], device),
            coarse_count=int(ids.max()) + 1,
            embedded=model.embeds_once,
        )
        with inference(device):
            self.task = None if model.adapter else model.prepare(self.episode)

    def logits(self, queries: Tensor) -> Tensor:
        """Rows like the support set's to `[Q, W]`."""
        if self.task:
            return self.model.score_in_chunks(queries[None], self.task)[0]
        return self.model(replace(self.episode, query=queries[None]))[0]
