"""Heads for a backbone that reads text: zero-shot, Tip-Adapter and GDA.

f is a unit image vector, F the shots' and Y their one-hot labels, and T the names' unit vectors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.ridge import under_covariance

Prompts = Annotated[tuple[Annotated[str, Field(pattern=r"\{\}")], ...], Field(min_length=1)]
_STAND_IN = 7
PROMPTS = ("{}", "a photo of {}.")


def kernel(x: Tensor, y: Tensor, beta: float) -> Tensor:
    """k = exp(-β (1 - cosine)) between unit vectors."""
    return (beta * (x @ y.mT - 1)).exp()


class WithNames(fsz.Head):
    """Without `names`, or with a backbone that reads no text, it goes by the shots alone."""

    uses_names, needs_shots = True, False
    takes_rows, reads_slots = True, False

    def __init__(self, context: fsz.Context, names: bool, prompts: Sequence[str]) -> None:
        super().__init__()
        self.uses_names, self.name_prompts = names, prompts
        self.lengths = [length for network in context.vector_pieces for length in network] or [
            context.dim
        ]

    def pieces(self, features: Tensor) -> list[Tensor]:
        """Each network's and layer's piece, at unit length."""
        return [F.normalize(piece, dim=-1) for piece in features.split(self.lengths, -1)]

    def unit(self, features: Tensor) -> Tensor:
        """Of unit length, to which each piece gives alike."""
        return torch.cat(self.pieces(features), -1) * len(self.lengths) ** -0.5

    def name_cosines(self, features: Tensor, task: fsz.Task) -> Tensor:
        """f Tᵀ, `[E, N, W]`, in the piece that the names live in. Zero without names."""
        if task.names is None:
            return features.new_zeros(*features.shape[:2], task.mask.shape[1])
        return torch.cat(self.pieces(features), -1) @ task.names.mT


class ZeroShot(WithNames):
    """`scale` f Tᵀ (Radford et al. 2021)."""

    needs_names, reads_shots = True, False

    def __init__(
        self, context: fsz.Context, scale: PositiveFloat = 100.0, prompts: Prompts = PROMPTS
    ) -> None:
        super().__init__(context, True, prompts)
        self.scale = scale

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        return self.scale * self.name_cosines(query, task)


class TipAdapter(WithNames):
    """100 f Tᵀ + α exp(-β (1 - f Fᵀ)) Y: Eq. 10 of Zhang et al. 2022."""

    def __init__(
        self,
        context: fsz.Context,
        alpha: NonNegativeFloat = 10.0,
        beta: PositiveFloat = 10.0,
        names: bool = True,
        prompts: Prompts = PROMPTS,
    ) -> None:
        super().__init__(context, names, prompts)
        self.alpha, self.beta = alpha, beta

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        shots = task.shots
        return {"keys": self.unit(shots.features), "values": shots.labels}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        affinities = kernel(self.unit(query), task.weights["keys"], self.beta)
        cached = affinities @ task.weights["values"]
        return 100 * self.name_cosines(query, task) + self.alpha * cached


class Gda(WithNames):
    """100 f Tᵀ + α (f W + b), with Gaussian classes of one covariance S (Wang et al. 2024).

    The precision is P = D ((N - 1) S + tr(S) I)⁻¹, and then w = P μ and b = -μᵀ P μ / 2. At one
    shot S is zero, and seven times the variance among the classes stands in for tr(S).
    """

    def __init__(
        self,
        context: fsz.Context,
        alpha: NonNegativeFloat = 0.07,
        names: bool = True,
        prompts: Prompts = PROMPTS,
    ) -> None:
        super().__init__(context, names, prompts)
        self.alpha = alpha

    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        if not len(task.shots):
            return {}
        shots = replace(task.shots, features=self.unit(task.shots.features))
        centres = shots.class_means()

        def residuals(part: fsz.Shots) -> Tensor:
            return part.features - part.own(centres)

        count = shots.real.sum(1, keepdim=True)
        spread = shots.mean(lambda part: residuals(part).square().sum(2, keepdim=True))
        trace = spread * count / (count - 1).clamp_min(1)
        trace = trace.where(trace > 1e-8, _STAND_IN * shots.spread())
        # Logits do not depend on the origin, and their digits do.
        origin = centres.mean(1, keepdim=True)
        means = (centres - origin).mT
        weight = means.shape[1] * under_covariance(shots, residuals, means, trace) / trace
        bias = -(weight * means).sum(1, keepdim=True) / 2 - origin @ weight
        return {"weight": weight, "bias": bias}

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        logits = 100 * self.name_cosines(query, task)
        if not task.weights:
            return logits
        linear = self.unit(query) @ task.weights["weight"] + task.weights["bias"]
        return logits + self.alpha * linear
