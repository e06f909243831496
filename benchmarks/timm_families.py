"""Builds the first small model of each of timm's families, and embeds with it."""

import warnings

import timm
import torch

import fsz
from fsz.model.model import Model
from fsz.model.precision import encoder
from fsz.model.recipe import method_settings
from fsz.plugins.registry import Registry
from fsz.settings.request import RunOptions

SMALL = 6e6


def weights_of(name):
    try:
        with torch.device("meta"):
            return sum(weight.numel() for weight in timm.create_model(name).parameters())
    except (RuntimeError, NotImplementedError):  # it computes while it is built
        return 10 * SMALL


def smallest(family):
    sizes = {}
    for name in timm.list_models(module=family)[:40]:
        sizes[name] = weights_of(name)
        if sizes[name] < SMALL:
            break
    return min(sizes, key=sizes.get)


def outcome(name):
    options = {"backbone": f"timm/{name}", "set": {"backbone.pretrained": False}}
    settings = method_settings(Registry(), RunOptions.parse({"method": "protonet"} | options))
    size = settings.backbone.target.image_size(**settings.backbone.options)
    model = Model("protonet", settings, fsz.Context((3, size, size), (), ())).requires_grad_(False)
    images = torch.rand(1, 3, size, size).contiguous(memory_format=torch.channels_last)
    features = encoder(model, "float32", images.device)(images)
    assert features.shape == (1, model.context.dim)
    assert features.isfinite().all()
    return f"{size} px | {model.context.dim} | {model.context.map_shape or 'none'}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print("| Model | Size | Features | Maps |\n|---|---|---|---|")
    for name in map(smallest, timm.list_modules()):
        try:
            print(f"| {name} | {outcome(name)} |", flush=True)
        except fsz.InputError as refusal:
            print(f"| {name} | refused: {refusal} |", flush=True)
