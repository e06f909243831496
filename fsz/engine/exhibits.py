"""What a run stores so that a report can draw its pictures without the model or the data."""

from dataclasses import replace

import numpy as np
import torch

from fsz.data.dataset import Subset
from fsz.data.episodes import Draw
from fsz.data.thumbnails import first_images, thumbnails
from fsz.engine.bank import FeatureBank
from fsz.engine.device import inference
from fsz.engine.evaluator import gather
from fsz.engine.model import Model
from fsz.parts import Part

_IMAGES_PER_CONFUSED_CLASS = 3
_WAYS, _SHOTS = 50, 20
_PICTURED_WAYS = 5


def collect_exhibits(
    model: Model, subset: Subset, shots: int | None, confused: np.ndarray, device: torch.device
) -> dict[str, np.ndarray]:
    """`confused` holds pairs of classes. Parts get the first classes of the subset as a task."""
    exhibits = {}
    pictures = subset.dataset.preprocessing is not None
    if pictures and len(confused):
        indices = first_images(subset, confused, _IMAGES_PER_CONFUSED_CLASS)
        exhibits["confusions"] = thumbnails(subset, indices)
    parts = [part for part in model.parts().values() if type(part).exhibit is not Part.exhibit]
    if not parts:
        return exhibits
    classes = np.arange(min(_WAYS, len(subset.classes)))[None]
    support = first_images(subset, classes, min(shots or _SHOTS, _SHOTS, int(subset.counts.max())))
    mask = np.arange(support.shape[2]) < subset.counts[classes, None]
    bank = FeatureBank(model, subset, device)
    with inference(device):
        draw = Draw(classes, support, mask, support[:, 0], classes)
        episodes = gather(draw, bank, bank, subset.coarse_ids(model.context.coarse))
        task = model.prepare(episodes)
        for part in parts:
            shown = replace(task, support=episodes.support) if part.needs_maps else task
            exhibits |= {name: array.cpu().numpy() for name, array in part.exhibit(shown).items()}
    if pictures:
        exhibits["support"] = thumbnails(subset, support[0, :_PICTURED_WAYS])
    return exhibits
