"""The one evaluator. Query labels stay on the host, where no part can see them."""

import math

import numpy as np
import torch
from torch import Tensor

from fsz import progress
from fsz.data.dataset import Subset
from fsz.data.protocol import Draw, Tasks
from fsz.errors import FszError
from fsz.evaluate.bank import Bank, bank_for
from fsz.evaluate.decision import most_probable
from fsz.evaluate.gathering import Classes, episodes_of
from fsz.evaluate.kept_banks import KeptBanks
from fsz.evaluate.names import name_features
from fsz.evaluate.scores import Scores
from fsz.model.model import Model
from fsz.model.parts import Episodes
from fsz.runtime import ranks
from fsz.runtime.device import inference, seeded
from fsz.runtime.memory import Portions, working_bytes

_INDICES_PER_BLOCK = 1 << 17
_ADAPTATION_BYTES_PER_PIXEL = 2048


class Evaluator:
    """Scores a model on tasks. Keep it to try other tasks without embedding again."""

    def __init__(self, model: Model, device: torch.device, kept: KeptBanks | None = None) -> None:
        self.model, self.device, self.kept = model.eval(), device, kept
        self.banks: dict[tuple[int, str], Bank] = {}
        self.names: dict[tuple[str, ...], Tensor | None] = {}
        self.portions = Portions(
            "One episode does not fit in the device's memory. Lower --ways, --shots, --queries or "
            "--image-size."
        )

    def bank(self, subset: Subset) -> Bank:
        store = subset.dataset.store
        key = id(store), subset.digest
        if key not in self.banks:
            if self.kept and self.model.embeds_once:
                self.banks[key] = self.kept.features(self.model, subset, self.device)
            else:
                self.banks[key] = bank_for(self.model, store, subset.rows, self.device)
        return self.banks[key]

    def _names(self, subset: Subset) -> Tensor | None:
        phrases = tuple(subset.phrases) if self.model.uses_names else ()
        if phrases not in self.names:
            self.names[phrases] = name_features(self.model, phrases, self.device)
        return self.names[phrases]

    def score(self, tasks: Tasks) -> Scores:
        scores = Scores(tasks.support, tasks.query)
        # Indices are drawn, and predictions come back from the device, a block at a time.
        block = max(1, _INDICES_PER_BLOCK // tasks.images_per_task)
        if self.device.type != "cpu":
            block *= 8
        if tasks.varies:
            block = 1
        with progress.track("Evaluating", tasks.count) as advance:
            for start in range(0, tasks.count, block):
                draw = tasks.draw(start, min(tasks.count, start + block))
                own = draw.take(ranks.share(len(draw.query)))
                answers = self.predict(tasks, own, lambda n: advance(n * ranks.size()))
                scores.add(draw, *map(_from_all, answers))
        return scores

    def predict(
        self, tasks: Tasks, draw: Draw, advance: progress.Advance = lambda count: None
    ) -> list[Tensor]:
        """Each query's predicted way and its probability, and its strangeness if the tasks have
        unknowns. All are `[E, Q]`, and still on the device."""
        head = self.model.head
        if head.fixed_classes or not (head.reads_shots or self.model.adapter):  # spare embedding
            draw = draw._replace(support=draw.support[..., :1], mask=draw.mask[..., :1])
        support, query = self.bank(tasks.support), self.bank(tasks.query)
        if support is query:
            support.fetch(np.concatenate([draw.support.ravel(), draw.query.ravel()]))
        names = self._names(tasks.support)
        classes = Classes(self.model, tasks.support.taxonomy, names, self.device)
        kinds = [torch.int64, torch.float32] + [torch.float32] * tasks.has_unknowns
        answers = [torch.empty(draw.query.shape, dtype=kind, device=self.device) for kind in kinds]

        def decide(rows: slice) -> list[Tensor]:
            logits = self._logits(episodes_of(self.model, draw.take(rows), support, query, classes))
            strangeness = [tasks.strangeness(logits)] if tasks.has_unknowns else []
            return [*most_probable(logits), *strangeness]

        count = len(draw.query)
        with inference(self.device), seeded(self.device, "evaluation"):
            for rows, decided in self.portions.of(count, self._batch_size(draw), decide):
                for answer, part in zip(answers, decided, strict=True):
                    answer[rows] = part
                advance(rows.stop - rows.start)
        return answers

    def _logits(self, episodes: Episodes) -> Tensor:
        logits = self.model(episodes)
        expected = (*episodes.query.shape[:2], episodes.mask.shape[1])
        if logits.shape != expected:
            raise FszError(
                f"The logits have the shape {list(logits.shape)}, not [episodes, queries, ways] = "
                f"{list(expected)}. Run `fsz plugin check` on the method."
            )
        return logits.float()

    def _batch_size(self, draw: Draw) -> int:
        _, ways, shots = draw.support.shape
        queries, model = draw.query.shape[1], self.model
        if model.embeds_once:
            image_bytes, slots = 4 * math.prod(model.feature_shape), self._slots(shots)
        else:
            pixels = math.prod(model.context.image_shape[1:])
            image_bytes, slots = pixels * _ADAPTATION_BYTES_PER_PIXEL, 1
        needed = (ways * shots + queries) * image_bytes + 16 * queries * ways * slots
        return max(1, working_bytes(self.device) // needed)

    def _slots(self, shots: int) -> int:
        """How many the prototype builder makes of so many shots."""
        if self.model.prototypes is None or not shots:
            return max(1, shots)
        mask = torch.ones(1, 1, shots, dtype=torch.bool, device=self.device)
        probe = torch.zeros(1, 1, shots, *self.model.feature_shape, device=self.device)
        return self.model.prototypes(probe, mask)[1].shape[2]


def _from_all(share: Tensor) -> np.ndarray:
    return np.concatenate(ranks.from_all(share.cpu().numpy()))
