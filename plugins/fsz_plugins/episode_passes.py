"""An episode's images through a backbone that adapts, with BatchNorm as the method wants it."""

from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.derivatives import is_batched
from fsz_plugins.inner_pass import InnerPass, Moments

Statistics = Literal["support", "running", "batch"]
_CORNERS = ((0, 0), (2, 2), (2, 0), (0, 2))


def support_features(
    model: fsz.Model,
    episode: fsz.Episodes,
    statistics: Statistics,
    recorded: list[Moments] | None,
    memo: dict[Any, Any],
    twice: bool = False,
) -> Tensor:
    """The moments that BatchNorm measures go to `recorded`."""
    if episode.embedded:
        return episode.support
    mask, batched = episode.mask, is_batched(episode.mask)
    unpadded = mask.is_cpu and not batched and bool(mask.all())  # a GPU would have to wait
    source: Any = "running" if statistics == "running" else "measured"
    inner = InnerPass(source, None if unpadded else mask.flatten(), recorded, twice, batched, memo)
    with inner.through(model.backbone):
        return model.embed(episode.support.flatten(0, 2)).unflatten(0, mask.shape)


def query_features(
    model: fsz.Model,
    episode: fsz.Episodes,
    statistics: Statistics,
    recorded: list[Moments] | None,
    twice: bool = False,
) -> Tensor:
    if episode.embedded:
        return episode.query
    images, batched = episode.query[0], is_batched(episode.mask)
    size = fsz.images_per_batch(images.shape[1:], images.device)
    source: Any = "running" if statistics == "running" else "replayed"
    if statistics == "batch":
        source, recorded, size = "measured", None, len(images)
    features = []
    for chunk in images.split(size):
        with InnerPass(source, None, recorded, twice, batched).through(model.backbone):
            features.append(model.embed(chunk))
    return torch.cat(features)[None]


def minibatch(episode: fsz.Episodes, shots: int, step: int) -> fsz.Episodes:
    """The next `shots` of each class. A class starts again when it runs out."""
    if not 0 < shots < episode.mask.shape[2]:
        return episode
    counts = episode.mask.sum(2, keepdim=True)
    places = torch.arange(shots, device=counts.device)
    real_first = (~episode.mask).to(torch.uint8).argsort(dim=2, stable=True)
    chosen = real_first.gather(2, (places + step * shots * (counts > shots)) % counts)
    index = chosen.view(*chosen.shape, *[1] * (episode.support.ndim - 3))
    return replace(episode, support=episode.support.take_along_dim(index, 2), mask=places < counts)


def view(episode: fsz.Episodes, how: fsz.Augmentation, step: int) -> fsz.Episodes:
    """The support set as it is at step 0, and then mirrored and shifted as far as `how` allows."""
    if episode.embedded or not step:
        return episode
    images = episode.support.flatten(0, 2)
    if how.flip and step % 2:
        images = images.flip(3)
    height, width = images.shape[2:]
    turn = step - 2 if how.flip else step - 1  # the first mirror image stays in place
    if turn >= 0 and (reach := round(how.shift * min(height, width) * 0.6)):
        top, left = (reach * corner for corner in _CORNERS[turn % len(_CORNERS)])
        padded = F.pad(images, (reach,) * 4, "replicate" if how.reflect else "constant")
        images = padded[:, :, top : top + height, left : left + width]
    return replace(episode, support=images.unflatten(0, episode.mask.shape))
