"""Runs the commands and the code that the docs show, on a small budget and stand-in data."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fsz
from conftest import PRETRAINED, ROOT, draw_images, require_download
from fsz.search.proposals import Proposals
from fsz.settings.request import RunOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(
    r"(?:^`([\w.]+)`:\n\n)?^```(sh|python|toml|csv)\n(.*?)^```", re.DOTALL | re.MULTILINE
)


class StandIn(fsz.Source):
    """Enough classes for 50 ways, with the default dataset's form."""

    image_size, channels = 28, 1

    def samples(self):
        random = np.random.default_rng(0)
        for label in range(64):
            split = "train" if label < 10 else "val" if label < 14 else "test"
            for number in range(6):
                image = random.integers(0, 255, (28, 28), np.uint8)
                yield fsz.Sample(image, f"c{label}", f"{label}/{number}", f"g{label % 3}", split)


@pytest.fixture
def small_budget(monkeypatch, tiny_clip):
    parse = RunOptions.parse
    monkeypatch.setattr("fsz_plugins.datasets.glyphs.Glyphs", StandIn)

    def smaller(given):
        given = dict(given)
        if given.keys() == {"image_size"}:  # a row's, which is only checked
            return parse(given)
        large = given.get("method", "") in (None, *PRETRAINED) and not given.get("backbone")
        if (large and not given.get("checkpoint")) or "open_clip/" in str(given.get("backbone")):
            given["backbone"] = tiny_clip
            tunes = given.get("method") in ("pmf", "lora")
            changes = {"backbone.lora": 1, "adapter.steps": 1} if tunes else {}
            given["set"] = (given.get("set") or {}) | changes
        if "classes" in given and "dataset" not in given:  # a classifier's
            given |= {"image_size": 32} if str(given["backbone"]).startswith("timm/") else {}
            return parse(given)
        if given.get("dataset") != "photos":
            given |= {"dataset": "glyphs", "data_dir": None}
        if given.get("train_dataset"):
            given["train_dataset"] = "glyphs"
        if given.get("protocol") != "supervised":
            given["episodes"] = 2
        if not given.get("checkpoint"):
            given["steps"] = 1
            if str(given.get("backbone")).startswith("timm/"):
                given["image_size"] = 32
        return parse(given)

    monkeypatch.setattr(RunOptions, "parse", smaller)
    monkeypatch.setattr("fsz.api.tuning.Proposals", lambda s, _, own: Proposals(s, 2, own))
    draw_images(Path("photos"), "abc", images=4)
    draw_images(Path("other-photos"), "abc", images=2, seed=1)
    draw_images(Path("more-photos"), "d", images=2, seed=2)
    Path("new-photos").mkdir()
    Image.new("RGB", (50, 40), "teal").save("new-photos/0.png")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.stem,
)
def test_a_pages_examples_run(page, cli, small_budget, monkeypatch, tmp_path):
    for file, language, code in BLOCK.findall(page.read_text("utf-8")):
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line.rpartition("&&")[2], comments=True)
            if Path(program).name == "fsz":
                for backbone in (word for word in arguments if word.startswith("timm/")):
                    require_download(backbone)
                outcome = cli(*arguments)
                assert outcome.status == 0, f"{line}\n{outcome.out}{outcome.err}"
            elif program == "pip":
                pip = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
                subprocess.run([*pip, "--target", "site", arguments[-1]], check=True)
                monkeypatch.syspath_prepend(tmp_path / "site")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]+)(?:#([^)]+))?\)", page.read_text("utf-8")):
        assert (page.parent / target).exists()
        if anchor:
            titles = re.findall(
                r"^#+ (.*)", (page.parent / target).read_text("utf-8"), re.MULTILINE
            )
            assert anchor in [title.lower().replace(" ", "-") for title in titles]


def test_the_table_of_methods_is_the_registrys():
    written = runpy.run_path(str(ROOT / "docs/methods/write_table.py"))["text"]()
    assert written == (ROOT / "docs/methods/README.md").read_text("utf-8")
