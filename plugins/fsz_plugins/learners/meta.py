"""The outer loops of MAML (Finn et al. 2017) and Reptile (Nichol et al. 2018)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

import fsz
from fsz_plugins.derivatives import Weights
from fsz_plugins.gradient_steps import GradientSteps
from fsz_plugins.learners.episodic import OnEpisodes

Outcome = tuple[Tensor, Weights]
"""A loss and a gradient, both summed over some episodes. A buffer descends its own in full."""


@dataclass(kw_only=True)
class _Meta(OnEpisodes):
    """Takes as many of a step's episodes at once as fit. The gradient is the same."""

    def check(self, model: fsz.Model) -> None:
        super().check(model)
        if not isinstance(model.adapter, GradientSteps):
            raise fsz.InputError("MAML and Reptile need --set adapter=gradient-steps.")
        adapter = model.adapter
        from_zero = getattr(model.head, "start", None) == "zero" and not model.embeds_once
        if from_zero and adapter.steps == 1 < adapter.test_steps:
            raise fsz.InputError(
                "One step from a head of zeros never reaches the backbone, so the further steps of "
                "an evaluation would be untrained, and do harm. Pass --set adapter.steps=2, or "
                "--head learned-linear."
            )

    def at_its_smallest(self) -> fsz.Learner:
        return replace(self, episodes=1)

    def of_episodes(self, model: fsz.Model, episodes: fsz.Episodes, labels: Tensor) -> Outcome:
        raise NotImplementedError

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        episodes, labels = self.draw(data, step)
        losses, buffers = [], dict(model.named_buffers())
        changes: Weights = {}
        for loss, gradient in self._in_portions(model, episodes, labels):
            losses.append(loss)
            for name, summed in gradient.items():
                if name in buffers:
                    changes[name] = changes.get(name, 0) + summed / len(episodes)
                    continue
                weight = model.get_parameter(name)
                if weight.grad is None:  # in the weight's own layout, as fused optimisers need
                    weight.grad = torch.zeros_like(weight)
                weight.grad.add_(summed, alpha=1 / len(episodes))
        for name, change in changes.items():
            buffers[name] -= change
        return torch.stack(losses).sum() / len(episodes)

    def _in_portions(
        self, model: fsz.Model, episodes: fsz.Episodes, labels: Tensor
    ) -> Iterator[Outcome]:
        def work(rows: slice) -> Outcome:
            return self.of_episodes(model, episodes[rows], labels[rows])

        assert isinstance(model.adapter, GradientSteps)
        together = model.adapter.together(episodes)
        if together and not episodes.embedded and self._portions.limit == math.inf:
            self._portions.limit = fsz.how_many_fit(partial(work, slice(1)), episodes.mask.device)
        size = len(episodes) if together else 1
        return (outcome for _, outcome in self._portions.of(len(episodes), size, work))

    @cached_property
    def _portions(self) -> fsz.Portions:
        return fsz.Portions(
            "One training episode does not fit in the device's memory. Lower train.ways, "
            "train.shots or adapter.steps with --set, or --image-size."
        )


@dataclass(kw_only=True)
class Maml(_Meta):
    """The gradient of the query loss after adapting. The adapter's `order` decides how exact."""

    def of_episodes(self, model: fsz.Model, episodes: fsz.Episodes, labels: Tensor) -> Outcome:
        loss = model.loss(episodes, labels) * len(episodes)
        weights = {name: w for name, w in model.named_parameters() if w.requires_grad}
        gradients = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
        pairs = zip(weights, gradients, strict=True)
        return loss.detach(), {name: each for name, each in pairs if each is not None}


@dataclass(kw_only=True)
class Reptile(_Meta):
    """The gradient is θ - θ', averaged over episodes. The logged loss is ‖θ - θ'‖², likewise."""

    @torch.no_grad()
    def of_episodes(self, model: fsz.Model, episodes: fsz.Episodes, labels: Tensor) -> Outcome:
        assert isinstance(model.adapter, GradientSteps)
        adapted = model.adapter.adapted_weights(model, episodes)
        weights = dict(model.named_parameters())
        before = weights | dict(model.named_buffers())
        changes = {name: before[name] - each for name, each in adapted.items()}
        length = torch.stack(
            [changes[name].square().sum() for name in changes if name in weights]
        ).sum()
        return length, {name: change.sum(0) for name, change in changes.items()}
