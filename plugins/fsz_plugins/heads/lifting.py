"""Random Fourier features (Rahimi and Recht 2007), for vectors too short for a linear head."""

import math

import torch
from torch import Tensor, nn

import fsz

LENGTH = 1024


class Lifting(nn.Module):
    """Products of its outputs are a mix of Gaussian kernels of the standardised inputs."""

    frequencies: Tensor
    phases: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        widths = torch.logspace(-0.5, 0.5, LENGTH) * dim**0.5
        self.register_buffer("frequencies", torch.randn(dim, LENGTH) / widths)
        self.register_buffer("phases", 2 * math.pi * torch.rand(LENGTH))

    def standard(self, shots: fsz.Shots) -> dict[str, Tensor]:
        """What `forward` needs to know of the support set."""
        origin = shots.mean()
        variances = (
            shots.mean(lambda part: (part.features - origin).square()) + 1e-8 * shots.spread()
        )
        return {"origin": origin, "unit": variances.sqrt()}

    def forward(self, features: Tensor, standard: dict[str, Tensor]) -> Tensor:
        """`[E, N, D]` to `[E, N, LENGTH]`."""
        standardised = (features - standard["origin"]) / standard["unit"]
        return (standardised @ self.frequencies + self.phases).cos()
