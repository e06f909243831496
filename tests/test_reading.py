"""Folders, archives and tables as people hold them."""

import json
import re
import shlex
import shutil
import tempfile
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet

import fsz

seeds = count()


def put(*paths):
    """A distinct image at each path, whatever its ending."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(next(seeds)).integers(0, 255, (8, 8, 3), np.uint8)
        Image.fromarray(pixels).save(path, "PNG")


def fill(*folders):
    put(*(f"d/{folder}/{number}.png" for folder in folders for number in range(2)))


def read(dataset="d", **options):
    return fsz.data_info(dataset, set={f"dataset.{k}": v for k, v in options.items()})


def counts(info):
    return {each["name"]: each["images"] for each in info["classes"]}


def left_out(info):
    return [name for names in info["left_out"].values() for name in names]


def advice(refusal):
    """Each option that a message offers, as a shell would pass it on."""
    words = re.findall(r"--set ('[^']*'|\S+?(?=\.?(?:\s|$)))", str(refusal.value))
    return [shlex.split(word)[0] for word in words]


@pytest.mark.parametrize(
    "splits",
    [
        ("base", "val", "novel"),
        ("meta_train", "meta_val", "meta_test"),
        ("TrainSet", "valid", "TestSet"),
        ("seg_train/seg_train", "seg_val/seg_val", "seg_test/seg_test"),
        ("zipped/images/train", "zipped/images/dev", "zipped/images/test"),
    ],
)
def test_split_folders_under_their_usual_names(splits):
    fill(*(f"{split}/{name}{n}" for n, split in enumerate(splits) for name in "ab"))
    found = {each["name"]: each["split"] for each in read()["classes"]}
    assert found == {f"{c}{n}": s for n, s in enumerate(["train", "val", "test"]) for c in "ab"}


@pytest.mark.parametrize(
    ("folders", "expected", "named"),
    [
        (["train/a", "train/b", "test"], {"a": 2, "b": 2}, 2),
        (["train/a", "train/b", "test/unknown"], {"a": 2, "b": 2}, 2),
        (["train/a", "test/b", "other/c"], {"a": 2, "b": 2}, 2),
        (["a", "b", "."], {"a": 2, "b": 2}, 2),
        (["a", "a/more", "b"], {"a": 4, "b": 2}, 0),
        (["a/images", "b/images"], {"a": 2, "b": 2}, 0),
        (["a/train", "a/test", "b/train", "b/test"], {"a": 4, "b": 4}, 0),
        (["fruit/apple/red", "fruit/apple/green", "fruit/kiwi", "veg/leek"], None, 0),
        (["car", "train", "bus"], {"bus": 2, "car": 2, "train": 2}, 0),
        (["bullet_train", "test_tube", "bus"], {"bullet_train": 2, "bus": 2, "test_tube": 2}, 0),
    ],
)
def test_trees_of_any_depth(folders, expected, named):
    fill(*folders)
    info = read()
    assert counts(info) == (expected or {folder.split("/")[-1]: 2 for folder in folders})
    assert len(left_out(info)) == named


def test_ancestors_are_kept_and_the_reading_is_said_in_a_line():
    fill("plant/fruit/kiwi", "plant/fruit/lime", "plant/root/beet", "animal/bird/owl")
    info = read()
    assert (info["classes"][1]["coarse"], info["classes"][1]["above"]) == ("fruit", ["plant"])
    assert info["notes"][0].startswith("Read folders as group/coarse/class/image: 8 images of 4")


def test_a_class_that_one_split_files_elsewhere_stays_one_class():
    fill(*(f"{split}/veg/{name}" for split in ("train", "test") for name in ("leek", "beet")))
    fill("train/veg/morel", "test/veg/fungi/morel")
    info = read()
    assert counts(info) == {"beet": 4, "leek": 4, "morel": 4}
    assert {each["coarse"] for each in info["classes"]} == {"veg"}


def test_a_table_of_one_label_is_refused_with_the_option_for_another_column():
    put(*(f"d/{folder}/{n}.png" for folder in "xy" for n in range(2)))
    rows = [f"d/{folder}/{n}.png,ok,{folder}" for folder in "xy" for n in range(2)]
    Path("list.csv").write_text("\n".join(["path,label,kind", *rows]))
    with pytest.raises(fsz.InputError, match="has the label 'ok'") as refusal:
        read("list.csv")
    assert advice(refusal) == ["dataset.columns.label=NAME"]
    assert counts(read("list.csv", columns={"label": "kind"})) == {"x": 2, "y": 2}


def test_content_decides_what_is_an_image():
    put("d/a/1", "d/a/2.jfif", "d/b/1.dat", "d/b/2.jpg")
    Path("d/a/notes").write_text("BM is no bitmap")
    info = read()
    assert (counts(info), left_out(info)) == ({"a": 2, "b": 2}, ["a/notes"])


@pytest.mark.parametrize(
    ("paths", "cause", "expected"),
    [
        ([f"{c}.{n}.png" for c in ("cat", "dog") for n in (1, 2)], "one class", ["cat", "dog"]),
        (["train/1.png", "test/1.png"], "splits", ["test", "train"]),
        ([f"{p}/{c}/1.png" for p in ("ann", "bo") for c in "xy"], "recur", ["x", "y"]),
        ([f"{c}/part{n}/1.png" for c in "xy" for n in (1, 2)], "recur", ["x", "y"]),
        (["cat/1.png", "cat/2.png", "Cat /1.png", "dog/1.png"], "case or spacing", ["cat", "dog"]),
        (["cat/1.png", "\uff43at./1.png", "dog/1.png"], "case or spacing", ["cat", "dog"]),
        (["a b/1.png", "a\xa0b\u200b/1.png", "c/1.png"], "case or spacing", ["a b", "c"]),
    ],
)
def test_a_doubtful_reading_is_refused_with_the_option_that_settles_it(cli, paths, cause, expected):
    put(*(f"d/{path}" for path in paths))
    with pytest.raises(fsz.InputError, match=cause) as refusal:
        read()
    info = cli("data", "info", "d", "--json", "--set", advice(refusal)[0]).json
    assert (list(counts(info)), info["images"]) == (expected, len(paths))


def test_a_pattern_names_what_it_leaves_out():
    fill("train/a/rgb", "train/a/masks", "test/b/rgb")
    info = read(pattern="{split}/{class}/rgb/*")
    assert [(c["name"], c["split"]) for c in info["classes"]] == [("a", "train"), ("b", "test")]
    assert left_out(info) == ["train/a/masks/0.png", "train/a/masks/1.png"]
    with pytest.raises(fsz.InputError, match="Paths there look like test/b/rgb/0"):
        read(pattern="x/{class}/*")


def test_unreadable_files_are_left_out_only_on_request(cli):
    fill("a", "b")
    Path("d/a/cut.png").write_bytes(Path("d/a/0.png").read_bytes()[:90])
    with pytest.raises(fsz.InputError, match=r"a/cut\.png") as refusal:
        read()
    info = cli("data", "info", "d", "--json", "--set", *advice(refusal)).json
    assert counts(info) == {"a": 2, "b": 2}
    assert left_out(info)[0].startswith("a/cut.png")


ROWS = [(f"{number:03}", "cat" if number < 2 else "dog") for number in range(5)]


def lines(form, header=""):
    return header + "".join(form.format(*row, int(row[1] == "dog")) + "\n" for row in ROWS)


TABLES = {
    "Hugging Face": ("images/metadata.csv", lines("{0}.jpg,{1}", "file_name,label\n")),
    "JSON lines": ("metadata.jsonl", lines('{{"file_name": "images/{0}.jpg", "label": "{1}"}}')),
    "Kaggle": ("labels.csv", lines("{0},{1}", "id,breed\n")),
    "Ravi": ("train.csv", lines("{0}.jpg,{1}", "filename,label\n")),
    "headerless": ("list.txt", lines("images/{0}.jpg {1}")),
    "from Windows": ("list.csv", lines(r"C:\Users\me\images\{0}.JPG;{1}", "Image;Class\n")),
    "Roboflow": (
        "images/_classes.csv",
        "filename, cat, dog\n"
        + "".join(f"{n}.jpg, {int(c == 'cat')}, {int(c == 'dog')}\n" for n, c in ROWS),
    ),
    "Closer-Look": (
        "base.json",
        json.dumps(
            {
                "label_names": ["cat", "dog"],
                "image_names": [f"/elsewhere/images/{name}.jpg" for name, _ in ROWS],
                "image_labels": [int(label == "dog") for _, label in ROWS],
            }
        ),
    ),
    "CoOp": (
        "split.json",
        json.dumps({"train": [[f"{n}.jpg", int(c == "dog"), c] for n, c in ROWS], "test": []}),
    ),
}


@pytest.mark.parametrize(("name", "text"), TABLES.values(), ids=TABLES)
def test_tables_of_other_tools_need_no_option(name, text):
    put(*(f"d/images/{name}.jpg" for name, _ in ROWS))
    Path("d", name).write_text(text)
    forms = ["d", f"d/{name}", *(shutil.make_archive("d", kind, "d") for kind in ("zip", "gztar"))]
    assert [counts(read(form)) for form in forms] == [{"cat": 2, "dog": 3}] * 4


def test_easyfsl_lists_folders():
    fill("images/n1", "images/n2", "images/n3")
    listed = {"class_names": ["cat", "dog"], "class_roots": ["./d/images/n1", "./d/images/n2"]}
    Path("train.json").write_text(json.dumps(listed))
    assert counts(read("train.json")) == {"cat": 2, "dog": 2}


def test_parquet_with_its_class_names():
    Path("d/data").mkdir(parents=True)
    about = {"info": {"features": {"label": {"names": ["cat", "dog"], "_type": "ClassLabel"}}}}
    for split, labels in (("train", [0, 1, 1]), ("test", [0, 1])):
        put(*(paths := [f"{split}{row}.png" for row in range(len(labels))]))
        images = [{"bytes": Path(path).read_bytes(), "path": None} for path in paths]
        table = pyarrow.table({"image": images, "label": labels})
        table = table.replace_schema_metadata({"huggingface": json.dumps(about)})
        parquet.write_table(table, f"d/data/{split}-00000-of-00001.parquet", row_group_size=2)
    info = read()
    assert (counts(info), info["image_splits"]) == ({"cat": 2, "dog": 3}, {"train": 3, "test": 2})


def test_a_table_or_a_split_column_never_goes_unused(cli):
    fill("a", "b")
    rows = {"path": ["a/0.png", "a/1.png", "b/0.png", "b/1.png"], "label": list("xyxy")}
    pd.DataFrame(rows).to_csv("d/labels.csv", index=False)
    with pytest.raises(fsz.InputError, match="other classes than the folders") as refusal:
        read()
    readings = [cli("data", "info", "d", "--json", "--set", o).json for o in advice(refusal)]
    assert [list(counts(info)) for info in readings] == [["x", "y"], ["a", "b"]]

    pd.DataFrame(rows | {"stage": ["train", "test"] * 2}).to_csv("d/labels.csv", index=False)
    assert [each["split"] for each in read("d/labels.csv")["classes"]] == ["train", "test"]
    pd.DataFrame(rows | {"fold": [0, 0, 1, 1]}).to_csv("d/labels.csv", index=False)
    with pytest.raises(fsz.InputError, match="looks like a split"):
        read("d/labels.csv")


def test_the_user_names_the_columns_and_the_images_folder():
    put(*(f"far/away/{number}.png" for number in range(4)))
    Path("lists").mkdir()
    Path("lists/t.csv").write_text("pic,colour,kind\n0.png,r,x\n1.png,r,y\n2.png,g,x\n3.png,g,y\n")
    with pytest.raises(fsz.InputError, match="colour, kind could each be the label"):
        read("lists/t.csv")
    with pytest.raises(fsz.InputError, match=r"dataset\.images"):
        read("lists/t.csv", columns={"label": "kind"})
    assert counts(read("lists/t.csv", columns={"label": "kind"}, images="far")) == {"x": 2, "y": 2}


def test_a_support_set_takes_no_test_part_and_queries_are_accounted_for(cli):
    fill("train/a", "train/b", "test/a", "test/b")
    put("new/one", "new/deeper/two.png")
    Path("new/notes.txt").write_text("no image")
    fitted = fsz.Classifier(method="protonet", backbone="identity").fit("d")
    assert [len(names) for names in fitted.left_out_.values()] == [4]
    said = cli("predict", "--method", "protonet", "--backbone", "identity", "--support", "d", "new")
    assert all(name in said.out + said.err for name in ("new/one", "two.png", "notes.txt"))


def test_mazes_and_bottomless_folders_are_refused():
    put("d/a/0.png", "maze/0/a.png")
    for level in range(1, 30):
        Path(f"maze/{level}").mkdir()
        for name in "xy":
            Path(f"maze/{level}/{name}").symlink_to(f"../{level - 1}")
    with pytest.raises(fsz.InputError, match="link"):
        read("maze/29")
    put("d/" + "x/" * 100 + "0.png")
    with pytest.raises(fsz.InputError, match="deep"):
        read()


FOLDERS = st.sampled_from(["a", "b", "c", "train", "test", "val", "images", "part1", ".cache"])
FILES = st.sampled_from(["{}.png", "{}.JPG", "{}", "{}.md", ".{}.png", "{}.broken.png"])


def accounted(root, **options):
    """None where fsz refuses."""
    try:
        return read(root, skip_unreadable=True, **options)
    except fsz.InputError:
        return None


@settings(max_examples=150)
@given(st.lists(st.tuples(st.lists(FOLDERS, max_size=3), FILES), max_size=12), st.booleans())
def test_every_file_of_a_tree_is_used_or_named(entries, zipped):
    root = Path(tempfile.mkdtemp(dir="."))
    paths = ["a/first.png", "b/first.png"]
    paths += ["/".join([*folders, name.format(n)]) for n, (folders, name) in enumerate(entries)]
    for path in paths:
        put(root / path)
        if path.endswith((".md", ".broken.png")):
            (root / path).write_text("words")
    if info := accounted(shutil.make_archive(str(root), "zip", root) if zipped else root):
        names = [name.partition(" (")[0].rstrip("/") for name in left_out(info)]
        named = {p for p in paths if any(f"{p}/".startswith(f"{name}/") for name in names)}
        assert info["images"] + len(named) == len(paths)


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.sampled_from(["x", "y", "007", ""]), st.booleans()), max_size=10),
    st.sampled_from(",;\t"),
    st.integers(0, 2),
)
def test_every_row_of_a_table_is_used_or_named(rows, separator, unlisted):
    root, rows = Path(tempfile.mkdtemp(dir=".")), [("x", True), ("y", True), *rows]
    put(*(root / f"{n}.png" for n, (_, exists) in enumerate(rows) if exists))
    put(*(root / f"unlisted{n}.png" for n in range(unlisted)))
    cells = [("path", "label"), *((f"{n}.png", label) for n, (label, _) in enumerate(rows))]
    (root / "labels.csv").write_text("\n".join(map(separator.join, cells)))
    used = [label for label, exists in rows if label and exists]
    for dataset in (root, root / "labels.csv"):
        info = accounted(dataset)
        assert counts(info) == {label: used.count(label) for label in used}
        assert len(used) + sum(", line " in name for name in left_out(info)) == len(rows)
    assert sum("unlisted" in name for name in left_out(accounted(root))) == unlisted
