"""The one evaluator. Query labels stay on the host, where no part can see them."""

import math

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.data.dataset import Subset, padded
from fsz.data.episodes import Draw, Sampler, Shape
from fsz.engine import ranks
from fsz.engine.bank import Bank, bank_for
from fsz.engine.device import inference, own_randomness, reseed, upload, working_bytes
from fsz.engine.model import Model
from fsz.engine.tally import Tally
from fsz.errors import FszError
from fsz.parts import Episodes

_INDICES_PER_BLOCK = 1 << 17
_ADAPTATION_BYTES_PER_PIXEL = 2048
_SHOTS_BESIDE_FIXED_CLASSES = 1
_TINY = 2.0**-120


class Evaluator:
    """Scores a model on a subset. Keep it to try other episodes without embedding again."""

    def __init__(self, model: Model, subset: Subset, device: torch.device) -> None:
        self.model, self.subset, self.device = model.eval(), subset, device
        self.bank = bank_for(model, subset, device)
        self.batch_limit: int | None = None

    def episodes(self, shape: Shape, count: int, seed: int, stream: int = 0) -> Tally:
        sampler = Sampler(self.subset, shape, seed, stream)
        tally = Tally(self.subset, self.subset)
        # Indices are drawn, and predictions come back from the device, a block at a time.
        block = max(1, _INDICES_PER_BLOCK // (shape.ways * sampler.per_class))
        if self.device.type != "cpu":
            block *= 8
        with progress.track("Evaluating", count) as advance:
            for start in range(0, count, block):
                draw = sampler.draw(start, min(count, start + block))
                rows = ranks.share(len(draw.query))
                own = Draw(*(array[rows] for array in draw))
                outcome = self.predict(own, self.bank, lambda done: advance(done * ranks.size()))
                shares = ranks.from_all([tensor.cpu().numpy() for tensor in outcome])
                tally.add(draw, *(np.concatenate(pieces) for pieces in zip(*shares, strict=True)))
        return tally

    def task(self, support: Subset) -> Tally:
        """One task: every image of `support` teaches, and every image of the subset is a query."""
        tally = Tally(support, self.subset)
        indices, mask = padded(support.counts)
        labels = np.searchsorted(support.class_ids, self.subset.class_ids)[self.subset.labels]
        draw = Draw(
            classes=np.arange(len(indices))[None],
            support=indices[None],
            mask=mask[None],
            query=np.arange(len(self.subset))[None],
            labels=labels[None],
        )
        shown = draw
        if self.model.head.fixed_classes:  # it never looks at them, so spare the embedding
            few = slice(_SHOTS_BESIDE_FIXED_CLASSES)
            shown = draw._replace(support=draw.support[..., few], mask=draw.mask[..., few])
        outcome = self.predict(shown, bank_for(self.model, support, self.device))
        tally.add(draw, *(tensor.cpu().numpy() for tensor in outcome))
        return tally

    def predict(
        self, draw: Draw, support: Bank, advance: progress.Advance = lambda count: None
    ) -> tuple[Tensor, Tensor]:
        """Each query's predicted way and its probability, `[E, Q]`, still on the device."""
        if support is self.bank:
            support.fetch(np.concatenate([draw.support.ravel(), draw.query.ravel()]))
        coarse = support.subset.coarse_ids(self.model.context.coarse)
        ways = torch.empty(draw.query.shape, dtype=torch.int64, device=self.device)
        confidence = torch.empty(draw.query.shape, device=self.device)
        done = 0
        with inference(self.device), own_randomness(self.device):
            reseed(self.device, "evaluation")
            size = self._batch_size(draw)
            while done < len(ways):
                rows = slice(done, done + size)
                try:
                    batch = gather(
                        Draw(*(array[rows] for array in draw)), support, self.bank, coarse
                    )
                    ways[rows], confidence[rows] = self._decide(batch)
                except torch.OutOfMemoryError:
                    if size == 1:
                        raise FszError(
                            "One episode does not fit in the device's memory. Lower --ways, "
                            "--queries or --image-size, or pass --device cpu."
                        ) from None
                    self.batch_limit = size = size // 2
                else:
                    done += len(batch)
                    advance(len(batch))
        return ways, confidence

    def _decide(self, episodes: Episodes) -> tuple[Tensor, Tensor]:
        logits = self.model(episodes)
        expected = (*episodes.query.shape[:2], episodes.mask.shape[1])
        if logits.shape != expected:
            raise FszError(
                f"The logits have the shape {list(logits.shape)}, not [episodes, queries, ways] = "
                f"{list(expected)}. Run `fsz plugin check` on the method."
            )
        return most_probable(logits.float())

    def _batch_size(self, draw: Draw) -> int:
        _, ways, shots = draw.support.shape
        queries, model = draw.query.shape[1], self.model
        if self.bank.embedded:
            each, slots = 4 * math.prod(model.feature_shape), shots
            if model.prototypes:
                mask = torch.ones(1, 1, shots, dtype=torch.bool, device=self.device)
                probe = torch.zeros(1, 1, shots, *model.feature_shape, device=self.device)
                slots = model.prototypes(probe, mask)[1].shape[2]
        else:
            each, slots = math.prod(model.context.image_shape[1:]) * _ADAPTATION_BYTES_PER_PIXEL, 1
        needed = (ways * shots + queries) * each + 16 * queries * ways * slots
        return min(
            max(1, working_bytes(self.device) // needed), self.batch_limit or len(draw.query)
        )


def gather(draw: Draw, support: Bank, query: Bank, coarse: np.ndarray) -> Episodes:
    """`coarse` holds each class's coarse index."""
    return Episodes(
        support=support.gather(draw.support),
        mask=upload(draw.mask, support.device),
        query=query.gather(draw.query),
        coarse=upload(coarse[draw.classes], support.device),
        coarse_count=int(coarse.max()) + 1,
        embedded=support.embedded,
    )


def most_probable(logits: Tensor) -> tuple[Tensor, Tensor]:
    """`[E, Q, W]` to the first best way and its probability, which is NaN if any logit is."""
    # Plain reductions across queries are vectorised on the CPU; argmax and softmax are not.
    logits = logits.mT.contiguous()
    gaps = logits - logits.amax(1, keepdim=True)
    # Only the best ways have a gap of zero, so a tiny offset survives there and names the way.
    ways = torch.arange(logits.shape[1], device=logits.device)[:, None]
    first = gaps.sub_(ways * _TINY).amax(1).div_(-_TINY).long().clamp_(0, len(ways) - 1)
    # Far below the top, exp gives subnormal numbers, which are slow and change nothing.
    return first, gaps.clamp_min_(-40).mul_(math.log2(math.e)).exp2_().sum(1).reciprocal_()
