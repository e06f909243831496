"""Adam without momentum, which is the inner optimiser of Reptile (Nichol et al. 2018)."""

import torch
from torch import Tensor, nn

import fsz
from fsz_plugins.derivatives import Weights

_BETA, _EPSILON = 0.999, 1e-8


class _Squares(nn.Module):
    """One weight's squared gradients so far. `share` is the total weight of that running mean."""

    running_mean: Tensor
    share: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("running_mean", torch.zeros_like(weight))
        self.register_buffer("share", weight.new_zeros(()))


class InnerAdam(nn.ModuleDict):
    """Each episode starts from the buffers here. Only the learner `reptile` moves them."""

    def track(self, weights: Weights) -> None:
        for name, weight in weights.items():
            self[name.replace(".", "/")] = _Squares(weight.detach())

    def directions(self, gradient: Weights, state: Weights) -> Weights:
        """Updates the episode's `state`, which starts empty and takes the buffers' names."""
        directions = {}
        for name, slope in gradient.items():
            key = name.replace(".", "/")
            for buffer, new in (("running_mean", slope.square()), ("share", slope.new_ones(()))):
                first = self[key].get_buffer(buffer) if key in self else torch.zeros_like(new)
                state[f"{key}.{buffer}"] = new.lerp(state.get(f"{key}.{buffer}", first), _BETA)
            mean_square = state[f"{key}.running_mean"] / state[f"{key}.share"]
            directions[name] = slope / (fsz.root(mean_square) + _EPSILON)
        return directions
