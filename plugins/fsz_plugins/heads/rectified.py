"""BD-CSPN (Liu, Song and Qin 2020), and LaplacianShot (Ziko et al. 2020), which builds on it."""

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.metric import cosines

_WAYS_THAT_FILL_A_VECTOR = 16


def rectify(query: Tensor, task: fsz.Task, sharpness: float, top: int) -> tuple[Tensor, Tensor]:
    """The queries, shifted onto the support set's mean, and prototypes that they help to form.

    Each class takes the `top` most confident queries that it wins, or all of them if that is 0.
    """
    centres = fsz.masked_mean(task.slots, task.slot_mask)
    middle = fsz.masked_mean(task.support.flatten(1, 2)[:, None], task.mask.flatten(1)[:, None])
    query = query + (middle - query.mean(1, keepdim=True))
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
    return query, total / (own.sum(2) + weights.sum(2)).unsqueeze(2)


class BdCspn(fsz.Head):
    transductive = True

    def __init__(
        self, sharpness: PositiveFloat = 10.0, top: NonNegativeInt = 8, score_shifted: bool = True
    ) -> None:
        super().__init__()
        self.sharpness, self.top, self.score_shifted = sharpness, top, score_shifted

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        shifted, centres = rectify(query, task, self.sharpness, self.top)
        return self.sharpness * cosines(shifted if self.score_shifted else query, centres)


class LaplacianShot(fsz.Head):
    """Neighbouring queries pull each other's labels together, with the weight `smoothing` (λ)."""

    transductive = True

    def __init__(
        self,
        neighbours: PositiveInt = 2,
        smoothing: NonNegativeFloat = 0.7,
        steps: NonNegativeInt = 20,
        sharpness: PositiveFloat = 10.0,
        score_shifted: bool = True,
    ) -> None:
        super().__init__()
        self.neighbours, self.smoothing, self.steps = neighbours, smoothing, steps
        self.sharpness, self.score_shifted = sharpness, score_shifted

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        shifted, centres = rectify(query, task, self.sharpness, top=0)
        scored = shifted if self.score_shifted else query
        logits = unary = -fsz.squared_distances(scored, centres)
        count, points = min(self.neighbours, query.shape[1] - 1), query.detach()
        # A query's own norm does not change who its neighbours are, and its nearest is itself.
        apart = torch.baddbmm(points.square().sum(2).unsqueeze(1), points, points.mT, alpha=-2)
        nearest = apart.topk(count + 1, largest=False).indices[..., 1:]
        unary = unary.contiguous() if unary.shape[2] >= _WAYS_THAT_FILL_A_VECTOR else unary
        for _ in range(self.steps if count else 0):
            logits = torch.add(unary, _votes(logits, nearest), alpha=self.smoothing)
        return logits


def _votes(logits: Tensor, nearest: Tensor) -> Tensor:
    """For each query, the sum of its neighbours' probabilities, along whichever axis is faster."""
    episodes, queries, ways = logits.shape
    if ways >= _WAYS_THAT_FILL_A_VECTOR:
        rows = nearest + queries * torch.arange(episodes, device=logits.device).view(-1, 1, 1)
        votes = F.embedding_bag(rows.flatten(0, 1), logits.softmax(2).flatten(0, 1), mode="sum")
        return votes.view(logits.shape)
    places = nearest.mT.flatten(1).unsqueeze(1).expand(-1, ways, -1)
    return logits.mT.softmax(1).gather(2, places).unflatten(2, (-1, queries)).sum(2).mT
