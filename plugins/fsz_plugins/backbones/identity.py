"""No network at all."""

from torch import Tensor

import fsz


class Identity(fsz.Backbone):
    def forward(self, images: Tensor) -> Tensor:
        return images.flatten(1)
