"""The one inner loop of MAML, first-order MAML, Reptile and fine-tuning."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.func import functional_call, grad, vjp, vmap

import fsz
from fsz_plugins.batch_statistics import Moments, using

Weights = dict[str, Tensor]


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
        steps: NonNegativeInt = 5,
        test_steps: NonNegativeInt | None = None,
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
        self.transductive = bool(entropy) or (backbone and statistics == "batch")
        self.rates = nn.ParameterDict()

    def attach(self, model: fsz.Model) -> None:
        for name, weight in self._adaptable(model).items() if self.learn_lr else ():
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
        labels, weights = episode.support_labels(), self._adaptable(model)
        # `lower` weights make the features; `upper` ones and the task's `own` make the logits.
        lower = {n: w for n, w in weights.items() if n.startswith("backbone.")}
        upper = {n: w for n, w in weights.items() if n not in lower}
        task = None
        exactness = torch.no_grad if self.order == 1 else nullcontext

        def embed(lower: Weights) -> Weights:
            def features() -> Weights:
                embedded, statistics = self._support(model, episode)
                query = {"query": self._queries(model, episode, statistics)} if self.entropy else {}
                return {"support": embedded.support, **query}

            return _with(model, lower, features)

        def loss(features: Weights, upper: Weights, own: Weights) -> Tensor:
            def criterion() -> Tensor:
                support = features["support"]
                seen = replace(task, weights=own) if task else _prepared(model, episode, support)
                total = model.criterion(support.flatten(1, 2), seen, labels)
                if not self.entropy:
                    return total
                logs = model.score(features["query"], seen).log_softmax(2)
                return total - self.entropy * (logs.exp() * logs).sum(2).mean()

            return _with(model, upper, criterion)

        # The gradient is taken in two halves, so that one pass both starts the head and trains it.
        for step in range(steps):
            features, pull_back = vjp(embed, lower)[:2] if lower else (embed(lower), None)
            if step == 0 and (first := _prepared(model, episode, features["support"])).weights:
                task = first
            own = task.weights if task else {}
            with exactness():
                at_features, *rest = grad(loss, (0, 1, 2))(features, upper, own)
                gradients: list[Weights] = [pull_back(at_features)[0] if pull_back else {}, *rest]
                rate = self._rate([each for group in gradients for each in group.values()])
            lower, upper, own = (
                {
                    name: weight - self._own(rate, name) * slopes[name]
                    for name, weight in group.items()
                }
                for group, slopes in zip((lower, upper, own), gradients, strict=True)
            )
            task = task and replace(task, weights=own)
        return lower | upper, task

    def _own(self, rate: Tensor | float, name: str) -> Tensor | float:
        key = name.replace(".", "/")
        return rate * (1 + self.rates[key]) if key in self.rates else rate

    def _rate(self, gradients: list[Tensor]) -> Tensor | float:
        if not (self.clip and gradients):
            return self.lr
        length = fsz.root(torch.stack([each.square().sum() for each in gradients]).sum())
        return self.lr * self.clip / length.clamp_min(self.clip)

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
