"""Taxonomies of any depth, from folders, tables and Python."""

import re
from collections import Counter
from pathlib import Path

import pytest

import fsz
from conftest import draw_images, features
from fsz_plugins.datasets.tiny_imagenet import TinyImageNet

TREE = {
    "gala": ("fruit", "apple"),
    "fuji": ("fruit", "apple"),
    "anjou": ("fruit", "pear"),
    "kiwi": ("fruit",),
    "whole": ("drink", "milk"),
    "skim": ("drink", "milk"),
    "cola": ("drink", "soda"),
}


def lineages(dataset, **options):
    found = fsz.data_info(dataset, **options)["classes"]
    return {
        each["name"]: (*each.get("above", ()), each["coarse"].rpartition("/")[2]) for each in found
    }


@pytest.fixture(scope="module")
def flat(tmp_path_factory):
    return draw_images(tmp_path_factory.mktemp("flat"), TREE, images=2)


def test_folders_of_uneven_depth(tmp_path):
    draw_images(tmp_path / "tree", ["/".join((*path, name)) for name, path in TREE.items()], 2)
    assert lineages(tmp_path / "tree") == TREE


@pytest.mark.parametrize(
    ("header", "row", "columns"),
    [
        ("group,kind,label", "{top},{mid},{name}", None),
        ("Label;Coarse;Department", "{name};{mid};{top}", None),
        ("genus,class,family", "{mid},{name},{top}", None),
        ("level 1,level 2,label,note", "{top},{mid},{name},fresh", None),
        ("label,coarse", "{name},{path}", None),
        ("aisle,shelf,label", "{top},{mid},{name}", {"above": "aisle, shelf"}),
    ],
)
def test_a_tables_columns(flat, tmp_path, header, row, columns):
    cells = {
        name: row.format(name=name, top=path[0], mid="".join(path[1:]), path=" > ".join(path))
        for name, path in TREE.items()
    }
    between = ";" if ";" in header else ","
    rows = [f"{cells[file.parent.name]}{between}{file}" for file in flat.rglob("*.png")]
    (tmp_path / "photos.csv").write_text("\n".join([f"{header}{between}path", *rows]))
    assert lineages("photos.csv", set={"dataset.columns": columns} if columns else None) == TREE
    if not columns:
        (tmp_path / "classes.csv").write_text("\n".join([header, *cells.values()]))
        assert lineages(flat, classes="classes.csv") == TREE


def test_one_slip_in_a_level_costs_no_other_class_that_level(flat, tmp_path):
    def table(**changes):
        rows = [
            f"{file},{name},{changes.get(name + file.stem, ','.join((*path, '')[:2]))}"
            for name, path in TREE.items()
            for file in (flat / name).iterdir()
        ]
        (tmp_path / "photos.csv").write_text("\n".join(["path,label,family,genus", *rows]))
        return "photos.csv"

    found = lineages(table(gala0="friut,apple", gala1="friut,apple"))
    assert found == TREE | {"gala": ("friut", "apple")}
    assert lineages(table(gala0=",")) == TREE
    assert lineages(table(gala0="fruit,")) == TREE
    with pytest.raises(fsz.InputError, match=r"'gala' has two parents.*line"):
        lineages(table(gala0="fruit,aple"))


def test_a_table_may_add_a_level_that_a_branch_of_folders_skips(tmp_path):
    draw_images(tmp_path / "tree", ["/".join((*path, name)) for name, path in TREE.items()], 2)
    rows = [f"{name},{(*path, 'berry')[1]}" for name, path in TREE.items()]
    (tmp_path / "classes.csv").write_text("\n".join(["class,coarse", *rows]))
    assert lineages("tree", classes="classes.csv") == TREE | {"kiwi": ("fruit", "berry")}


def test_a_lone_column_that_may_mean_anything_is_no_level(flat, tmp_path):
    rows = [
        f"{file},{file.parent.name},{TREE[file.parent.name][0]}" for file in flat.rglob("*.png")
    ]
    (tmp_path / "photos.csv").write_text("\n".join(["path,label,group", *rows]))
    assert not fsz.data_info("photos.csv")["splits"]["all"]["coarse_classes"]


def test_a_row_or_a_class_without_a_parent_costs_the_others_nothing(flat, tmp_path):
    rows = [
        f"{file},{name},{'' if name == 'cola' or file.match('gala/0.png') else TREE[name][-1]}"
        for name in TREE
        for file in (flat / name).iterdir()
    ]
    (tmp_path / "photos.csv").write_text("\n".join(["path,label,coarse", *rows]))
    assert lineages("photos.csv") == {n: path[-1:] for n, path in TREE.items()} | {
        "cola": ("cola",)
    }


def test_features_take_lineages():
    data = features(len(TREE), 3)
    labels = [name for name in TREE for _ in range(3)]
    assert lineages(fsz.Features(data.vectors, labels, [TREE[name] for name in labels])) == TREE


def test_tiny_imagenets_split_is_fixed_and_has_every_coarse_class_in_training():
    places = TinyImageNet.read_classes(None, [])
    assert Counter(place.split for place in places.values()) == {
        "train": 100,
        "val": 50,
        "test": 50,
    }
    training = Counter(place.coarse for place in places.values() if place.split == "train")
    assert training.keys() == {place.coarse for place in places.values()}
    assert (len(training), min(training.values())) == (31, 2)
    tested = sorted(label for label, place in places.items() if place.split == "test")
    assert sum(int(label[1:]) for label in tested) == 181_669_168


def test_tiny_imagenets_ancestors_are_wordnets():
    file = Path("/usr/share/wordnet/data.noun")
    if not file.exists():
        pytest.skip("needs Debian's wordnet-base")
    nouns = file.read_bytes()

    def names_upwards(offset):
        line = nouns[offset : nouns.index(b"|", offset)].decode()
        parent = re.search(r" @i? (\d{8})", line)
        name = line.split()[4].replace("_", " ")
        return [name, *(names_upwards(int(parent[1])) if parent else ())]

    for label, place in TinyImageNet.read_classes(None, []).items():
        downwards = iter(names_upwards(int(label[1:]))[::-1])
        assert all(name in downwards for name in (*place.above, place.coarse)), label
