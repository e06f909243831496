"""The outer loops of MAML (Finn et al. 2017) and Reptile (Nichol et al. 2018)."""

from dataclasses import dataclass

import torch
from torch import Tensor

import fsz
from fsz_plugins.gradient_steps import GradientSteps
from fsz_plugins.learners.episodic import OnEpisodes


@dataclass(kw_only=True)
class _Meta(OnEpisodes):
    def check(self, model: fsz.Model) -> None:
        super().check(model)
        if not isinstance(model.adapter, GradientSteps):
            raise fsz.InputError("MAML and Reptile need --set adapter=gradient-steps.")


@dataclass(kw_only=True)
class Maml(_Meta):
    """The gradient of the query loss after adapting. The adapter's `order` decides how exact."""

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        episodes, labels = self.draw(data, step)
        assert isinstance(model.adapter, GradientSteps)
        # Episodes that adapt one by one also go back one by one, which frees their graphs.
        size = len(episodes) if model.adapter.together(episodes) else 1
        losses = []
        for start in range(0, len(episodes), size):
            rows = slice(start, start + size)
            losses.append(model.loss(episodes[rows], labels[rows]) * size / len(episodes))
            losses[-1].backward()
        return torch.stack(losses).sum()


@dataclass(kw_only=True)
class Reptile(_Meta):
    """The gradient is θ - θ', averaged over episodes. The logged loss is its squared length."""

    @torch.no_grad()
    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        assert isinstance(model.adapter, GradientSteps)
        length = torch.zeros((), device=data.device)
        for name, adapted in model.adapter.adapted_weights(model, self.draw(data, step)[0]).items():
            weight = model.get_parameter(name)
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
            weight.grad += (change := weight - adapted.mean(0))
            length += change.square().sum()
        return length
