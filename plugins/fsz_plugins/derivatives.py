"""Gradients with respect to named weights, inside vmap or outside it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call, vjp

Weights = dict[str, Tensor]


def is_batched(tensor: Tensor) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


def with_pull_back(
    function: Callable[[Weights], Weights], inputs: Weights, batched: bool
) -> tuple[Weights, Callable[[Weights], Weights]]:
    """The outputs, and a function from a gradient at them to the gradient at the inputs.

    That is `torch.func.vjp`, which vmap needs. Elsewhere, plain autograd costs less an operator.
    """
    if batched:
        outputs, pull_back = vjp(function, inputs)[:2]
        return outputs, lambda at_outputs: pull_back(at_outputs)[0]

    within_a_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each gets a node of its own, so that no gradient flows from one input to another.
        own = {
            name: x.view_as(x)
            if within_a_graph and x.requires_grad
            else x.detach().requires_grad_()
            for name, x in inputs.items()
        }
        outputs = function(own)

    def by_autograd(at_outputs: Weights) -> Weights:
        gradients = torch.autograd.grad(
            list(outputs.values()),
            list(own.values()),
            [at_outputs[name] for name in outputs],
            retain_graph=within_a_graph,
            create_graph=torch.is_grad_enabled(),
            materialize_grads=True,
        )
        return dict(zip(own, gradients, strict=True))

    return outputs, by_autograd


def under_weights(model: nn.Module, weights: Weights, function: Callable[[], Any]) -> Any:
    """Call any function of the model while it has these weights in place of its own."""
    if not weights:
        return function()
    named = {f"model.{name}": weight for name, weight in weights.items()}
    return functional_call(_Bound(model), named, (function,))


class _Bound(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()
