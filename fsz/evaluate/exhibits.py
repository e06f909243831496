"""What a run stores so that a report can draw its pictures without the model or the data."""

from dataclasses import replace

import numpy as np
import torch

from fsz.data.protocol import Tasks
from fsz.data.thumbnails import first_images, thumbnails
from fsz.evaluate.bank import FeatureBank
from fsz.evaluate.gathering import Classes
from fsz.evaluate.names import name_features
from fsz.model.model import Model
from fsz.runtime.device import inference

_IMAGES_PER_CONFUSED_CLASS = 3
_WAYS, _SHOTS = 50, 20
_PICTURED_WAYS = 5


def collect_exhibits(
    model: Model, tasks: Tasks, confused: np.ndarray, may_show_images: bool, device: torch.device
) -> dict[str, np.ndarray]:
    """`confused` holds pairs of classes. Parts get the first classes as a task."""
    subset, exhibits = tasks.support, {}
    of_images = subset.dataset.image_size is not None
    if of_images and may_show_images and len(confused):
        indices = first_images(subset, confused, _IMAGES_PER_CONFUSED_CLASS)
        exhibits["confusions"] = thumbnails(subset, indices)

    parts = [part for part in model.parts().values() if part.implements("exhibit")]
    # The features of a backbone without weights may be the very pixels.
    revealing = of_images and next(model.backbone.parameters(), None) is None
    if not parts or (revealing and not may_show_images):
        return exhibits
    classes = np.arange(min(_WAYS, len(subset.classes)))[None]
    shots = min(tasks.shots or _SHOTS, _SHOTS, int(subset.counts.max()))
    support = first_images(subset, classes, shots)
    mask = np.arange(shots) < subset.counts[classes, None]
    bank = FeatureBank(model, subset.dataset.store, subset.rows, device)
    with inference(device):
        names = name_features(model, subset.phrases[:_WAYS], device)
        features, about = bank.gather(support), Classes(model, subset.taxonomy, names, device)
        episodes = about.episodes(classes, features, mask, features[:, 0], embedded=True)
        task = model.prepare(episodes)
        for part in parts:
            shown = model.task_for(part, task)
            if part.needs_maps:
                shown = replace(shown, support=episodes.support)
            exhibits |= {name: array.cpu().numpy() for name, array in part.exhibit(shown).items()}
    if of_images and may_show_images:
        exhibits["support"] = thumbnails(subset, support[0, :_PICTURED_WAYS])
    return exhibits
