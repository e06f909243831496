"""The published datasets: downloads, the forms that users hold, and the real files if present."""

import hashlib
import http.server
import io
import json
import os
import pickle
import tarfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import fsz
from fsz.data.loading import DataRequest, load_dataset
from fsz.plugins.registry import Registry
from fsz_plugins.datasets import cifar, cub, glyphs, imagenet, omniglot
from fsz_plugins.datasets.pickles import load_pickle

CONTENT = os.urandom(50_000)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    import pooch

    retrieve = pooch.retrieve

    def guarded(url, *arguments):
        if not url.startswith("http://127.0.0.1:"):
            raise ConnectionError
        return retrieve(url, *arguments)

    monkeypatch.setattr(pooch, "retrieve", guarded)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        reply = (200, CONTENT, len(CONTENT))

        def do_GET(self):
            status, body, length = self.reply
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{running.server_port}/images.zip"
        yield Handler, fsz.Remote(url, f"sha256:{hashlib.sha256(CONTENT).hexdigest()}")
        running.shutdown()


@pytest.mark.parametrize(
    "reply",
    [
        (200, CONTENT[:999], len(CONTENT)),
        (200, b"<html>Quota</html>", 18),
        (200, CONTENT[::-1], len(CONTENT)),
        (404, b"", 0),
    ],
    ids=["cut", "error page", "wrong checksum", "missing"],
)
def test_a_failed_download_leaves_nothing_to_trust(server, tmp_path, reply):
    handler, remote = server
    good, handler.reply = handler.reply, reply
    with pytest.raises(fsz.InputError, match=r"(?s)--data-dir.*images\.zip"):
        fsz.fetch([remote])
    assert [p for p in (tmp_path / "cache/downloads").iterdir() if p.suffix != ".lock"] == []
    handler.reply = good
    (path,) = fsz.fetch([remote])
    path.write_bytes(b"damaged")
    assert fsz.fetch([remote])[0].read_bytes() == CONTENT
    handler.reply = reply
    assert fsz.fetch([remote]) == [path]


def test_offline_the_error_says_which_files_go_where():
    with pytest.raises(fsz.InputError) as refusal:
        fsz.data_info("mcfs-omniglot")
    wanted = (
        "--data-dir",
        "mcfsOmniglot-test.txt",
        "images_background.zip",
        "images_evaluation.zip",
    )
    assert all(name in str(refusal.value) for name in wanted)


def test_a_pickle_runs_no_code(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    Path("bad.pkl").write_bytes(pickle.dumps({"image_data": Planted()}))
    with pytest.raises(fsz.InputError, match="not plain data"):
        load_pickle(Path("bad.pkl"))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickles_of_arrays_load_with_text_keys(protocol):
    Path("a.pkl").write_bytes(pickle.dumps({b"a": {b"b": np.eye(2)}, "c": [np.int64(3)]}, protocol))
    found = load_pickle(Path("a.pkl"))
    assert (found["a"]["b"].tolist(), found["c"]) == ([[1, 0], [0, 1]], [3])


def pixels(number):
    return np.random.default_rng(number).integers(0, 255, (32, 32, 3), dtype=np.uint8)


def png(number):
    buffer = io.BytesIO()
    Image.fromarray(pixels(number)).save(buffer, "PNG")
    return buffer.getvalue()


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content, 2))


def miniature(monkeypatch, kind, texts, **counts):
    """The benchmark with tiny split files."""
    monkeypatch.setattr(kind, "split_texts", texts)
    for name, count in counts.items():
        monkeypatch.setattr(kind, name, count)


def loaded(name, folder):
    dataset = load_dataset(DataRequest(name, folder), Registry())
    return [(c.name, c.coarse, c.split) for c in dataset.classes], dataset.split("all").digest


def test_cifar_reads_alike_from_folders_pickles_and_the_archive(monkeypatch):
    texts = [json.dumps([[f"c{i}", f"f{i}"]]) for i in range(3)]
    miniature(monkeypatch, cifar.CifarFs, texts, images_per_class=3)
    for split, numbers in (("train", range(6)), ("test", range(6, 9))):
        data = np.stack([pixels(n).transpose(2, 0, 1).ravel() for n in numbers])
        put(
            f"b/cifar-100-python/{split}", {b"data": data, b"fine_labels": [n % 3 for n in numbers]}
        )
        for n in numbers:
            put(f"a/deep/{split}/f{n % 3}/{n}.png", png(n))
    put("b/cifar-100-python/meta", {"fine_label_names": ["f0", "f1", "f2"]})
    Path("c").mkdir()
    with tarfile.open("c/cifar-100-python.tar.gz", "w:gz") as archive:
        archive.add("b/cifar-100-python", "cifar-100-python")
    assert loaded("cifar-fs", "a") == loaded("cifar-fs", "b") == loaded("cifar-fs", "c")
    assert loaded("cifar-fs", "a")[0] == [
        ("f0", "c0", "train"),
        ("f1", "c1", "val"),
        ("f2", "c2", "test"),
    ]
    for folder in "ab":
        assert fsz.data_info("cifar100", data_dir=folder)["image_splits"] == {"train": 6, "test": 3}
    miniature(monkeypatch, cifar.Fc100, [*texts, '["c2"]', '["c0"]', '["c1"]'])
    assert [split for *_, split in loaded("fc100", "a")[0]] == ["val", "test", "train"]
    Path("a/deep/test/f1/7.png").unlink()
    with pytest.raises(fsz.InputError, match=r"not the complete CIFAR-100.*f1 has 2"):
        loaded("cifar-fs", "a")


def test_cub_reads_folders_and_its_archive_without_the_masks(monkeypatch):
    miniature(monkeypatch, cub.Cub, ['["1.A"]', '["2.B"]', '["3.C"]'], images_in_all=3)
    for n, name in enumerate(["1.A", "2.B", "3.C"]):
        put(f"a/images/{name}/x.jpg", png(n))
        put(f"a/segmentations/{name}/x.png", png(9))
    Path("b").mkdir()
    with tarfile.open("b/CUB_200_2011.tgz", "w:gz") as archive:
        archive.add("a", "CUB_200_2011")
    assert loaded("cub", "a") == loaded("cub", "b")


IDS = ["n01440764", "n01443537", "n01484850"]


def test_mini_imagenet_reads_alike_in_its_three_forms(monkeypatch):
    texts = [f"filename,label\n{w}00000001.jpg,{w}\n{w}00000003.jpg,{w}\n" for w in IDS]
    miniature(monkeypatch, imagenet.MiniImageNet, texts, images_per_class=2)
    for way, (wnid, split) in enumerate(zip(IDS, ["train", "validation", "test"], strict=True)):
        for place, number in enumerate([9, 10, 100], 1):
            put(f"whole/{wnid}/{wnid}_{number}.JPEG", png(10 * way + place))
            put(f"ravi/images/{wnid}{place:08}.jpg", png(10 * way + place))
        images = np.stack([pixels(10 * way + 1), pixels(10 * way + 3)])
        put(
            f"ren/mini-imagenet-cache-{split}.pkl",
            {b"image_data": images, b"class_dict": {wnid.encode(): [0, 1]}},
        )
    assert (
        loaded("mini-imagenet", "whole")
        == loaded("mini-imagenet", "ravi")
        == loaded("mini-imagenet", "ren")
    )
    Path("ren/mini-imagenet-cache-test.pkl").unlink()
    with pytest.raises(fsz.InputError, match="n01484850 has 0"):
        loaded("mini-imagenet", "ren")


def test_tiered_imagenet_reads_alike_from_folders_and_pickles(monkeypatch):
    miniature(monkeypatch, imagenet.TieredImageNet, [f"{w},g{w}\n\n" for w in IDS], images_in_all=3)
    words = ["tench, Tinca tinca", "goldfish, Carassius auratus", IDS[2]]
    for n, split in enumerate(["train", "val", "test"]):
        put(f"a/{IDS[n]}/{IDS[n]}_5.JPEG", png(n))
        put(f"a/val/{IDS[n]}/ILSVRC2012_val_1.JPEG", png(9))
        put(f"b/{split}_images_png.pkl", [np.frombuffer(png(n), np.uint8)[:, None]])
        put(
            f"b/{split}_labels.pkl",
            {b"label_specific": np.zeros(1, "i"), b"label_specific_str": [words[n].encode()]},
        )
    assert loaded("tiered-imagenet", "a") == loaded("tiered-imagenet", "b")


def test_mcfs_imagenet_draws_the_same_images_from_any_layout(monkeypatch):
    miniature(monkeypatch, imagenet.McfsImageNet, [f"g: [{', '.join(IDS)}]"], _IMAGES=3)
    monkeypatch.setattr(imagenet.McfsImageNet, "_LEAST_IMAGES", 2)
    monkeypatch.setattr(imagenet.McfsImageNet, "_LEAST_SHARE", 0.8)
    for way, wnid in enumerate(IDS):
        for number in range(2 + 3 * way):
            put(f"folders/{wnid}/{wnid}_{number}.JPEG", png(10 * way + number))
            put(f"flat/{wnid}_{number}.png", png(10 * way + number))
    assert loaded("mcfs-imagenet", "folders") == loaded("mcfs-imagenet", "flat")
    drawn = imagenet.McfsImageNet(Path("flat")).samples()
    assert Counter(sample.label for sample in drawn) == dict(zip(IDS, [2, 3, 3], strict=True))
    Path(f"flat/{IDS[0]}_0.png").unlink()
    with pytest.raises(fsz.InputError, match=f"{IDS[0]} has 1"):
        loaded("mcfs-imagenet", "flat")


def test_mini_imagenet_never_counts_places_in_another_imagenet(monkeypatch):
    texts = [f"filename,label\n{w}00000001.jpg,{w}\n{w}00000004.jpg,{w}\n" for w in IDS]
    miniature(monkeypatch, imagenet.MiniImageNet, texts, images_per_class=2)
    for folder, numbers in {"whole": [1, 2, 3, 4], "chosen": [1, 4], "larger": range(5)}.items():
        for way, wnid in enumerate(IDS):
            for number in numbers:
                put(f"{folder}/{wnid}/{wnid}_{number}.JPEG", png(10 * way + number))
    assert loaded("mini-imagenet", "whole") == loaded("mini-imagenet", "chosen")
    with pytest.raises(fsz.InputError, match="other release of ImageNet"):
        loaded("mini-imagenet", "larger")


def test_the_pickles_and_arrays_that_other_libraries_share(monkeypatch):
    texts = [f"filename,label\n{w}00000001.jpg,{w}\n" for w in IDS]
    miniature(monkeypatch, imagenet.MiniImageNet, texts, images_per_class=1)
    miniature(monkeypatch, imagenet.TieredImageNet, [f"{w},g\n" for w in IDS], images_in_all=3)
    texts = [json.dumps([["c", f"f{i}"]]) for i in range(3)]
    miniature(monkeypatch, cifar.CifarFs, texts, images_per_class=1)
    for n, (wnid, split) in enumerate(zip(IDS, ["train", "val", "test"], strict=True)):
        put(f"folders/{wnid}/{wnid}_1.JPEG", png(n))
        put(f"folders/f{n}/1.png", png(n))
        stored = {b"data": pixels(n)[None], b"labels": [n]}
        put(f"packed/CIFAR_FS_{split}.pickle", stored)
        phase = split.replace("train", "train_phase_train")
        stored[b"catname2label"] = {wnid: n}
        put(f"packed/miniImageNet_category_split_{phase}.pickle", stored)
        put(f"packed/{split}_labels.pkl", {"labels": [0]})
        np.savez(f"packed/{split}_images.npz", images=pixels(n)[None, ..., ::-1])
        Path("hub").mkdir(exist_ok=True)
        rows = {"image": [{"bytes": png(n), "path": None}], "label": [wnid]}
        pd.DataFrame(rows).to_parquet(f"hub/{split}-00000-of-00001.parquet")
    for name in ("mini-imagenet", "cifar-fs"):
        assert loaded(name, "packed") == loaded(name, "folders")
    assert loaded("mini-imagenet", "hub") == loaded("mini-imagenet", "folders")

    def first_test_image(folder):
        test = load_dataset(DataRequest("tiered-imagenet", folder), Registry()).split("test")
        return test.dataset.store.read(test.rows)

    assert (first_test_image("packed") == first_test_image("folders")).all()
    Path("empty").mkdir()
    with pytest.raises(fsz.InputError, match=r"A copy may be.*category_split.*Parquet"):
        loaded("mini-imagenet", "empty")


@pytest.mark.parametrize(
    ("kind", "sizes", "coarse"),
    [
        (omniglot.McfsOmniglot, (973, 244, 406), (50, 50, 50)),
        (omniglot.Omniglot, (1028, 172, 423), (33, 5, 13)),
        (cifar.CifarFs, (64, 16, 20), (20, 11, 13)),
        (cifar.Fc100, (60, 20, 20), (12, 4, 4)),
        (cub.Cub, (100, 50, 50), (1, 1, 1)),
        (imagenet.MiniImageNet, (64, 16, 20), (1, 1, 1)),
        (imagenet.TieredImageNet, (351, 97, 160), (20, 6, 8)),
        (imagenet.McfsImageNet, (482, 120, 152), (77,)),
    ],
)
def test_the_published_split_files(real_data, kind, sizes, coarse):
    places, splits = kind(real_data).classes.values(), ("train", "val", "test")
    assert Counter(place.split for place in places) == dict(zip(splits, sizes, strict=True))
    found = tuple(len({p.coarse for p in places if p.split == split}) for split in splits)
    assert found[: len(coarse)] == coarse


def test_real_omniglot_keeps_rotations_together_and_guards_checkpoints(real_data):
    options = {"data_dir": real_data, "episodes": 2, "device": "cpu"}
    tiny = {"backbone.width": 4, "train.validations": 0}
    result = fsz.run("protonet", dataset="mcfs-omniglot", steps=1, set=tiny, **options)
    test = load_dataset(DataRequest("mcfs-omniglot", real_data), Registry()).split("test")
    assert (len(test.classes), len({c.upright for c in test.classes})) == (1624, 406)
    upright, turned = test.dataset.store.read(test.rows[[0, 20]])
    assert (np.rot90(upright) == turned).all()
    with pytest.raises(fsz.InputError, match="on 239 of the classes"):
        fsz.run(checkpoint=result.directory, dataset="omniglot", **options)


def test_the_cifar_sample_is_refused_as_the_benchmark(real_data):
    with pytest.raises(fsz.InputError, match=r"100 classes need 600 images each.*has 60"):
        fsz.data_info("cifar-fs", data_dir=real_data)


def test_the_default_dataset_needs_no_download(cli):
    out = cli("run", "--method", "mahinet", "--ways", 50, "--steps", 0, "--episodes", 2).out
    assert "built-in rendered set" in out
    assert "--dataset mcfs-omniglot" in out
    splits = fsz.data_info("glyphs")["splits"]
    assert splits["all"]["classes"] >= 1000
    assert splits["test"]["classes"] >= 200
    assert splits["train"]["coarse_classes"] == splits["all"]["coarse_classes"] >= 25
    assert splits["all"]["images"] == 30 * splits["all"]["classes"]


@pytest.mark.parametrize("knots", [4, 6, 8, 20])
def test_the_glyphs_distortions_are_torchs(knots):
    torch.manual_seed(knots)
    coarse, skew = torch.rand(3, 2, knots, knots), torch.rand(3, 2, 3)
    expected = F.interpolate(coarse, 56, mode="bilinear", align_corners=True)
    torch.testing.assert_close(glyphs._stretched(coarse), expected)
    expected = F.affine_grid(skew, [3, 1, 56, 56], align_corners=False)
    torch.testing.assert_close(glyphs._skewed_grid(skew).permute(0, 2, 3, 1), expected)
