"""What parts compute from the training classes' features, with no gradient."""

import numpy as np
import torch

from fsz.data.dataset import Subset
from fsz.evaluate.bank import FeatureBank
from fsz.evaluate.gathering import Classes
from fsz.evaluate.kept_banks import KeptBanks
from fsz.model.model import Model
from fsz.model.parts import Transform
from fsz.plan.plan import Plan
from fsz.runtime.device import inference, seeded

_IMAGES = 20_000
_IMAGES_TO_STUDY = 10_000


def _bank(model: Model, subset: Subset, plan: Plan, kept: KeptBanks | None) -> FeatureBank:
    if kept:
        return kept.features(model, subset, plan.device)
    return FeatureBank(model, subset.dataset.store, subset.rows, plan.device)


def fit_transforms(model: Model, plan: Plan, kept: KeptBanks | None) -> set[str]:
    """Returns names for what was fitted, like those of weights."""
    kinds = (type(transform) for transform in model.transforms.values())
    overrides_fit = any(getattr(kind, "fit", None) is not Transform.fit for kind in kinds)
    if not (model.declaring("fitted") or (plan.learns and overrides_fit)):
        return set()
    subset, fitted = plan.division.train, set()
    spread = np.linspace(0, len(subset), min(len(subset), _IMAGES), endpoint=False)
    features = _bank(model, subset, plan, kept).gather(spread.astype(np.int64))
    if model.needs_maps:
        features = model.backbone.pool(features)
    with torch.no_grad(), seeded(plan.device, plan.options.train_seed, "fit"):
        for name, transform in model.parts().items():
            if name.startswith("transforms."):
                transform.fit(features)
                features = transform(features)
                fitted.add(f"{name}.fitted")
    return fitted


def study_classes(model: Model, plan: Plan, kept: KeptBanks | None) -> None:
    """Shows each part that has a `study` one task, with as many images of each class as suit."""
    parts = [part for part in model.parts().values() if part.implements("study")]
    if not (parts and plan.learns):
        return
    subset = plan.division.train
    subset = subset.thinned(len(subset.classes), max(4, _IMAGES_TO_STUDY // len(subset.classes)))
    bank = _bank(model.eval(), subset, plan, kept)
    places, mask = subset.padded()
    features, classes = (
        bank.gather(places[None]),
        Classes(model, subset.taxonomy, None, plan.device),
    )
    ways = np.arange(len(places))[None]
    episode = classes.episodes(ways, features, mask[None], features[:, 0], embedded=True)
    with inference(plan.device):
        task = model.prepare(episode, weights={})
        for part in parts:
            part.study(model.task_for(part, task))
