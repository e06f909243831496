"""fsz's own head for pretrained features. docs/methods/pretrained.md gives the reasons.

It is a ridge regression onto the labels, plus the names' cosines as far as they fit the shots.
"""

import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn import functional as F

import fsz
from fsz_plugins.heads.auto_settings import SCALE, chosen_settings, class_weights, name_scale
from fsz_plugins.heads.lifting import LENGTH, Lifting
from fsz_plugins.heads.named import PROMPTS, Prompts, WithNames
from fsz_plugins.heads.ridge import gram_of, ridge_regression, solve_ridge

_MOST_SHOTS_TO_CHOOSE_ON = 512
_MOST_COSINES_TO_JUDGE_NAMES = 1 << 24
_SHORTEST = 32
"""Shorter vectors are no network's embeddings, and their direction does not say enough."""
_OVERLAP = 0.5
"""The share of the names' evidence that the regression has too, where shots lie near a query."""
_ZERO_SHOT_SCALE = 100
_LEAST = 1e-12
_OWN_NAME, _ALL_NAMES, _FEW_NAMES = 0.06, 0.4, 20
"""The weights of the names' two signs of familiarity. The second needs many names."""


class Auto(WithNames):
    """`trust` scales the names' weight, which the shots otherwise decide."""

    def __init__(
        self,
        context: fsz.Context,
        names: bool = True,
        trust: NonNegativeFloat = 0.7,
        prompts: Prompts = PROMPTS,
    ) -> None:
        super().__init__(context, names, prompts)
        self.trust = trust
        self.networks = [len(network) for network in context.vector_pieces] or [1]
        """How many pieces each has."""
        precomputed = len(context.image_shape) == 1
        self.lifting = Lifting(context.dim) if precomputed and context.dim < _SHORTEST else None
        if self.lifting:
            self.lengths = [LENGTH]

    @torch.no_grad()
    def episode_weights(self, task: fsz.Task) -> dict[str, Tensor]:
        if not len(shots := task.shots):
            return {}
        weights = self.lifting.standard(shots) if self.lifting else {}

        def units(part: fsz.Shots) -> Tensor:
            return torch.cat(self.pieces(self._lifted(part.features, weights)), 2)

        means = shots.class_means(units)
        mean = means.mean(1, keepdim=True)  # every class counts alike
        spreads = 1 - torch.cat([m.square().sum(2) for m in mean.split(self.lengths, 2)], 1)
        sample = _sample(shots)
        grams = [piece @ piece.mT for piece in self.pieces(units(sample) - mean)]
        importance, penalty = chosen_settings(torch.stack(grams, 1), sample, spreads, self.networks)
        weights |= {"mean": mean, "importance": importance}
        if task.names is not None:
            weights |= self._name_weights(task, means, mean)
        del means
        if sum(self.lengths) < min(2 * shots.classes, len(shots)):
            return weights | self._for_many_classes(shots, weights)
        return weights | {"weight": self._regression(task, weights, penalty)}

    def _regression(self, task: fsz.Task, weights: dict[str, Tensor], penalty: Tensor) -> Tensor:
        """Onto the labels, less the names' overlap. Many shots build no table of targets."""
        shots, names = task.shots, task.names
        heights = SCALE * class_weights(shots.counts.mT)

        def x(part: fsz.Shots) -> Tensor:
            return self._regressors(self._lifted(part.features, weights), weights) * part.real

        if len(shots) <= sum(self.lengths) + 1:
            targets = shots.labels * heights
            if names is not None:
                targets = targets - _OVERLAP * self._name_logits(shots.features, task, weights)
            return ridge_regression(x(shots), targets * shots.real, penalty)
        right = shots.class_sums(x).mT * heights
        if names is not None:
            named = shots.total(lambda part: x(part).mT @ self._from_mean(part.features, weights))
            right = right - _OVERLAP * weights["name_scale"] * named @ names.mT
        return solve_ridge(gram_of(shots, x), right, penalty)

    def _for_many_classes(self, shots: fsz.Shots, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A regression has no direction to spare for each of so many, and favours large ones.

        So each class is scored along its whitened mean, and all of these have one length.
        """

        def x(part: fsz.Shots) -> Tensor:
            return self._regressors(self._lifted(part.features, weights), weights)[..., :-1]

        means = shots.class_means(x).mT
        gram = gram_of(shots, lambda part: x(part) / part.own(shots.counts).sqrt())
        usual = gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None].clamp_min(_LEAST)
        directions = solve_ridge(gram, means, usual)
        lengths = fsz.root((directions * means).sum(1, keepdim=True))
        directions *= SCALE / (lengths * lengths.mean(2, keepdim=True))
        found = {"weight": F.pad(directions, (0, 0, 0, 1))}
        if "name_scale" in weights:
            found["name_scale"] = (1 - _OVERLAP) * weights["name_scale"]
        return found

    def _lifted(self, features: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return self.lifting(features, weights) if self.lifting else features

    def _regressors(self, features: Tensor, weights: dict[str, Tensor]) -> Tensor:
        """The centred pieces, each as long as the root of its importance, and a constant."""
        lengths = weights["importance"].sqrt()[:, None, :, None].unbind(2)
        pieces = self.pieces(self._from_mean(features, weights))
        scaled = [piece * length for piece, length in zip(pieces, lengths, strict=True)]
        return torch.cat([*scaled, torch.ones_like(features[..., :1])], 2)

    def _name_weights(self, task: fsz.Task, means: Tensor, mean: Tensor) -> dict[str, Tensor]:
        """Some names fit every image well, so each counts from its mean over the shots."""
        assert task.names is not None
        some = task.shots[
            :: 1 + len(task.shots) * task.shots.classes // _MOST_COSINES_TO_JUDGE_NAMES
        ]
        cosines = self._from_mean(some.features, {"mean": mean}) @ task.names.mT
        scale = self.trust * name_scale(cosines, some)
        return {"name_scale": scale, "profiles": means - mean}

    def _from_mean(self, features: Tensor, weights: dict[str, Tensor]) -> Tensor:
        return torch.cat(self.pieces(features), 2) - weights["mean"]

    def _name_logits(self, features: Tensor, task: fsz.Task, weights: dict[str, Tensor]) -> Tensor:
        assert task.names is not None
        return weights["name_scale"] * self._from_mean(features, weights) @ task.names.mT

    def forward(self, query: Tensor, task: fsz.Task) -> Tensor:
        if not task.weights:
            return _ZERO_SHOT_SCALE * self.name_cosines(query, task)
        x = self._regressors(self._lifted(query, task.weights), task.weights)
        logits = x @ task.weights["weight"]
        if task.names is None:
            return logits
        return logits + self._name_logits(query, task, task.weights)

    def familiarity(self, query: Tensor, task: fsz.Task) -> Tensor:
        """How alone the best class stands, and how the names fit the query beside its shots."""
        logits = self(query, task)
        best = logits.argmax(2, keepdim=True)
        alone = F.normalize(logits - logits.mean(2, keepdim=True), dim=2).gather(2, best)
        if task.names is None or not task.weights:
            return alone.squeeze(2)
        ways = logits.shape[2]
        of_its_shots = task.weights["profiles"].gather(1, best.expand(-1, -1, query.shape[2]))
        beside = self._from_mean(query, task.weights) - of_its_shots
        excess = task.weights["name_scale"] * beside @ task.names.mT
        centred = excess - excess.mean(2, keepdim=True)
        unlike = centred.square().mean(2, keepdim=True).sqrt() * ways / (ways + _FEW_NAMES)
        return (alone + _OWN_NAME * excess.gather(2, best) - _ALL_NAMES * unlike).squeeze(2)


def _sample(shots: fsz.Shots) -> fsz.Shots:
    """The first shots of each class, or of the first classes if there are very many."""
    if len(shots) <= _MOST_SHOTS_TO_CHOOSE_ON:
        return shots
    return shots.first(max(2, _MOST_SHOTS_TO_CHOOSE_ON // shots.classes), _MOST_SHOTS_TO_CHOOSE_ON)
