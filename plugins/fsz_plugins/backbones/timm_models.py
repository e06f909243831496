"""Any timm model, with its own normalisation and input size."""

from contextlib import suppress
from difflib import get_close_matches
from typing import Any

import timm
import torch
from torch import Tensor

import fsz

_LARGEST_DEFAULT_SIZE = 224
_DATA_IN_TAGS = {
    "lvd142m": "LVD-142M",
    "lvd1689m": "LVD-1689M",
    "laion": "LAION",
    "in22k": "ImageNet-22k",
    "in21k": "ImageNet-21k",
    "in12k": "ImageNet-12k",
    "in1k": "ImageNet-1k",
}


def _config(variant: str) -> Any:
    with suppress(RuntimeError):  # timm's word for an unknown tag
        if timm.is_model(variant):
            return timm.get_pretrained_cfg(variant) or timm.models.PretrainedCfg()
    close = get_close_matches(variant, timm.list_pretrained(), n=1)
    hint = f"Did you mean 'timm/{close[0]}'?" if close else "See timm.list_pretrained()."
    raise fsz.InputError(f"timm has no model '{variant}'. {hint}")


class TimmModel(fsz.Backbone):
    """Pretrained weights stay frozen unless `finetune` is set. Patch tokens serve as maps."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, context: fsz.Context, variant: str, pretrained: bool = True, finetune: bool = False
    ) -> None:
        super().__init__()
        config = _config(variant)
        sized: Any = {"img_size": context.image_shape[-1]} if config.fixed_input_size else {}
        download = pretrained and not context.restoring
        try:
            self.net: Any = timm.create_model(variant, download, num_classes=0, **sized)
        except Exception as error:  # the hub's client raises many unrelated types
            raise fsz.InputError(
                f"Cannot load timm/{variant}: {error}\nIts weights come from huggingface.co. Check "
                "the network, or pass --set backbone.pretrained=false."
            ) from error
        self.net.requires_grad_(finetune or not pretrained)
        self.register_buffer("mean", torch.tensor(config.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(-1, 1, 1))
        if pretrained:
            tag = config.tag or variant
            data = [name for code, name in _DATA_IN_TAGS.items() if code in tag]
            self.pretraining = " and ".join(data) or f"the data of the weights '{tag}'"

    @classmethod
    def image_size(cls, **options: Any) -> int:
        return min(_config(options["variant"]).input_size[-1], _LARGEST_DEFAULT_SIZE)

    def forward(self, images: Tensor) -> Tensor:
        features = self.net.forward_features((images - self.mean) / self.std)
        if features.ndim == 3:
            patches = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
            side = round(patches.shape[1] ** 0.5)
            if side**2 != patches.shape[1]:
                return self.net.forward_head(features, pre_logits=True)
            return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        channels_last = features.ndim == 4 and features.shape[1] != self.net.num_features
        return features.permute(0, 3, 1, 2) if channels_last else features

    def vectors(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)
