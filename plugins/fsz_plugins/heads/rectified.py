"""BD-CSPN (Liu, Song and Qin 2020), and LaplacianShot (Ziko et al. 2020), which builds on it."""

from types import MappingProxyType
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

import fsz
from fsz_plugins.heads.metric import cosines

_GRAM_ROWS = 128


def shifted(query: Tensor, task: fsz.Task) -> Tensor:
    """The queries, moved onto the support set's mean."""
    return query + (task.shots.mean() - query.mean(1, keepdim=True))


def rectified_over_images(query: Tensor, task: fsz.Task, sharpness: float, top: int) -> Tensor:
    """BD-CSPN's prototypes: the weights are a softmax over a class's shots and queries.

    Each class takes the `top` most confident queries that it wins, or all of them if that is 0.
    """
    centres = fsz.masked_mean(task.slots, task.slot_mask)
    similar = cosines(query, centres).mT  # [E, W, Q]
    won = similar == similar.amax(1, keepdim=True)
    weights = (sharpness * (similar - 1)).exp() * won
    if 0 < top < query.shape[1]:
        weights = weights * (weights >= weights.topk(top).values[..., -1:])
    own = cosines(task.support.flatten(0, 1), centres.flatten(0, 1)[:, None]).reshape(
        task.mask.shape
    )
    own = (sharpness * (own - 1)).exp() * task.mask
    total = (own.unsqueeze(3) * task.support).sum(2) + weights @ query
    return total / (own.sum(2) + weights.sum(2)).unsqueeze(2)


def rectified_over_classes(query: Tensor, task: fsz.Task, sharpness: float) -> Tensor:
    """LaplacianShot's: a class's mean of its images, each times a softmax over the classes.

    That draws the means towards the origin, so it is measured from the support set's mean.
    """
    shots, origin = task.shots, task.shots.mean()
    images = torch.cat([shots.features, query], 1) - origin
    means = fsz.masked_mean(task.slots, task.slot_mask) - origin
    similar = cosines(images, means).mT  # [E, W, N + Q]
    of_queries = similar[..., -query.shape[1] :]
    members = torch.cat([shots.labels.mT, of_queries == of_queries.amax(1, keepdim=True)], 2)
    weights = (sharpness * similar).softmax(1) * members / members.sum(2, keepdim=True)
    return origin + weights @ images


def _gram(points: Tensor) -> Tensor:
    """`points @ points.mT`. It is symmetric, so the blocks below the diagonal are copied."""
    episodes, count, _ = points.shape
    gram = points.new_empty(episodes, count, count)
    for start in range(0, count, _GRAM_ROWS):
        rows = slice(start, start + _GRAM_ROWS)
        gram[:, rows, start:] = block = points[:, rows] @ points[:, start:].mT
        gram[:, rows.stop :, rows] = block[:, :, _GRAM_ROWS:].mT
    return gram


def _nearest_others(points: Tensor, count: int) -> Tensor:
    """`[E, Q, D]` to indices `[E, Q, count]`."""
    # -‖x - y‖² / 2 without x's own length, which changes no ranking, and without a second matrix.
    closeness = _gram(points - fsz.origin_among(points))
    closeness -= closeness.diagonal(dim1=1, dim2=2).unsqueeze(1) / 2
    return closeness.topk(count + 1).indices[..., 1:]  # the first is itself


class BdCspn(fsz.Head):
    transductive = assumes_balance = True  # since the queries' mean is shifted

    def __init__(
        self, sharpness: PositiveFloat = 10.0, top: fsz.Repeats = 8, score_shifted: bool = True
    ) -> None:
        super().__init__()
        self.sharpness, self.top, self.score_shifted = sharpness, top, score_shifted

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        moved = shifted(query, task)
        centres = rectified_over_images(moved, task, self.sharpness, self.top)
        return self.sharpness * cosines(moved if self.score_shifted else query, centres)


class LaplacianShot(fsz.Head):
    """Neighbouring queries pull each other's labels together, with the weight `smoothing` (λ).

    The rectification's softmax is over the `classes`, or over the `images` as BD-CSPN's is.
    """

    transductive = assumes_balance = True  # since the queries' mean is shifted
    former_defaults = MappingProxyType({"softmax_over": "images"})

    def __init__(
        self,
        neighbours: fsz.Count = 2,
        smoothing: NonNegativeFloat = 0.7,
        steps: fsz.Repeats = 20,
        sharpness: PositiveFloat = 10.0,
        score_shifted: bool = True,
        softmax_over: Literal["classes", "images"] = "classes",
    ) -> None:
        super().__init__()
        self.softmax_over = softmax_over
        self.neighbours, self.smoothing, self.steps = neighbours, smoothing, steps
        self.sharpness, self.score_shifted = sharpness, score_shifted

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        moved = shifted(query, task)
        if self.softmax_over == "classes":
            centres = rectified_over_classes(moved, task, self.sharpness)
        else:
            centres = rectified_over_images(moved, task, self.sharpness, top=0)
        scored = moved if self.score_shifted else query
        logits = unary = -fsz.squared_distances(scored, centres).mT  # [E, W, Q]
        count = min(self.neighbours, query.shape[1] - 1)
        nearest = _nearest_others(query.detach(), count)
        places = nearest.mT.flatten(1).unsqueeze(1).expand(-1, unary.shape[1], -1)
        for _ in range(self.steps if count else 0):
            votes = logits.softmax(1).gather(2, places).unflatten(2, (count, -1)).sum(2)
            logits = torch.add(unary, votes, alpha=self.smoothing)
        return logits.mT
