import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

import fsz
import fsz.cli
from fsz.plugins.registry import Registry

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")

# Two workers share the cores, as do the processes that they start.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

ROOT = Path(__file__).parent.parent
SMALL = {"backbone.width": 8}
ZOO = [row.name for row in Registry().listing("methods") if "measured" in row.target]
FROM_SCRATCH = sorted([*ZOO, "classifier"])
PRETRAINED = sorted(set(Registry().names("methods")) - set(FROM_SCRATCH))


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() or torch.mps.is_available()):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("FSZ_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("FSZ_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("set FSZ_TEST_DATA to a folder with the real images and split files")
    return folder


def draw_images(root, classes, images=8, side=28, noise=35, seed=0):
    """Noisy copies of one blocky pattern for each class folder."""
    random = np.random.default_rng(seed)
    for name in classes:
        pattern = np.kron(random.uniform(70, 185, (4, 4, 3)), np.ones((side // 4, side // 4, 1)))
        (root / name).mkdir(parents=True)
        for number in range(images):
            tint = random.normal(0, noise / 5, 3)
            pixels = (pattern + tint + random.normal(0, noise, pattern.shape)).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(root / name / f"{number}.png")
    return root


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """30 classes in 5 coarse ones: 19 for training, 5 for validation and 6 for testing."""
    names = [f"group{i % 5}/kind{i}" for i in range(30)]
    return draw_images(tmp_path_factory.mktemp("data") / "photos", names)


@pytest.fixture
def run(photos):
    """`fsz.run` with a narrow network, on the CPU, for a few steps."""

    def call(method="protonet", set=None, **options):
        defaults = {"dataset": photos, "device": "cpu", "shots": 2}
        if options.get("protocol") != "supervised":
            defaults |= {"episodes": 20, "ways": 3}
        if "checkpoint" in options:
            return fsz.run(set=set, **defaults | options)
        narrow = {} if "backbone" in options else SMALL
        return fsz.run(method, set=narrow | (set or {}), **{"steps": 3} | defaults | options)

    return call


@pytest.fixture(scope="session")
def tiny_clip(tmp_path_factory):
    """The name of a backbone of images and text, with random weights."""
    import open_clip
    from safetensors.torch import save_file

    folder = tmp_path_factory.mktemp("tiny+clip")
    config = {
        "embed_dim": 12,
        "quick_gelu": True,
        "vision_cfg": {
            "image_size": 16,
            "layers": 3,
            "width": 16,
            "head_width": 8,
            "patch_size": 4,
        },
        "text_cfg": {"context_length": 12, "width": 8, "heads": 2, "layers": 1},
    }
    inputs = {"mean": [0.4, 0.5, 0.6], "std": [0.2, 0.3, 0.25]}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        save_file(open_clip.CLIP(**config).state_dict(), folder / "open_clip_model.safetensors")
    text = json.dumps({"model_cfg": config, "preprocess_cfg": inputs})
    (folder / "open_clip_config.json").write_text(text)
    return f"open_clip/{folder}"


def features(classes=12, images=10, dim=6, spread=1.0, seed=0, **extra):
    random = np.random.default_rng(seed)
    labels = np.repeat(np.arange(classes), images)
    vectors = random.normal(size=(classes, dim))[labels]
    vectors += spread * random.normal(size=vectors.shape)
    return fsz.Features(vectors, [f"c{label:03}" for label in labels], **extra)


def plan_of(**options):
    from fsz.plan.planning import make_plan
    from fsz.settings.request import RunOptions

    parsed = RunOptions.parse({"method": "protonet", "device": "cpu"} | options)
    return make_plan(parsed, Registry(parsed.plugins or ()))


def weights_of(result):
    from fsz.runtime.tensors import below, load_tensors

    return below(load_tensors(result.directory / "model.safetensors")[0], "model")


def same_weights(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)


def require_download(backbone, file="model.safetensors"):
    """Only weights that cannot be fetched are a reason to skip, and no other error."""
    import huggingface_hub

    import fsz_plugins.backbones.timm_sources  # noqa: F401, it caps the client's timeout

    try:
        huggingface_hub.hf_hub_download(backbone, file)
    except OSError as error:
        pytest.skip(f"{backbone} cannot be downloaded: {error}")


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fsz", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            fsz.cli.main()
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return call


def pdflatex(file):
    """Returns its log."""
    if not (shutil.which("pdflatex") or os.environ.get("CI")):
        pytest.skip("pdflatex is not installed")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", file]
    done = subprocess.run(command, capture_output=True, encoding="latin-1")
    assert done.returncode == 0, done.stdout[-800:]
    return done.stdout


def compile_in_two_columns(table, environment="table"):
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}\begin{document}Text."
        rf"\begin{{{environment}}}\small\input{{{table}}}\end{{{environment}}}\end{{document}}"
    )
    assert "Overfull" not in pdflatex("paper.tex")
