"""The one inner loop of MAML, first-order MAML, Reptile and fine-tuning."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call, grad, vmap

import fsz
from fsz_plugins.batch_statistics import Measuring, Replaying, Statistics

Weights = dict[str, Tensor]
_EPISODE = "episode:"
_QUERY_BYTES_PER_PIXEL = 512


class _Bound(nn.Module):
    """Lets `functional_call` run any function of the model with other weights."""

    def __init__(self, model: fsz.Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _with(model: fsz.Model, weights: Weights, function: Callable[[], Any]) -> Any:
    own = {f"model.{n}": w for n, w in weights.items() if not n.startswith(_EPISODE)}
    return functional_call(_Bound(model), own, (function,))


class GradientSteps(fsz.Adapter):
    """θ' = θ - α ∇ loss(support), repeated: Eq. 1 and Algorithm 2 of Finn et al. 2017.

    BatchNorm uses the `support` set's statistics, the `running` ones of an earlier stage, or each
    `batch`'s own, which is the paper's transductive form. `clip` bounds the gradient's norm.
    """

    def __init__(
        self,
        steps: NonNegativeInt = 5,
        test_steps: NonNegativeInt | None = None,
        lr: PositiveFloat = 0.01,
        clip: NonNegativeFloat = 0.0,
        order: Literal[1, 2] = 2,
        statistics: Literal["support", "running", "batch"] = "support",
        backbone: bool = True,
    ) -> None:
        super().__init__()
        self.steps, self.test_steps = steps, steps if test_steps is None else test_steps
        self.lr, self.clip, self.order, self.statistics = lr, clip, order, statistics
        self.adapts_backbone = backbone
        self.transductive = backbone and statistics == "batch"

    def forward(self, model: fsz.Model, episodes: fsz.Episodes) -> Tensor:
        def logits(episode: fsz.Episodes, _: Tensor) -> Tensor:
            return self._adapted(model, episode, self.test_steps, model.score_in_chunks)[0]

        return self.each(model, episodes, episodes.coarse, logits)

    def loss(self, model: fsz.Model, episodes: fsz.Episodes, labels: Tensor) -> Tensor:
        def loss(episode: fsz.Episodes, own: Tensor) -> Tensor:
            def criterion(query: Tensor, task: fsz.Task) -> Tensor:
                return model.criterion(query, task, own)

            return self._adapted(model, episode, self.steps, criterion)

        return self.each(model, episodes, labels, loss).mean()

    def adapted_weights(self, model: fsz.Model, episodes: fsz.Episodes) -> Weights:
        """The model's weights after adapting to each episode, `[E, ...]`."""

        def weights(episode: fsz.Episodes, _: Tensor) -> Weights:
            adapted = self._adapt(model, episode, self.steps)
            return {name: w for name, w in adapted.items() if not name.startswith(_EPISODE)}

        return self.each(model, episodes, episodes.coarse, weights)

    def together(self, episodes: fsz.Episodes) -> bool:
        """Whether to adapt all episodes at once. Batched convolutions are slow on a CPU."""
        return len(episodes) > 1 and (episodes.embedded or not episodes.support.is_cpu)

    def each(
        self,
        model: fsz.Model,
        episodes: fsz.Episodes,
        labels: Tensor,
        function: Callable[[fsz.Episodes, Tensor], Any],
    ) -> Any:
        """Apply `function` to each episode, as a batch of one, and stack what it returns."""
        if not self.adapts_backbone:
            episodes = model.embedded(episodes)

        def single(*tensors: Tensor) -> Any:
            support, mask, query, coarse, own = (tensor[None] for tensor in tensors)
            return function(
                replace(episodes, support=support, mask=mask, query=query, coarse=coarse), own
            )

        tensors = (episodes.support, episodes.mask, episodes.query, episodes.coarse, labels)
        training = model.training
        model.eval()  # no layer may write to its running statistics
        try:
            if self.together(episodes):
                return vmap(single)(*tensors)
            results = [single(*row) for row in zip(*tensors, strict=True)]
        finally:
            model.train(training)
        if isinstance(results[0], dict):
            return {name: torch.stack([each[name] for each in results]) for name in results[0]}
        return torch.stack(results)

    def _adapt(self, model: fsz.Model, episode: fsz.Episodes, steps: int) -> Weights:
        labels = episode.support_labels()
        weights: Weights = {
            name: weight
            for name, weight in model.named_parameters()
            if weight.requires_grad and not (episode.embedded and name.startswith("backbone."))
        }
        started = model.prepare(self._support(model, episode)[0]).weights
        weights |= {_EPISODE + name: weight for name, weight in started.items()}

        def support_loss(weights: Weights) -> Tensor:
            def loss() -> Tensor:
                embedded = self._support(model, episode)[0]
                task = _task(model, embedded, weights)
                return model.criterion(embedded.support.flatten(1, 2), task, labels)

            return _with(model, weights, loss)

        for _ in range(steps if weights else 0):
            with torch.no_grad() if self.order == 1 else nullcontext():
                gradients = self._clipped(grad(support_loss)(weights))
            weights = {name: w.sub(gradients[name], alpha=self.lr) for name, w in weights.items()}
        return weights

    def _clipped(self, gradients: Weights) -> Weights:
        if not self.clip:
            return gradients
        length = fsz.root(torch.stack([g.square().sum() for g in gradients.values()]).sum())
        shrink = self.clip / length.clamp_min(self.clip)
        return {name: gradient * shrink for name, gradient in gradients.items()}

    def _adapted(
        self,
        model: fsz.Model,
        episode: fsz.Episodes,
        steps: int,
        then: Callable[[Tensor, fsz.Task], Tensor],
    ) -> Tensor:
        """`then(query features, task)` under the adapted weights."""
        weights = self._adapt(model, episode, steps)

        def finish() -> Tensor:
            embedded, statistics = self._support(model, episode)
            return then(self._queries(model, episode, statistics), _task(model, embedded, weights))

        return _with(model, weights, finish)

    def _support(self, model: fsz.Model, episode: fsz.Episodes) -> tuple[fsz.Episodes, Statistics]:
        if episode.embedded:
            return episode, []
        mode = Measuring(episode.mask.flatten())
        with nullcontext() if self.statistics == "running" else mode:
            features = model.embed(episode.support.flatten(0, 2))
        return replace(episode, support=features.unflatten(0, episode.mask.shape)), mode.statistics

    def _queries(self, model: fsz.Model, episode: fsz.Episodes, statistics: Statistics) -> Tensor:
        if episode.embedded:
            return episode.query
        images = episode.query[0]
        if self.statistics == "batch":
            with Measuring(images.new_ones(len(images))):
                return model.embed(images)[None]
        room = fsz.working_bytes(images.device) // _QUERY_BYTES_PER_PIXEL
        features = []
        for chunk in images.split(max(16, room // images[0, 0].numel())):
            with nullcontext() if self.statistics == "running" else Replaying(statistics):
                features.append(model.embed(chunk))
        return torch.cat(features)[None]


def _task(model: fsz.Model, embedded: fsz.Episodes, weights: Weights) -> fsz.Task:
    own = {n.removeprefix(_EPISODE): w for n, w in weights.items() if n.startswith(_EPISODE)}
    return replace(model.prepare(embedded), weights=own)
