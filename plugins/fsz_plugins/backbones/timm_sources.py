"""What is known of a timm model before it is built: from timm's list, the hub or a folder."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import timm
from huggingface_hub import constants
from timm.models import PretrainedCfg, load_model_config_from_hf
from timm.models._hub import load_model_config_from_path  # its twin for folders has no public name

import fsz

# Mirrors of the hub advise a timeout of decades, which overflows its client's wait for a socket.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, 86_400)

_HUB, _FOLDER = "hf-hub:", "local-dir:"
_PINNED = ("input_size", "fixed_input_size", "min_input_size", "mean", "std", "tag")
_LARGEST_DEFAULT_SIZE = 224
_ANY_SIZE = ("vision_transformer", "vision_transformer_hybrid", "deit", "eva", "beit")
"""Their position embeddings are resampled to another size. Windows and halos are not."""
_DATA_IN_TAGS = {
    "in1k": "ImageNet-1k",
    "in12k": "ImageNet-12k",
    "inw?21k": "ImageNet-21k",
    "in22k": "ImageNet-22k",
    "lvd142m": "LVD-142M",
    "lvd1689m": "LVD-1689M",
    "sat493m": "SAT-493M",
    "laion.*": "LAION",
    "openai": "OpenAI's WIT-400M",
    "datacomp.*": "DataComp",
    "dfn.*": "DFN",
    "metaclip.*": "MetaCLIP's data",
    "merged2b": "Merged-2B",
    "m3[08]m": "EVA's merged sets",
    "webli|pali2?": "WebLI",
    "jft": "JFT-300M",
    "yfcc.*": "YFCC",
    "cc12m": "CC12M",
    "sa1b": "SA-1B",
    "ig1b|swag|seer": "Instagram photos",
}
_MORE_THAN_IT_NAMES = "clip|mclip2?|ssld|usi|green|teacher"
"""Words for training with other data, or with a teacher that had other data."""


@dataclass(frozen=True)
class Description:
    architecture: str
    arguments: dict[str, Any]
    config: PretrainedCfg
    projection: int = 0
    """The length that a last linear layer gives the vectors, if it is part of the network."""

    def default_size(self) -> int:
        """Its own, or 224 px if that is less and the model takes it."""
        family = timm.model_entrypoint(self.architecture).__module__.rpartition(".")[2]
        own, least = self.config.input_size[-1], (self.config.min_input_size or (0,))[-1]
        if self.config.fixed_input_size and family not in _ANY_SIZE:
            return own
        return max(least, min(own, _LARGEST_DEFAULT_SIZE))


def lies_outside_timm(variant: str) -> bool:
    return variant.startswith((_HUB, _FOLDER))


def described(variant: str, pinned: str | None) -> Description:
    if pinned:
        architecture, arguments, config, *projection = json.loads(pinned)
        return Description(architecture, arguments, PretrainedCfg(**config), *projection)
    with suppress(RuntimeError):  # timm's word for an unknown tag
        if timm.is_model(variant):
            return Description(variant, {}, timm.get_pretrained_cfg(variant) or PretrainedCfg())
    close = get_close_matches(variant, timm.list_pretrained(), n=1)
    hint = f"Did you mean 'timm/{close[0]}'?" if close else "See timm.list_pretrained()."
    if re.search("CLIP|SigLIP", variant):
        hint = f"For a model of images and text from the hub, pass open_clip/timm/{variant}."
    if "/" in variant or Path(variant).exists():
        hint = (
            f"Pass timm/{_HUB}OWNER/NAME for the hub, timm/{_FOLDER}FOLDER for a folder, or "
            "--set backbone.weights=FILE beside a model's name."
        )
    raise fsz.InputError(f"timm has no model '{variant}'. {hint}")


def pinned_description(variant: str) -> str:
    """All of its config.json that building it again needs, as text."""
    place = variant.partition(":")[2]
    on_hub = variant.startswith(_HUB)
    if not (on_hub or (Path(place) / "config.json").is_file()):
        raise fsz.InputError(
            f"There is no config.json in '{place}'. Copy it there from the model's page, or name "
            "the model and its weights, as in --backbone timm/resnet18 --set backbone.weights=FILE."
        )
    try:
        read: Any = load_model_config_from_hf if on_hub else load_model_config_from_path
        config, architecture, arguments = read(place)
    except (KeyError, json.JSONDecodeError):
        raise fsz.InputError(
            f"The config.json of '{place}' is not timm's. Choose a model that was saved for timm."
        ) from None
    except Exception as error:  # the hub's client raises many unrelated types
        raise loading_error(f"timm/{variant}", error) from error
    if not timm.is_model(architecture):
        raise fsz.InputError(f"'{place}' is a {architecture}, which timm lacks. Upgrade timm.")
    return json.dumps([architecture, arguments, {k: config[k] for k in _PINNED if k in config}])


def cause_of(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def loading_error(name: str, error: Exception) -> fsz.InputError:
    """Only a failure to reach the hub is the network's fault."""
    cause = cause_of(error)
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    library = type(error).__module__.partition(".")[0]
    if status in (401, 403, 404):
        cause = f"the hub answered {status}"
        advice = (
            "huggingface.co lacks that file, or will not give it to you. Check the name, and for a "
            "gated model accept its terms and run `hf auth login`."
        )
    elif _FOLDER not in name and library.startswith(("huggingface", "http", "urllib")):
        advice = (
            "Its weights are downloaded. Check the network, or copy them here and pass --set "
            "backbone.weights=FILE."
        )
    else:
        advice = "Check that the weights are whole, and were made for this model and --image-size."
    return fsz.InputError(f"Cannot load {name}: {cause}. {advice}")


def pretraining_of(tag: str, name: str = "") -> str:
    """The data that a tag such as `openai_ft_in1k` names, in its order."""

    def named_in(words: list[str]) -> list[str]:
        pairs = _DATA_IN_TAGS.items()
        return [name for word in words for code, name in pairs if re.fullmatch(code, word)]

    words = tag.split("_")
    named = list(dict.fromkeys(named_in(words)))
    if not named:
        return f"the data of the weights '{name or tag}'"
    only_imagenet = all(name.startswith("ImageNet") for name in named)
    if only_imagenet and any(re.fullmatch(_MORE_THAN_IT_NAMES, word) for word in words):
        named.append(f"other data ('{tag}')")
    return " and ".join(named)
