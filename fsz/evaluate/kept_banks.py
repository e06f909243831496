"""Features that outlive their model, for the next one that has the same backbone."""

import torch

from fsz.data.dataset import Subset
from fsz.evaluate.bank import FeatureBank
from fsz.evaluate.embedding import Embedder
from fsz.evaluate.feature_file import cached_features
from fsz.model.model import Model


class KeptBanks:
    """The trials of a search mostly differ in their heads, and then embed nothing again."""

    def __init__(self) -> None:
        self.used: dict[object, FeatureBank] = {}
        self.earlier: dict[object, FeatureBank] = {}

    def next_trial(self) -> None:
        """Forget those that the last trial did not use, so that memory does not grow."""
        self.earlier, self.used = self.used, {}

    def features(self, model: Model, subset: Subset, device: torch.device) -> FeatureBank:
        store = subset.dataset.store
        backbone = cached_features(model, model.needs_maps, model.settings.precision)
        key = backbone, id(store), subset.digest
        bank = backbone and (self.used.get(key) or self.earlier.get(key))
        if not bank:
            bank = FeatureBank(model, store, subset.rows, device)
        elif bank.embedder.model is not model:  # whose weights a later stage may have changed
            bank.embedder = Embedder(model, device)
        self.used[key] = bank
        return bank
