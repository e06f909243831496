"""Models of images and text in OpenCLIP's form, such as SigLIP and CLIP.

The image tower is a timm model like any other. The text tower is loaded only to read new names,
and is no part of a checkpoint.
"""

import json
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

import fsz
from fsz_plugins.backbones import timm_sources
from fsz_plugins.backbones.timm_models import TimmModel
from fsz_plugins.backbones.weights import Undrawn

_CONFIG = "open_clip_config.json"
_WEIGHTS = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
_SIZES_OF_A_VIT = {"image_size", "layers", "width", "head_width", "mlp_ratio", "patch_size"}


class OpenClip(TimmModel):
    """The variant is a repository of the hub, such as `timm/ViT-B-16-SigLIP`, or a folder."""

    reads_text = whole_images = True
    family = "open_clip"

    @classmethod
    def pinned_options(cls, **options: Any) -> dict[str, Any]:
        if options.get("description"):
            return {}
        return {"description": _image_tower(options["variant"])}

    def weights_file(self, variant: str) -> Path | None:
        return _file(variant, *_WEIGHTS)

    def pretraining_of(self, variant: str, about: timm_sources.Description) -> str:
        name = Path(variant).name.lower()
        if "siglip" in name and variant.startswith("timm/"):
            return timm_sources.pretraining_of("webli")
        return timm_sources.pretraining_of(name.replace("-", "_").replace(".", "_"), variant)

    def text_vectors(self, texts: Sequence[str]) -> Tensor:
        model, tokenize = _text_tower(self.variant)
        vectors = model.encode_text(tokenize(list(texts)))
        return torch.nn.functional.pad(vectors, (0, sum(self.vector_pieces[0][1:])))


def _file(variant: str, *names: str) -> Path:
    """The first of these that the repository or the folder has."""
    folder = Path(variant).expanduser()
    if folder.is_dir():
        if found := [folder / name for name in names if (folder / name).is_file()]:
            return found[0]
        raise fsz.InputError(
            f"There is no {names[0]} in '{variant}'. Copy it from the model's page."
        )
    errors = []
    for name in names:
        try:
            return Path(hf_hub_download(variant, name))
        except Exception as error:  # the hub's client raises many unrelated types
            errors.append(error)
    raise fsz.InputError(
        f"Cannot get {names[0]} of open_clip/{variant}: {timm_sources.cause_of(errors[0])}. Check "
        "the name and the network. It must be a model in OpenCLIP's form, such as "
        "open_clip/timm/ViT-B-16-SigLIP, or a folder with its files, as open_clip/FOLDER."
    ) from errors[0]


def _image_tower(variant: str) -> str:
    """As `timm_sources.described` takes it."""
    try:
        config = json.loads(_file(variant, _CONFIG).read_bytes())
        model, inputs = config["model_cfg"], config["preprocess_cfg"]
        size = model["vision_cfg"]["image_size"]
        pinned = {"input_size": [3, size, size], "mean": inputs["mean"], "std": inputs["std"]}
        tower = _in_timms_terms(model)
    except (json.JSONDecodeError, KeyError, TypeError):
        raise fsz.InputError(f"The {_CONFIG} of '{variant}' is damaged. Copy it again.") from None
    if tower is None:
        raise fsz.InputError(
            f"The image tower of '{variant}' is neither CLIP's nor SigLIP's vision transformer. "
            "Choose such a model, or its image tower alone from timm's list."
        )
    architecture, arguments, projection = tower
    return json.dumps([architecture, arguments, pinned | {"fixed_input_size": True}, projection])


def _in_timms_terms(model: dict[str, Any]) -> tuple[str, dict[str, Any], int] | None:
    """The architecture, its arguments, and the length of its projection into the text's space."""
    vision = model["vision_cfg"]
    if name := vision.get("timm_model_name"):
        if not (name.startswith("vit_") and vision.get("timm_proj") == "none"):
            return None
        return name, {"global_pool": vision["timm_pool"], **vision.get("timm_model_kwargs", {})}, 0
    if vision.keys() - _SIZES_OF_A_VIT or not isinstance(vision["layers"], int):
        return None
    arguments = {
        "patch_size": vision["patch_size"],
        "embed_dim": vision["width"],
        "depth": vision["layers"],
        "num_heads": vision["width"] // vision.get("head_width", 64),
        "mlp_ratio": vision.get("mlp_ratio", 4.0),
        "act_layer": "quick_gelu" if model.get("quick_gelu") else "gelu",
    }
    return "vit_base_patch16_clip_224", arguments, model["embed_dim"]


@lru_cache(1)
def _text_tower(variant: str) -> tuple[Any, Callable[[list[str]], Tensor]]:
    import open_clip

    config = _file(variant, _CONFIG)
    _file(variant, *_WEIGHTS)  # it then lies beside the config
    place = f"local-dir:{config.parent}"
    try:
        with Undrawn():
            model = open_clip.create_model(place, require_pretrained=True).eval()
    except (RuntimeError, ImportError) as error:
        raise fsz.InputError(
            f"Cannot load the text tower of '{variant}': {timm_sources.cause_of(error)}. To do "
            "without names, pass --set head.names=false."
        ) from error
    del model.visual
    text = json.loads(config.read_bytes())["model_cfg"]["text_cfg"]
    if "hf_tokenizer_name" not in text:
        return model, open_clip.get_tokenizer(place)
    return model, _tokenizer(variant, text)


def _tokenizer(variant: str, config: dict[str, Any]) -> Callable[[list[str]], Tensor]:
    """OpenCLIP's own needs all of transformers, for this one file."""
    from open_clip.tokenizer import get_clean_fn
    from tokenizers import Padding, Tokenizer, Truncation

    clean = get_clean_fn(config.get("tokenizer_kwargs", {}).get("clean", "whitespace"))
    tokenizer = Tokenizer.from_file(str(_file(variant, "tokenizer.json"))).compile()
    filler = json.loads(_file(variant, "tokenizer_config.json").read_bytes())["pad_token"]
    length = config["context_length"]
    padding = Padding(pad_id=tokenizer.token_to_id(filler) or 0, length=length)

    def tokenize(texts: list[str]) -> Tensor:
        cleaned = [clean(text) for text in texts]
        encoded = tokenizer.encode_batch(cleaned, padding=padding, truncation=Truncation(length))
        return torch.tensor([each.ids for each in encoded])

    return tokenize
