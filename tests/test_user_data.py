import io
import shutil
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fsz
from conftest import draw_images, features, plan_of
from fsz.data import tree
from fsz.data.pixels.decoding import decode
from fsz.data.pixels.preprocessing import Preprocessing, enlarge

NAMES = ["007", "NA", "Grünspecht", "a b"]


def classes_of(dataset, **options):
    found = fsz.data_info(dataset, **options)["classes"]
    return {each["name"]: (each["coarse"], each["images"]) for each in found}


def encoded(image, kind, **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def picture():
    """Grey, so that every mode can hold it, and different under each rotation."""
    return Image.fromarray(np.kron([[255, 40], [120, 200]], np.ones((16, 16))).astype(np.uint8))


def transparent():
    black = Image.new("RGBA", (32, 32))
    black.putalpha(Image.fromarray(255 - np.asarray(picture())))
    return black


def turned(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture().rotate(90), kind, exif=exif)


@pytest.mark.parametrize(
    "content",
    [
        *(
            encoded(picture().convert("RGB"), kind)
            for kind in ("JPEG", "PNG", "WEBP", "BMP", "TIFF")
        ),
        *(encoded(picture().convert(mode), "PNG") for mode in ("L", "P", "LA", "RGBA")),
        *(encoded(picture().convert("CMYK"), kind) for kind in ("JPEG", "TIFF")),
        *(
            encoded(Image.fromarray(np.asarray(picture()) * np.uint16(257)), k)
            for k in ("PNG", "TIFF")
        ),
        *(turned(kind) for kind in ("JPEG", "PNG", "TIFF")),
        encoded(transparent(), "PNG"),
        encoded(picture().resize((900, 900), 0), "JPEG"),
        encoded(picture().resize((16, 16), 0), "PNG"),
        encoded(picture().crop((-9, 0, 41, 32)), "PNG"),
    ],
    ids=lambda content: str(len(content)),
)
def test_ordinary_images_decode_alike(content):
    pixels = enlarge(decode(content, Preprocessing(32)).pixels, 32)
    assert pixels.shape == (32, 32, 3)
    assert np.abs(pixels - np.asarray(picture(), float)[..., None]).mean() < 5


def test_folders_zips_and_tables_give_the_same_episodes(tmp_path):
    root = draw_images(tmp_path / "set", [f"g{i % 2}/{name}" for i, name in enumerate(NAMES)])
    rows = [
        f"set/{p.relative_to(root)},{p.parent.name},{p.parent.parent.name}"
        for p in root.rglob("*.png")
    ]
    Path("set.csv").write_text("path,label,coarse\n" + "\n".join(rows), "utf-8")
    for litter in (
        ".DS_Store",
        "g0/Thumbs.db",
        "g0/007/._0.png",
        "__MACOSX/g0/x.png",
        "g1/NA/.ipynb_checkpoints/0.png",
        "notes.txt",
    ):
        (root / litter).parent.mkdir(exist_ok=True, parents=True)
        (root / litter).write_text("litter")
    (root / "g0/Grünspecht").rename(root / "g0" / unicodedata.normalize("NFD", "Grünspecht"))
    shutil.make_archive("wrapped", "zip", tmp_path, "set")
    shutil.make_archive("bare", "zip", root)
    next((root / "g0").glob("Gr*")).rename(root / "g0/Grünspecht")
    upper = shutil.copytree(root, tmp_path / "upper")
    (upper / "g0/007/0.png").rename(upper / "g0/007/0.PNG")
    forms = [root, upper, "wrapped.zip", "bare.zip", "set.csv"]
    expected = {name: (f"g{i % 2}", 8) for i, name in enumerate(NAMES)}
    assert all(classes_of(form) == expected for form in forms)
    assert (
        len(
            {
                plan_of(dataset=form, split="all", ways=2, steps=0).division.test.digest
                for form in forms
            }
        )
        == 1
    )


def test_one_name_under_two_coarse_folders_is_two_classes(tmp_path):
    root = draw_images(tmp_path / "set", ["bird/crane", "machine/crane", "bird/owl"])
    assert set(classes_of(root)) == {"bird/crane", "machine/crane", "owl"}


def test_split_folders_split_classes_or_images(tmp_path):
    by_class = draw_images(tmp_path / "a", ["Train/a", "Train/b", "validation/c", "test/d"])
    assert [c["split"] for c in fsz.data_info(by_class)["classes"]] == [
        "train",
        "train",
        "val",
        "test",
    ]
    by_image = draw_images(
        tmp_path / "b", [f"{s}/{c}" for s in ("train", "test") for c in "abcdefghij"]
    )
    info = fsz.data_info(by_image)
    assert (info["image_splits"], info["class_split"]) == (
        {"train": 80, "test": 80},
        "drawn by fsz",
    )
    plan = plan_of(dataset=by_image, protocol="supervised")
    assert {plan.dataset.store.index.split[row] for row in plan.division.test.rows} == {"test"}
    assert len(plan_of(dataset=by_image, ways=2).division.test) == 2 * 16


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40))
def test_a_drawn_split_keeps_every_coarse_class_in_training(parents):
    data = features(len(parents), 1, coarse=parents)
    found = fsz.data_info(data)["classes"]
    assert {c["coarse"] for c in found if c["split"] == "train"} == set(map(str, parents))


def test_copies_never_reach_both_sides(tmp_path):
    root = draw_images(tmp_path / "set", "abc")
    shutil.copy(root / "a/0.png", root / "a/again.png")
    shutil.copy(root / "b/0.png", root / "c/stray.png")
    result = fsz.run("protonet", dataset=root, backbone="identity", split="all", ways=3)
    assert classes_of(root) == {"a": (None, 8), "b": (None, 7), "c": (None, 8)}
    assert all(name in " ".join(result.notes) for name in ("a/again.png", "b/0.png", "c/stray.png"))


def test_small_classes_are_named_or_dropped_on_record(tmp_path):
    root = draw_images(draw_images(tmp_path / "set", "abc"), ["tiny"], images=2, seed=1)
    options = {"dataset": root, "backbone": "identity", "split": "all", "ways": 3}
    with pytest.raises(fsz.InputError, match=r"tiny \(2\)"):
        fsz.run("protonet", **options)
    assert fsz.run("protonet", drop_small_classes=True, **options).dropped_classes == ["tiny"]


@pytest.mark.parametrize(
    ("folders", "extra", "message"),
    [
        (["a", "b"], "b/broken.jpg", "b/broken.jpg"),
        (["train/a", "train/b", "test/b", "test/c"], None, "two splits: b"),
        ([], "notes.txt", "no images"),
    ],
)
def test_bad_folders_are_refused_by_name(tmp_path, folders, extra, message):
    root = draw_images(tmp_path / "set", folders)
    root.mkdir(exist_ok=True)
    if extra:
        (root / extra).write_text("not an image")
    with pytest.raises(fsz.InputError, match=message):
        fsz.data_info(root)


def test_limits_on_pixels_and_unpacked_size(tmp_path, monkeypatch):
    root = draw_images(tmp_path / "set", "ab")
    shutil.make_archive("set", "zip", root)
    monkeypatch.setattr(tree, "LARGEST_MEMBER", 100)
    with pytest.raises(fsz.InputError, match="unpacks to more than"):
        fsz.data_info("set.zip")
    Image.new("1", (17000, 17000)).save(root / "a/huge.png")
    with pytest.raises(fsz.InputError, match=r"huge\.png.*exceed the limit"):
        fsz.data_info(root)


def test_a_zip_writes_nothing_to_disk(tmp_path):
    with zipfile.ZipFile("set.zip", "w") as archive:
        for turn, name in enumerate(("a/0.png", "b/0.png", "../outside/1.png")):
            archive.writestr(name, encoded(picture().rotate(90 * turn), "PNG"))
    assert classes_of("set.zip") == {"a": (None, 1), "b": (None, 1)}
    assert not list(tmp_path.parent.glob("outside"))


TABLE = "class,coarse,split\n007,x,train\nNA,x,val\nGrünspecht,y,train\na b,y,test\n"


@pytest.fixture
def flat(tmp_path):
    return draw_images(tmp_path / "flat", NAMES, images=2)


@pytest.mark.parametrize(
    "text",
    [
        *(TABLE.replace(",", separator) for separator in (";", "\t", "|", " , ")),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "sep=;\nMy birds, 2026\n\n" + TABLE.replace(",", ";").replace("\n", ";;\n;;;\n"),
        TABLE.replace("class,coarse,split", "Label,Coarse Class,SPLIT").replace(
            "val", "Validation"
        ),
        TABLE.replace("Grünspecht", unicodedata.normalize("NFD", "GRÜNSPECHT")),
        TABLE.replace("a b", '"a b"') + "class,coarse,split\n007,x,train\n",
        "".join(f"note,{line}\n" for line in TABLE.splitlines()),
    ],
)
def test_a_table_as_people_save_it_reads_as_the_clean_one(flat, text):
    Path("clean.csv").write_text(TABLE, "utf-8")
    Path("saved.csv").write_bytes(text.encode())
    clean = fsz.data_info(flat, classes="clean.csv")
    assert clean["classes"][0] == {"name": "007", "coarse": "x", "split": "train", "images": 2}
    assert fsz.data_info(flat, classes="saved.csv") == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TABLE.encode("utf-16"), "UTF-8"),
        (TABLE.encode("cp1252"), "UTF-8"),
        (TABLE.partition("\n")[2], "no header"),
        (TABLE.replace("007", "7"), "line 2: the dataset has no class '7'"),
        (TABLE.replace("coarse", "corase"), "corase"),
        (TABLE.replace("NA,x", "NA,x\0"), "line 3.*control character"),
        (TABLE.replace("test", "tset"), "line 5"),
        (TABLE.replace("NA,x", "NA,X"), "letter case"),
        (TABLE.replace("NA,x,val\n", ""), "no row for these classes: NA"),
        (TABLE + "007,y,train\n", "two parents.*line 2.*line 6"),
        (TABLE + "007,x,test\n", "two splits"),
        (TABLE + "007,x,train,extra\n", "line 6 has more cells"),
    ],
)
def test_an_ambiguous_table_names_the_cause(flat, content, message):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(fsz.InputError, match=message):
        fsz.data_info(flat, classes="table.csv")


def test_an_image_list_names_its_bad_rows(flat):
    Path("list.csv").write_text("path,label\nflat\\007\\0.png,a\nflat/007/9.png,a\n")
    with pytest.raises(fsz.InputError, match=r"flat/007/9.png \(list.csv, line 3\)"):
        fsz.data_info("list.csv")
    Path("list.csv").write_text("path,label\nflat\\007\\0.png,a\nflat/007/1.png,A\n")
    with pytest.raises(fsz.InputError, match="letter case"):
        fsz.data_info("list.csv")
    assert set(classes_of("list.csv", set={"dataset.case_sensitive": True})) == {"a", "A"}


def test_torch_datasets_read_as_their_folders_do(flat):
    from torchvision import datasets, transforms

    for transform in (None, transforms.ToTensor(), lambda image: np.asarray(image, np.float32)):
        given_set = datasets.ImageFolder(flat, transform)
        plans = [
            plan_of(dataset=d, split="all", ways=2, shots=1, steps=0) for d in (given_set, flat)
        ]
        assert plans[0].division.test.digest == plans[1].division.test.digest
    with pytest.raises(fsz.InputError, match="normalisation"):
        fsz.data_info([(torch.randn(3, 8, 8), 0)])


def test_bad_features_are_refused():
    with pytest.raises(fsz.InputError, match="Row 1"):
        fsz.data_info(fsz.Features([[0.0], [np.nan]], [0, 1]))
    with pytest.raises(fsz.InputError, match="2 images or vectors but 3 labels"):
        fsz.data_info(fsz.Features([[0.0], [1.0]], [0, 1, 2]))


def test_data_info_on_the_command_line(cli, tmp_path):
    root = draw_images(tmp_path / "set", ["[red]x", "\x1b[31my"], images=3)
    out = cli("data", "info", root, "--contact-sheet", "sheet.png").out
    assert "[red]x (3)" in out
    assert "\x1b" not in out
    assert "2 ways, 3 shots + queries" in out
    assert Image.open("sheet.png").height > 100


def test_a_zip_from_macos_keeps_its_names():
    with zipfile.ZipFile("set.zip", "w") as archive:
        archive.writestr("GrXXn/0.png", encoded(picture(), "PNG"))
        archive.writestr("Rot/0.png", encoded(picture().rotate(90), "PNG"))
    content = Path("set.zip").read_bytes()
    Path("set.zip").write_bytes(content.replace(b"GrXXn", "Grün".encode()))  # with no UTF-8 flag
    assert set(classes_of("set.zip")) == {"Grün", "Rot"}
    Path("set.zip").write_bytes(content.replace(b"GrXXn", "Grüün".encode("cp437")))
    with pytest.raises(fsz.InputError, match="not UTF-8"):
        classes_of("set.zip")
