"""Several datasets in one comparison, training on one and testing on others, and their table."""

import csv
import re
from pathlib import Path

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fsz
from conftest import ROOT, SMALL, compile_in_two_columns, draw_images, features, plan_of
from fsz.data.reading.names import dataset_name
from fsz.report.latex_text import escaped
from fsz.report.wrapping import pieces, wrapped
from fsz.results.comparison import arrange
from fsz.results.overview import Overview
from fsz.train.trainer import Trainer

QUICK = {"steps": 2, "episodes": 9, "set": SMALL, "device": "cpu", "ways": 3, "shots": 2}
HEADS = [{"method": "protonet", "head": head} for head in ("euclidean", "cosine", "discriminant")]


@pytest.fixture
def pets():
    return draw_images(Path("pets/train"), [f"p{i}" for i in range(20)], seed=9)


def three_datasets(methods=HEADS, **options):
    datasets = [features(spread=1 + n / 2, seed=n, name=name) for n, name in enumerate("cab")]
    return fsz.compare(methods, datasets=datasets, split="all", episodes=30, **options)


def test_the_overview_has_each_methods_mean_and_mean_rank():
    done = three_datasets(shots=[1, 5])
    sections = arrange(done.results, outline=done.outline)
    overview = Overview.of(sections)
    table = done.to_dataframe().pivot(
        index="label", columns=["dataset", "shots"], values="accuracy"
    )
    assert overview.means == pytest.approx(table.mean(axis=1).to_dict())
    assert overview.ranks == pytest.approx(
        table.round(9).rank(ascending=False).mean(axis=1).to_dict()
    )
    assert [section.dataset for section in sections] == ["c", "a", "b"]
    for section in sections:
        for _, column, cell in section.cells()[1:3]:
            paired = fsz.difference(cell.runs[0], column.cells[section.baseline].runs[0])
            assert cell.versus_baseline.mean == paired.mean
    for ending in ("md", "html", "tex"):
        text = fsz.write_report(done.directory, f"report.{ending}").read_text("utf-8")
        assert text.index("Rank") < text.index("Paired differences")
    frame = pandas.read_csv(fsz.write_report(done.directory, "report.csv"))
    assert frame.groupby("label").mean_rank.max().to_dict() == pytest.approx(overview.ranks)


def test_a_method_that_lacks_a_dataset_has_no_mean_and_a_rare_column_does_not_count():
    results = three_datasets().results
    rare = fsz.run("protonet", head="cosine", dataset=features(name="c"), split="all", shots=1)
    overview = Overview.of(arrange([*results[1:], rare]))
    assert set(overview.means) == {"protonet [head=cosine]", "protonet [head=discriminant]"}
    expected = np.mean([run.accuracy for run in results[3:6]])
    assert overview.means["protonet [head=cosine]"] == pytest.approx(expected)
    assert (sum(overview.ranks.values()), overview.uncounted) == (pytest.approx(3), 1)


def test_labels_drop_what_all_rows_share_and_nothing_else():
    methods = ["protonet", HEADS[1], {"method": "matching", "label": "Mine"}]
    done = three_datasets(methods, set={"transforms": "l2"}, steps=0)
    section = arrange(done.results, outline=done.outline)[0]
    assert section.rows == ["protonet", "protonet [head=cosine]", "Mine"]
    assert section.shared == ["steps=0", "transforms=l2"]
    with fsz.write_report(done.results, "report.csv").open(encoding="utf-8-sig") as file:
        assert {row["label"] for row in csv.DictReader(file)} == {r.label for r in done.results}
    other = fsz.run("protonet", label="Apart", dataset=features(name="c"), split="all")
    assert "transforms=l2" not in arrange([*done.results, other])[0].shared


def test_the_usual_interval_is_marked_as_that(cli):
    done = three_datasets()
    run = done.results[0]
    cautious = fsz.write_report(done.results, "a.tex", table=True).read_text("utf-8")
    assert (
        cli("report", done.directory, "--table", "--interval", "episodes", "-o", "b.tex").status
        == 0
    )
    usual = Path("b.tex").read_text("utf-8")
    assert f"{run.ci95_images:.2f}" in cautious and "query images" in cautious
    assert rf"$\pm${run.ci95:.2f}" in usual and "query images" not in usual
    assert "30 episodes" in usual.partition(r"\bottomrule")[2]
    assert usual.count(r"\begin{") == 1 and "document" not in usual


def test_only_latex_that_is_asked_for_is_latex(cli):
    methods = [HEADS[1], {"method": "protonet", "label": r"\bf $x$"}, "matching"]
    done = three_datasets(methods, latex={"matching": r"M$_1$"}, steps=0)
    own = ("--latex", r"protonet [head=cosine]=$\cos_{a=1}$", "--latex", r"a=\emph{A}")
    assert cli("report", done.directory, "--table", *own, "-o", "table.tex").status == 0
    text = Path("table.tex").read_text("utf-8")
    assert all(each in text for each in (r"{$\cos_{a=1}$} &", r"{\emph{A}}", "{M$_1$} &"))
    assert r"\textbackslash{}bf \$x\$ &" in text
    compile_in_two_columns("table.tex", "table*")
    assert (
        "Did you mean 'matching'"
        in cli("report", done.directory, "--latex", "maching=x", "-o", "c.tex").err
    )


def test_any_text_compiles_in_a_bare_article():
    codes = [*range(1, 0x250), *range(0x370, 0x400), *range(0x2010, 0x2030), 0x9CE5, 0x1F600]
    Path("text.tex").write_text("\n\n".join(escaped(f"a{chr(code)}b") for code in codes), "utf-8")
    compile_in_two_columns("text.tex", "quote")
    assert escaped("é α--") == r"\'{e} $\alpha$-{}-{}"


@given(st.text("ab/=_ -[", max_size=90), st.integers(5, 40))
def test_a_name_never_wraps_inside_a_word(text, width):
    assert "".join(pieces(text)) == text
    assert re.findall("[ab-]+", wrapped(text, width)) == re.findall("[ab-]+", text)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/x/pets", "pets"),
        ("/x/pets/train", "pets/train"),
        ("/x/Grocery/dataset/Test", "Grocery/Test"),
        ("/x/pets/data/images", "pets/images"),
        ("/x/pets/labels.csv", "pets/labels.csv"),
        ("/x/pets_train.zip", "pets_train.zip"),
        ("~/data/train", "~/train"),
        ("/train", "train"),
    ],
)
def test_a_dataset_is_named_after_a_folder_that_says_what_it_is(path, name):
    assert dataset_name(Path(path).expanduser()) == name


def test_datasets_of_one_name_stay_apart(cli):
    for place in "ab":
        draw_images(Path(place, "photos"), "vwxyz", seed=ord(place), side=8)
    options = ("--method", "protonet", "--backbone", "identity", "--split", "all", "--episodes", 2)
    cells = cli("compare", *options, "--dataset", "a/photos,b/photos", "--json").json
    assert [cell["dataset"] for cell in cells] == ["a/photos", "b/photos"]
    assert (
        "twice" in cli("compare", *options, "--dataset", "a/photos", "--dataset", "./a/photos").err
    )
    alone = [
        fsz.run("protonet", backbone="identity", split="all", dataset=f"{p}/photos") for p in "ab"
    ]
    assert len({s.dataset for s in arrange(alone) if not s.outdated}) == 2


def test_each_dataset_of_a_grid_has_its_own_options(cli, photos, pets):
    Path("grid.toml").write_text(
        'methods = ["protonet", "mahinet"]\nsteps = 0\nways = 3\nepisodes = 2\ndatasets = [\n'
        f'"{photos}", {{ dataset = "./pets/train", dataset-name = "Pets", image_size = 32 }}]'
    )
    cells = cli("compare", "grid.toml", "--json").json
    found = [(c["status"], c["dataset"], c["image_size"]) for c in cells[:3]]
    assert found == [("done", "photos", 28), ("done", "Pets", 32), ("done", "photos", 28)]
    assert cells[3]["status"] == "N/A" and "coarse" in cells[3]["reason"]


def test_one_command_trains_once_and_tests_as_a_checkpoint_would(run, photos, pets, monkeypatch):
    trainings, train = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda self: trainings.append(1) or train(self))
    done = fsz.compare(["mahinet"], train_dataset=photos, datasets=[photos, pets], **QUICK)
    at_home, abroad = done.results
    assert (at_home.trained_on, abroad.trained_on, len(trainings)) == ("photos", "photos", 1)
    assert at_home.accuracy == fsz.run("mahinet", dataset=photos, **QUICK).accuracy
    again = run(checkpoint=at_home.directory, dataset=pets, episodes=9)
    assert (again.calibration_error, again.trained_on) == (abroad.calibration_error, "photos")
    with pytest.raises(fsz.InputError, match="trained or selected"):
        run(checkpoint=abroad.directory, dataset=photos, split="all")


def test_rows_name_the_data_that_they_trained_on(photos, pets):
    both = [photos, pets]
    done = fsz.compare(["protonet"], train_datasets=both, datasets=both, **QUICK)
    overview = Overview.of(arrange(done.results, outline=done.outline))
    assert [row.rpartition("] ")[2] for row in overview.means] == [
        "(trained on pets/train)",
        "(trained on photos)",
    ]
    assert all(cell.versus_baseline for s in overview.sections for *_, cell in s.cells()[1:])


def test_a_model_of_an_earlier_release_names_its_data_too(run, pets):
    assert run(checkpoint=ROOT / "tests/stored/format-1", dataset=pets).trained_on == "photos"


def test_training_data_that_holds_the_test_classes_is_refused_before_training(photos, pets):
    draw_images(Path("copy"), ["again", *"vwxy"], seed=9)  # its first class is that of the pets
    with pytest.raises(fsz.InputError, match="A model of copy is trained or selected on"):
        plan_of(train_dataset="copy", dataset=pets, split="all")


def test_a_model_that_learns_nothing_ignores_the_training_data(photos, pets):
    options = {"backbone": "identity", "dataset": pets, "split": "all"}
    assert plan_of(train_dataset=photos, **options).run_key == plan_of(**options).run_key


def test_training_data_is_read_and_named_as_it_is_among_the_datasets():
    for place in "ab":
        draw_images(Path(place, "photos"), [f"{place}{n}" for n in range(20)], seed=ord(place))
    Path("a.csv").write_text("class,coarse\n" + "".join(f"a{n},g{n % 2}\n" for n in range(20)))
    datasets = [{"dataset": "a/photos", "classes": "a.csv"}, "b/photos"]
    done = fsz.compare(["mahinet"], train_dataset="a/photos", datasets=datasets, **QUICK)
    assert [(r.dataset, r.trained_on) for r in done.results] == [
        ("a/photos", "a/photos"),
        ("b/photos", "a/photos"),
    ]
    assert done.results[0].recipe_key == done.results[1].recipe_key
    alone = fsz.run("protonet", train_dataset="a/photos", dataset="b/photos", **QUICK)
    assert (alone.dataset, alone.trained_on) == ("photos", "another photos")


class BrightInk(fsz.Source):
    image_size, channels, public = 8, 1, True

    def samples(self):
        for number, image in enumerate(np.random.default_rng(0).integers(0, 99, (40, 8, 8))):
            pixels = (255 - image if self.invert else image).astype(np.uint8)
            label = number // 4
            yield fsz.Sample(
                pixels, f"c{label}", str(number), None, "train" if label < 5 else "test"
            )


class DarkInk(BrightInk):
    invert = True


@pytest.mark.parametrize(("source", "target"), [(BrightInk, DarkInk), (DarkInk, BrightInk)])
def test_a_model_sees_another_benchmarks_ink_as_it_saw_its_own(source, target):
    options = {"method": "simpleshot", "backbone": "identity", "shots": 1}
    at_home = fsz.run(dataset=source(), **options)
    for plan in (
        plan_of(train_dataset=source(), dataset=target(), **options),
        plan_of(method=None, checkpoint=at_home.directory, dataset=target(), shots=1),
    ):
        assert plan.dataset.store.read(plan.division.test.rows).max() < 99
