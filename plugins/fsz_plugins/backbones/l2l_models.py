"""learn2learn's vision models, from random weights."""

from typing import Literal

from torch import Tensor, nn

import fsz

Variant = Literal["CNN4", "MiniImagenetCNN", "OmniglotCNN", "ResNet12", "WRN28"]


class L2lModel(fsz.Backbone):
    def __init__(self, context: fsz.Context, variant: Variant) -> None:
        super().__init__()
        try:
            from learn2learn.vision import models
        except ImportError as error:
            raise fsz.InputError(
                f"l2l/{variant} needs learn2learn, which pip cannot install on current Python. "
                "Run: python -m fsz_plugins.install_learn2learn"
            ) from error
        channels = context.image_shape[0]
        self.flat = variant in ("CNN4", "MiniImagenetCNN")
        self.channels = 3 if variant == "WRN28" else channels
        # The layers up to each model's own pooling, which fits one image size only.
        if variant == "ResNet12":
            block = max(1, min(5, context.image_shape[-1] // 16))  # DropBlock must fit the last map
            net = models.ResNet12Backbone(channels=channels, dropblock_size=block)
            layers = [net.layer1, net.layer2, net.layer3, net.layer4]
        elif variant == "WRN28":
            net = models.WRN28Backbone()
            layers = [net.conv1, net.layer1, net.layer2, net.layer3, net.bn1, nn.ReLU()]
        else:
            hidden = 32 if variant == "MiniImagenetCNN" else 64
            layers = list(models.ConvBase(hidden, channels, max_pool=self.flat))
        self.layers = nn.Sequential(*layers)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images.expand(-1, self.channels, -1, -1))

    def pool(self, maps: Tensor) -> Tensor:
        return maps.flatten(-3) if self.flat else super().pool(maps)
