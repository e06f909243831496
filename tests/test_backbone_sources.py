"""timm's models, and weights from files and folders."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import save_file
from timm.models._hub import save_for_hf
from torch.testing import assert_close

import fsz
from conftest import SMALL, plan_of, require_download, weights_of
from fsz_plugins.backbones.timm_sources import described, pretraining_of

RANDOM = {"backbone.pretrained": False}


def backbone_of(photos, name, settings=None, **options):
    return plan_of(dataset=photos, backbone=name, set=settings, **options).model.backbone


@pytest.mark.parametrize("name", ["coat_tiny", "efficientvim_m1", "halonet26t"])
def test_models_of_unusual_outputs_or_sizes_embed(photos, name):
    model = plan_of(dataset=photos, backbone=f"timm/{name}", set=RANDOM).model
    assert model.embed(torch.rand(1, *model.context.image_shape)).shape == (1, model.context.dim)


def test_the_default_size_is_224_only_where_a_model_takes_it():
    sizes = {
        "vit_small_patch14_dinov2": 224,
        "efficientnet_b4": 224,
        "test_resnet": 160,
        "halonet26t": 256,
        "swinv2_tiny_window16_256": 256,
        "maxvit_tiny_tf_384": 384,
    }
    assert {name: described(name, None).default_size() for name in sizes} == sizes


def test_a_size_that_a_model_cannot_take_is_named(photos):
    with pytest.raises(fsz.InputError, match="--image-size"):
        backbone_of(photos, "timm/halonet26t", RANDOM, image_size=100)


def test_maps_may_be_narrower_than_vectors(run):
    few = {"train": {"ways": 2, "shots": 2, "validations": 0}}
    result = run("ld-protonet+hierarchy", RANDOM | few, backbone="timm/mobilenetv3_small_050")
    assert weights_of(result)["wrappers.hierarchy.mlp.weight"].shape[1] == 288


@pytest.mark.parametrize(
    ("tag", "data"),
    [
        ("a1_in1k", "ImageNet-1k"),
        ("openai_ft_in1k", "OpenAI's WIT-400M and ImageNet-1k"),
        ("fb_swsl_ig1b_ft_in1k", "Instagram photos and ImageNet-1k"),
        ("ns_jft_in1k", "JFT-300M and ImageNet-1k"),
        ("clip_laion2b_augreg_ft_in12k_in1k", "LAION and ImageNet-12k and ImageNet-1k"),
        ("clip_ft_in1k", "ImageNet-1k and other data ('clip_ft_in1k')"),
        ("gemma3n", "the data of the weights 'gemma3n'"),
    ],
)
def test_a_tag_names_all_the_data_behind_it(tag, data):
    assert pretraining_of(tag) == data


def test_a_folder_gives_a_model_whose_checkpoint_needs_it_no_more(run, photos):
    network = timm.create_model("test_vit").eval()
    save_for_hf(network, Path("my model"), safe_serialization=True)
    backbone = backbone_of(photos, "timm/local-dir:my model", image_size=160)
    assert_close(backbone.net.cls_token, network.cls_token)
    first = run(backbone="timm/local-dir:my model", image_size=32)
    assert (first.stages, first.pretraining) == ([], "the data of the weights 'my model'")
    shutil.rmtree("my model")
    assert run(checkpoint=first.directory).accuracy == first.accuracy


def test_the_hubs_name_for_a_model_gives_the_same_one(photos):
    require_download("timm/resnet18.a1_in1k")
    names = ("timm/resnet18.a1_in1k", "timm/hf-hub:timm/resnet18.a1_in1k")
    plain, from_hub = (backbone_of(photos, name, image_size=32) for name in names)
    assert_close(plain.state_dict(), from_hub.state_dict())
    assert plain.pretraining == from_hub.pretraining == "ImageNet-1k"


@pytest.mark.parametrize("form", ["plain", "safetensors", "wrapped"])
@pytest.mark.parametrize("name", ["conv4", "resnet12", "inknet", "timm/test_resnet"])
def test_weights_come_from_a_file(photos, name, form):
    narrow = {"backbone.widths": [4, 4]} if name == "resnet12" else {}
    if name.startswith("timm/"):
        saved = timm.create_model("test_resnet", num_classes=7).state_dict()
    else:
        saved = backbone_of(photos, name, narrow, train_seed=1).state_dict()
    file = "w.safetensors" if form == "safetensors" else "w.pth"
    if form == "safetensors":
        save_file({key: value.contiguous() for key, value in saved.items()}, file)
    elif form == "wrapped":
        torch.save({"epoch": 3, "model": {f"module.net.{k}": v for k, v in saved.items()}}, file)
    else:
        torch.save(saved, file)
    backbone = backbone_of(photos, name, narrow | {"backbone.weights": file})
    loaded = getattr(backbone, "net", backbone).state_dict()
    assert all(weight.equal(saved[key]) for key, weight in loaded.items())
    assert not any(weight.requires_grad for weight in backbone.parameters())
    assert file in backbone.pretraining


def test_a_runs_weights_serve_another_method_but_not_on_its_training_classes(run):
    lent = SMALL | {"backbone.weights": run().directory / "model.safetensors"}
    assert not run("simpleshot", lent).stages
    with pytest.raises(fsz.InputError, match="trained or selected on"):
        run(set=lent, split="all")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("name", ["conv4", "timm/test_resnet", "timm/local-dir:folder"])
def test_a_weights_file_runs_no_code(photos, name):
    save_for_hf(timm.create_model("test_resnet"), Path("folder"), safe_serialization=False)
    torch.save({"model": Trap()}, "folder/pytorch_model.bin")
    settings = {} if "local" in name else {"backbone.weights": "folder/pytorch_model.bin"}
    with pytest.raises(fsz.InputError) as refusal:
        backbone_of(photos, name, settings)
    assert not Path("ran").exists()
    assert "network" not in str(refusal.value)


@pytest.mark.parametrize(
    ("name", "weights", "cause"),
    [
        ("timm/local-dir:nowhere", None, "no config.json in 'nowhere'"),
        ("timm/local-dir:foreign", None, "is not timm's"),
        ("timm/owner/model", None, "Pass timm/hf-hub:OWNER/NAME"),
        ("timm/resnet200", None, "no pretrained weights"),
        ("timm/test_resnet", "absent.pth", "'absent.pth' is none"),
        ("timm/test_resnet", "other.pth", "were made for this model"),
        ("conv4", "other.pth", "no weights that fit"),
    ],
)
def test_a_loading_error_names_its_own_cause(photos, name, weights, cause):
    Path("foreign").mkdir()
    Path("foreign/config.json").write_text(json.dumps({"model_type": "vit"}))
    torch.save({"other.weight": torch.ones(3)}, "other.pth")
    with pytest.raises(fsz.InputError, match=cause):
        backbone_of(photos, name, weights and {"backbone.weights": weights})


def test_only_a_failed_download_blames_the_network(photos, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "empty")
    with pytest.raises(fsz.InputError, match="Check the network"):
        backbone_of(photos, "timm/test_resnet")
