"""The one inner loop of MAML, first-order MAML, Reptile and fine-tuning."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call, grad, vjp, vmap

import fsz
from fsz_plugins.batch_statistics import Moments, using

Weights = dict[str, Tensor]
_OF_TASK = "task:"
"""Marks those of θ that the head made for this episode."""


class _Bound(nn.Module):
    """Lets `functional_call` run any function of the model with other weights."""

    def __init__(self, model: fsz.Model) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def _with(model: fsz.Model, weights: Weights, function: Callable[[], Any]) -> Any:
    named = {f"model.{name}": weight for name, weight in weights.items()}
    return functional_call(_Bound(model), named, (function,))


class GradientSteps(fsz.Adapter):
    """θ' = θ - α ∇ loss(support), repeated: Eq. 1 and Algorithm 2 of Finn et al. 2017.

    BatchNorm uses the `support` set's statistics, the `running` ones of an earlier stage, or each
    `batch`'s own, which is the paper's transductive form. `clip` bounds the gradient's norm.
    `learn_lr` is Meta-SGD's rate for each weight, and `entropy` adds that of the queries' labels.
    """

    def __init__(
        self,
        steps: fsz.Repeats = 5,
        test_steps: fsz.Repeats | None = None,
        lr: PositiveFloat = 0.01,
        clip: NonNegativeFloat = 0.0,
        order: Literal[1, 2] = 2,
        statistics: Literal["support", "running", "batch"] = "support",
        backbone: bool = True,
        learn_lr: bool = False,
        entropy: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__()
        self.steps, self.test_steps = steps, steps if test_steps is None else test_steps
        self.lr, self.clip, self.order, self.statistics = lr, clip, order, statistics
        self.adapts_backbone = backbone
        self.learn_lr, self.entropy = learn_lr, entropy
        self.assumes_balance = backbone and statistics == "batch"
        self.transductive = bool(entropy) or self.assumes_balance
        self.rates = nn.ParameterDict()

    def attach(self, model: fsz.Model) -> None:
        if not self.learn_lr:
            return
        for name, weight in self._adaptable(model).items():
            self.rates[name.replace(".", "/")] = nn.Parameter(torch.zeros_like(weight))

    def _adaptable(self, model: fsz.Model) -> Weights:
        fixed = ("adapter.",) if self.adapts_backbone else ("adapter.", "backbone.")
        weights = model.named_parameters()
        return {name: w for name, w in weights if w.requires_grad and not name.startswith(fixed)}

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
            return self._adapt(model, episode, self.steps)[0]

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
        if model.embeds_once:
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

    def _adapt(
        self, model: fsz.Model, episode: fsz.Episodes, steps: int
    ) -> tuple[Weights, fsz.Task | None]:
        """The model's adapted weights, and the task if the head keeps weights of its own in it."""
        theta, task = self._adaptable(model), None
        for step in range(steps):
            features, to_backbone = self._features(model, episode, theta)
            if step == 0 and (first := _prepared(model, episode, features["support"])).weights:
                task = first
                theta |= {_OF_TASK + name: weight for name, weight in task.weights.items()}
            # To first order, the gradient is a constant.
            with torch.no_grad() if self.order == 1 else nullcontext():
                gradient = self._gradient(model, episode, task, theta, features, to_backbone)
                rate = self._clipped_rate(gradient)
            alpha = {name: self._learned(name, rate) for name in theta}
            theta = {name: theta[name] - alpha[name] * gradient[name] for name in theta}  # Eq. 1
        return _separated(theta, task)

    def _features(
        self, model: fsz.Model, episode: fsz.Episodes, theta: Weights
    ) -> tuple[Weights, Callable[[Weights], Weights]]:
        """What the loss looks at, and a function from its gradient there to the backbone's.

        Taking the gradient in these two halves lets one pass both start the head and train it.
        """

        def embed() -> Weights:
            embedded, statistics = self._support(model, episode)
            if not self.entropy:
                return {"support": embedded.support}
            return {"support": embedded.support, "query": self._queries(model, episode, statistics)}

        backbone = {name: w for name, w in theta.items() if name.startswith("backbone.")}
        if not backbone:
            return embed(), lambda at_features: {}
        features, pull_back = vjp(partial(_with, model, function=embed), backbone)[:2]
        return features, lambda at_features: pull_back(at_features)[0]

    def _gradient(
        self,
        model: fsz.Model,
        episode: fsz.Episodes,
        task: fsz.Task | None,
        theta: Weights,
        features: Weights,
        to_backbone: Callable[[Weights], Weights],
    ) -> Weights:
        """∇ loss(support), for each of θ."""

        def loss(features: Weights, above_backbone: Weights) -> Tensor:
            weights, own_task = _separated(above_backbone, task)
            return _with(model, weights, partial(self._loss, model, episode, own_task, features))

        above_backbone = {name: w for name, w in theta.items() if not name.startswith("backbone.")}
        at_features, at_weights = grad(loss, (0, 1))(features, above_backbone)
        return to_backbone(at_features) | at_weights

    def _loss(
        self, model: fsz.Model, episode: fsz.Episodes, task: fsz.Task | None, features: Weights
    ) -> Tensor:
        support = features["support"]
        task = task or _prepared(model, episode, support)
        support_loss = model.criterion(support.flatten(1, 2), task, episode.support_labels())
        if not self.entropy:
            return support_loss
        log_p = model.score(features["query"], task).log_softmax(2)
        query_entropy = -(log_p.exp() * log_p).sum(2).mean()
        return support_loss + self.entropy * query_entropy

    def _clipped_rate(self, gradient: Weights) -> Tensor | float:
        """`lr`, shrunk as if the gradient were no longer than `clip`."""
        if not (self.clip and gradient):
            return self.lr
        length = fsz.root(torch.stack([each.square().sum() for each in gradient.values()]).sum())
        return self.lr * self.clip / length.clamp_min(self.clip)

    def _learned(self, name: str, alpha: Tensor | float) -> Tensor | float:
        """Meta-SGD's α for one weight."""
        key = name.replace(".", "/")
        return alpha * (1 + self.rates[key]) if key in self.rates else alpha

    def _adapted(
        self,
        model: fsz.Model,
        episode: fsz.Episodes,
        steps: int,
        then: Callable[[Tensor, fsz.Task], Tensor],
    ) -> Tensor:
        """`then(query features, task)` under the adapted weights."""
        weights, task = self._adapt(model, episode, steps)

        def finish() -> Tensor:
            if task and self.statistics != "support":
                return then(self._queries(model, episode, []), task)
            embedded, statistics = self._support(model, episode)
            query = self._queries(model, episode, statistics)
            return then(query, task or model.prepare(embedded))

        return _with(model, weights, finish)

    def _support(
        self, model: fsz.Model, episode: fsz.Episodes
    ) -> tuple[fsz.Episodes, list[Moments]]:
        if episode.embedded:
            return episode, []
        recorded: list[Moments] = []
        running = self.statistics == "running"
        with nullcontext() if running else using(episode.mask.flatten(), recorded):
            features = model.embed(episode.support.flatten(0, 2))
        return replace(episode, support=features.unflatten(0, episode.mask.shape)), recorded

    def _queries(
        self, model: fsz.Model, episode: fsz.Episodes, statistics: list[Moments]
    ) -> Tensor:
        if episode.embedded:
            return episode.query
        images = episode.query[0]
        if self.statistics == "batch":
            with using(images.new_ones(len(images)), []):
                return model.embed(images)[None]
        features = []
        for chunk in images.split(fsz.images_per_batch(images.shape[1:], images.device)):
            with nullcontext() if self.statistics == "running" else using(None, statistics):
                features.append(model.embed(chunk))
        return torch.cat(features)[None]


def _prepared(model: fsz.Model, episode: fsz.Episodes, support: Tensor) -> fsz.Task:
    return model.prepare(replace(episode, support=support))


def _separated(theta: Weights, task: fsz.Task | None) -> tuple[Weights, fsz.Task | None]:
    """Those of θ that are the model's, and the task with the others."""
    own = {name.removeprefix(_OF_TASK): w for name, w in theta.items() if name.startswith(_OF_TASK)}
    weights = {name: w for name, w in theta.items() if not name.startswith(_OF_TASK)}
    return weights, task and replace(task, weights=own)
