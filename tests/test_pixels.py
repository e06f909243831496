"""Depths, formats, proportions, and the versions of a photo."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import fsz
from conftest import plan_of
from fsz.data.pixels.decoding import decode
from fsz.data.pixels.preprocessing import Preprocessing

PLAIN = {"method": "protonet", "backbone": "identity"}


def at(path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return path


def scene(seed, side=64):
    """Smooth, as photos are."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((side, side), Image.Resampling.BICUBIC)


def stored(dataset, **options):
    """The pixels that a model gets, in the order of the files' names."""
    plan = plan_of(dataset=dataset, split="all", ways=2, shots=1, steps=0, **options)
    store = plan.dataset.store
    return store.read(np.argsort(store.index.name)).astype(float)


def save_all(root, save):
    for number in range(6):
        save(at(f"{root}/{number % 2}/{number}"), np.asarray(scene(number, 32)))
    return root


def as_tiff(change, kind="rgb"):
    form = {"photometric": kind, "planarconfig": "contig"}
    return lambda path, values: tifffile.imwrite(f"{path}.tif", change(values / 255), **form)


@pytest.mark.parametrize(
    "save",
    [
        *(as_tiff(lambda v, b=b: (v * (2**b - 1)).round().astype("u2")) for b in (8, 10, 12, 16)),
        as_tiff(lambda v: v.astype("f4")),
        as_tiff(lambda v: v * 25 - 30),
        as_tiff(lambda v: np.where(v == 0, np.nan, v * 300).astype("f4")),
        as_tiff(lambda v: (v * 4095).repeat(2, 2).astype("u2"), "minisblack"),
        lambda path, v: Path(f"{path}.png").write_bytes(imagecodecs.png_encode(v * np.uint16(4))),
        lambda path, v: pillow_heif.from_pillow(Image.fromarray(v)).save(
            f"{path}.heic", quality=-1, chroma=444
        ),
    ],
    ids=["8", "10", "12", "16", "floats", "decibels", "NaN", "6 bands", "deep PNG", "HEIC"],
)
def test_any_depth_gives_the_pixels_of_the_8_bit_copy(save):
    plain = save_all("plain", lambda path, values: Image.fromarray(values).save(f"{path}.png"))
    assert abs(stored(save_all("deep", save)) - stored(plain)).mean() < 1


def test_the_model_keeps_the_scale_for_its_queries():
    random = np.random.default_rng(0)

    def save(path, level):
        tifffile.imwrite(at(path), (level + random.normal(0, 9, (28, 28))).astype("u2"))

    for number in range(12):
        save(f"d/{number % 3}/{number}.tif", 300 * (1 + number % 3))
    result = fsz.run(dataset="d", split="all", ways=3, shots=1, out="run", **PLAIN)
    assert result.accuracy == 100
    for classifier in (fsz.Classifier("run"), fsz.Classifier(**PLAIN)):
        classifier.fit("d")
        for label in range(3):
            save("query.tif", 300 * (1 + label))
            assert list(classifier.predict("query.tif")) == [str(label)]


@pytest.mark.parametrize("exif", [b"Exif\0\0junk", b"Exif\0\0II*\0\xff\xff\xff\x7f", b"Exif\0\0"])
def test_odd_exif_is_no_reason_to_refuse(exif):
    plain, odd = io.BytesIO(), io.BytesIO()
    scene(0).save(plain, "JPEG")
    scene(0).save(odd, "JPEG", exif=exif)
    first, second = (decode(file.getvalue(), Preprocessing(32)).pixels for file in (plain, odd))
    assert (first == second).all()


def test_a_photo_of_200_megapixels_is_read():
    Image.new("L", (16320, 12240), 90).save(at("d/a/0.jpg"))
    scene(0).save(at("d/b/0.jpg"))
    assert fsz.data_info("d")["images"] == 2


@given(st.integers(8, 300), st.integers(8, 300))
def test_no_image_loses_most_of_its_area(width, height):
    """The central 45% is black, so the white around it shows what else was kept."""
    rows, columns = (abs(np.linspace(-1, 1, length)) for length in (height, width))
    along = columns[None] if width > height else rows[:, None]
    image = Image.fromarray(np.broadcast_to(along > 0.45, (height, width)))
    assert decode(image, Preprocessing(32, fit="auto")).pixels.max() > 200


def test_wide_and_white_images_keep_their_subject():
    for number in range(6):
        wide = Image.new("RGB", (160, 40), "grey")
        wide.paste(scene(number, 40))
        wide.save(at(f"wide/{number % 2}/{number}.png"))
        icon = Image.new("RGBA", (32, 32), "white")
        icon.putalpha(scene(number, 32).convert("L"))
        icon.save(at(f"icons/{number % 2}/{number}.png"))
    assert stored("wide").std((1, 2)).min() > 10
    assert stored("wide", set={"dataset.fit": "crop"}).std((1, 2)).max() == 0
    assert stored("icons").std((1, 2)).min() > 10


@pytest.mark.parametrize("side", [32, 300])
def test_versions_of_a_photo_count_once_even_across_splits(side):
    for number in range(10):
        photo, name = scene(number, side), f"{number % 2}/{number}"
        photo.save(at(f"d/train/{name}.png"))
        photo.save(f"d/train/{name} again.jpg", quality=50)
        photo.resize((side * 7 // 10,) * 2).save(f"d/train/{name} small.jpg")
        photo.resize((side * 8 // 10,) * 2, 0).save(at(f"d/test/{name}.webp"))
        scene(99 + number, side).save(f"d/test/{name} new.png")
    info = fsz.data_info("d")
    assert info["image_splits"] == {"train": 10, "test": 10}
    assert [len(names) for names in info["left_out"].values()] == [30]
    assert fsz.data_info("d", set={"dataset.versions": False})["images"] == 50


def test_roboflow_names_and_a_column_say_what_is_one_photo():
    rows = ["path,label,source"]
    for number in range(12):
        label, photo = number % 2, number // 4
        scene(number).save(at(f"d/{label}/p{photo}_jpg.rf.{number:032x}.jpg"))
        scene(number).save(at(f"e/{number}.png"))
        rows.append(f"e/{number}.png,{label},{photo}")
    Path("list.csv").write_text("\n".join(rows))
    assert fsz.data_info("d")["images"] == 6
    assert fsz.data_info("list.csv", set={"dataset.columns.photo": "source"})["images"] == 6


@pytest.mark.parametrize("kind", ["noise", "defect", "tint", "flat"])
def test_images_that_are_alike_but_distinct_all_stay(kind):
    random = np.random.default_rng(0)
    for number in range(16):
        pixels = np.array(scene(0), float) * 0.6 + 50
        if kind == "noise":
            pixels += random.normal(0, 6, pixels.shape)
        elif kind == "defect":
            pixels[4 * number : 4 * number + 3, 30:33] = 0
        elif kind == "tint":
            pixels[..., number % 3] += 3 * number
        else:
            pixels[:] = 100 + number
        Image.fromarray(pixels.clip(0, 255).astype("u1")).save(at(f"d/{number % 2}/{number}.png"))
    assert fsz.data_info("d")["images"] == 16
