"""Intra-class local descriptor-based prototypes, section 4 of that paper."""

import torch
from pydantic import PositiveFloat
from torch import Tensor

import fsz


class LocalDescriptor(fsz.Prototypes):
    """At each position of the map, a shot counts more the nearer it is to its class's others."""

    needs_maps = True

    def __init__(self, temperature: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.temperature = temperature

    def weights(self, support: Tensor, mask: Tensor) -> Tensor:
        """`[E, W, S, C, H, W]` to `[E, W, S, H, W]`: softmax over i of -Σⱼ ‖Lᵢ - Lⱼ‖."""
        shots = mask.shape[2]
        descriptors = support.permute(0, 1, 4, 5, 2, 3)
        # Distances from a matrix product lose their small values unless the points are centred.
        descriptors = (descriptors - descriptors.mean(4, keepdim=True)).flatten(0, 3)
        distances = fsz.root(fsz.squared_distances(descriptors, descriptors))
        distances = distances.reshape(*mask.shape[:2], *support.shape[-2:], shots, shots)
        present = mask[:, :, None, None]
        others = present[..., None, :] & ~torch.eye(shots, dtype=torch.bool, device=mask.device)
        similarity = -(distances * others).sum(-1) / self.temperature
        return similarity.masked_fill(~present, -torch.inf).softmax(-1).movedim(-1, 2)

    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        if mask.shape[2] <= 2:  # the weights are equal, so this is ProtoNet to the last bit
            prototypes = fsz.masked_mean(support, mask)
        else:
            prototypes = (self.weights(support, mask).unsqueeze(3) * support).sum(2)
        return prototypes.unsqueeze(2), mask.any(2, keepdim=True)

    def exhibit(self, task: fsz.Task) -> dict[str, Tensor]:
        return {"descriptor_weights": self.weights(task.support, task.mask)[0]}
