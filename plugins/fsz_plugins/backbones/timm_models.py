"""Any timm model, with its own normalisation and input size."""

import copy
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

import fsz
from fsz_plugins.backbones import timm_sources, winograd
from fsz_plugins.backbones import weights as weight_files
from fsz_plugins.backbones.timm_sources import Description, described


class TimmModel(fsz.Backbone):
    """Pretrained weights stay frozen unless `finetune` is set. Patch tokens serve as maps.

    `weights` is a file to take them from. `description` is filled in for a model from the hub or
    from a folder, so that a checkpoint needs neither again.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        context: fsz.Context,
        variant: str,
        pretrained: bool = True,
        finetune: bool = False,
        weights: Path | None = None,
        description: str | None = None,
    ) -> None:
        super().__init__()
        if weights and not pretrained:
            raise fsz.InputError("backbone.weights are pretrained. Leave out backbone.pretrained.")
        about = described(variant, description)
        loaded = pretrained and not context.restoring
        self.net: Any = _network(variant, about, context.image_shape[-1], loaded, weights)
        self.net.requires_grad_(finetune or not pretrained)
        self.register_buffer("mean", torch.tensor(about.config.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(about.config.std).view(-1, 1, 1))
        if weights:
            self.pretraining = weight_files.pretraining_of(weights)
        elif description and pretrained and not variant.startswith("hf-hub:timm/"):
            # Whoever saved it may have trained it further, and kept the tag.
            self.pretraining = f"the data of the weights '{variant.partition(':')[2]}'"
        elif pretrained:
            self.pretraining = timm_sources.pretraining_of(about.config.tag or variant)

    @classmethod
    def pinned_options(cls, **options: Any) -> dict[str, Any]:
        variant = options.get("variant", "")
        if options.get("description") or not timm_sources.lies_outside_timm(variant):
            return {}
        return {"description": timm_sources.pinned_description(variant)}

    @classmethod
    def image_size(cls, **options: Any) -> int:
        return described(options["variant"], options.get("description")).default_size()

    def forward(self, images: Tensor) -> Tensor:
        features = self.net.forward_features((images - self.mean) / self.std)
        if isinstance(features, Tensor) and features.ndim == 4:
            return features.permute(0, 3, 1, 2) if self._is_channels_last(features) else features
        if isinstance(features, Tensor) and features.ndim == 3:
            patches = features[:, getattr(self.net, "num_prefix_tokens", 0) :]
            side = round(patches.shape[1] ** 0.5)
            if side**2 == patches.shape[1]:
                return patches.unflatten(1, (side, side)).permute(0, 3, 1, 2)
        return self.vectors(images)  # it has no one map

    def _is_channels_last(self, maps: Tensor) -> bool:
        channels = self.net.num_features
        return maps.shape[1] != channels and maps.shape[3] == channels

    def vectors(self, images: Tensor) -> Tensor:
        return self.net((images - self.mean) / self.std)

    def for_inference(self, maps: bool) -> fsz.Backbone:
        shared = {id(tensor): tensor for tensor in (*self.parameters(), *self.buffers())}
        faster = copy.deepcopy(self, shared)
        winograd.speed_up_frozen(faster)
        if not maps and _ends_in_its_class_token(faster.net):
            last = faster.net.blocks[-1]
            last.mlp = _OnFirstToken(last.mlp)
        return faster


def _network(variant: str, about: Description, size: int, loaded: bool, file: Path | None) -> Any:
    arguments: dict[str, Any] = about.arguments | {"num_classes": 0}
    if about.config.fixed_input_size:
        arguments["img_size"] = size
    if not loaded:
        return _built(about.architecture, arguments, size)
    if not (file or timm_sources.lies_outside_timm(variant)):
        if not about.config.has_weights:
            raise fsz.InputError(
                f"timm has no pretrained weights for {variant}. Pass --set backbone.weights=FILE, "
                "or --set backbone.pretrained=false to train it."
            )
        return _pretrained(variant, variant, about, arguments, size)

    # timm passes over weights that a file lacks. They show by keeping the same random start.
    with torch.random.fork_rng([]):
        start = _built(about.architecture, arguments, size).state_dict()
    if file:
        weights = weight_files.below_prefix(weight_files.read_weights(file), next(iter(start)))
        arguments["pretrained_cfg_overlay"] = {"state_dict": weights, "custom_load": False}
    network = _pretrained(variant, about.architecture if file else variant, about, arguments, size)
    network.pretrained_cfg.pop("state_dict", None)  # a second copy of the file's weights
    drawn = [
        (name, w) for name, w in network.named_parameters() if w.ndim > 1 and w.max() > w.min()
    ]
    if lacking := [name for name, weight in drawn if weight.equal(start[name])]:
        raise timm_sources.loading_error(variant, ValueError(f"it lacks {fsz.listed(lacking, 3)}"))
    return network


def _pretrained(
    variant: str, name: str, about: Description, arguments: dict[str, Any], size: int
) -> Any:
    try:
        return timm.create_model(name, pretrained=True, **arguments)
    except Exception as error:  # the hub's client and the readers raise many unrelated types
        _built(about.architecture, arguments, size)  # to blame the size, if that is the cause
        raise timm_sources.loading_error(variant, error) from error


def _built(architecture: str, arguments: dict[str, Any], size: int) -> Any:
    try:
        return timm.create_model(architecture, **arguments)
    except (AssertionError, ValueError, TypeError, ZeroDivisionError) as error:
        raise fsz.InputError(
            f"timm cannot build {architecture} for images of {size} px. Leave out --image-size to "
            f"use the model's own. It said: {error!r}"
        ) from error


def _ends_in_its_class_token(net: Any) -> bool:
    plain = type(net) is VisionTransformer and type(net.blocks[-1]) is Block
    return plain and net.global_pool == "token" and net.attn_pool is None


class _OnFirstToken(nn.Module):
    """For the last block's MLP, of whose outputs only the class token's is ever read."""

    def __init__(self, mlp: nn.Module) -> None:
        super().__init__()
        self.mlp = mlp

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(tokens[:, :1])
