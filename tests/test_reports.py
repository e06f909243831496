import csv
import html
import re
import shutil
from pathlib import Path

import pytest

import fsz
from conftest import ROOT, SMALL, compile_in_two_columns, draw_images, features, pdflatex, plan_of
from fsz.api import comparing
from fsz.results.comparison import arrange
from fsz.train.trainer import Trainer
from fsz_plugins.heads.metric import Euclidean

AWKWARD = ["<b>", "a_b&c%", "=1+1", "[red]", "$x^{$ \\ | *#* 鳥"]
QUICK = {"steps": 2, "episodes": 20, "set": SMALL, "device": "cpu"}


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    """Stored runs whose data and cache are gone."""
    root = tmp_path_factory.mktemp("awkward")
    names = [f"train/g/k{i}" for i in range(4)] + [f"test/g/{name}" for name in AWKWARD]
    data = draw_images(root / "<i>data", names, side=32, noise=200)
    methods = ["protonet", "mahinet", "ld-protonet", "protonet+hierarchy", "relationnet"]
    entries = [{"method": m, "label": label} for m, label in zip(methods, AWKWARD, strict=True)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSZ_CACHE_DIR", str(root / "cache"))
        done = fsz.compare(
            entries,
            dataset=data,
            ways=[2, 5],
            shots=[1, 3],
            out=root / "runs",
            title="<u>",
            thumbnails=True,
            **QUICK,
        )
    assert len(done.results) == 20
    shutil.rmtree(data)
    shutil.rmtree(root / "cache")
    return root / "runs"


def test_a_baseline_keeps_its_name_when_options_lengthen_its_label():
    options = {"dataset": features(), "split": "all", "steps": 0, "episodes": 2}
    done = fsz.compare(["matching", "protonet"], baseline="protonet", **options)
    (section,) = arrange(done.results, outline=done.outline)
    assert (section.baseline, section.shared) == ("protonet", ["steps=0"])


def test_a_grid_trains_once_a_seed_and_never_repeats_a_cell(photos, monkeypatch):
    trainings, original = [], Trainer.run
    monkeypatch.setattr(Trainer, "run", lambda self: trainings.append(1) or original(self))
    options = {"dataset": photos, "ways": [3, 6, 7], "shots": [1, 2], "train_seeds": 2, **QUICK}
    first = fsz.compare(["protonet", "mahinet"], **options)
    assert (len(trainings), len(first.results), len(first.failures)) == (4, 16, 0)
    assert sum(bool(job.impossible) for job in first.jobs) == 8
    frame = first.to_dataframe()
    assert frame.groupby(["ways", "shots"]).episodes_hash.nunique().eq(1).all()
    assert {"accuracy", "ci95", "seconds_train", "train_seed"} <= set(frame)
    alone = fsz.run("mahinet", dataset=photos, ways=6, shots=2, train_seed=1, **QUICK)
    assert alone.calibration_error == first.results[-1].calibration_error
    monkeypatch.delattr("fsz.api.running.Evaluator")
    assert fsz.compare(["protonet", "mahinet"], **options).results == first.results
    text = fsz.write_report(first.directory, "report.md").read_text("utf-8")
    assert text.count("over 2 seeds") == 8


def test_a_failing_cell_loses_no_other():
    class FailsAtFour(Euclidean):
        def forward(self, query, task):
            assert task.mask.shape[1] != 4
            return super().forward(query, task)

    methods = [{"method": "protonet", "head": FailsAtFour}, "protonet"]
    done = fsz.compare(methods, dataset=features(), split="all", ways=[4, 5])
    assert ([job.options.ways for job in done.failures], len(done.results)) == ([4], 3)


def test_a_grid_file_on_the_command_line(cli, photos):
    Path("grid.toml").write_text(
        'shapes = [[3, 1], [9, 1]]\nbudget = "paper"\nbaseline = "[red]"\n'
        "set = { backbone.width = 8 }\n"
        'methods = ["mahinet", { method = "protonet", label = "[red]", set = { head.scale = 2 } }]'
    )
    command = ("compare", "grid.toml", "--dataset", photos, "--steps", 1, "--budget", "quick")
    cells = cli(*command, "--json").json
    assert [cell["status"] for cell in cells] == ["done", "N/A"] * 2
    assert (
        cells[2]["budget"],
        cells[2]["config"]["head.scale"],
        cells[2]["config"]["backbone.width"],
    ) == ("quick", 2, 8)
    assert "accuracy above [red]" in cli(*command).out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method protonet --method mahinett", "Did you mean"),
        ("--method protonet --ways 5,x", "--ways cannot be 'x'"),
        ("--method protonet --method protonet", "twice"),
        ("--method protonet --baseline maml", "Unknown baseline"),
        ("--method protonet --train-seeds 0", "--train-seeds"),
        ("--method protonet --method mahinet --dataset nothing", "Unknown dataset"),
        ("--method protonet --train-seeds 1000000000", "at most 1,000"),
        ("nowhere.toml", "Cannot read"),
        ("", "nothing to compare"),
    ],
)
def test_a_bad_grid_is_refused_before_training(cli, monkeypatch, arguments, message):
    monkeypatch.delattr(Trainer, "run")
    outcome = cli("compare", *arguments.split())
    assert (outcome.status, message in outcome.err) == (2, True)


@pytest.mark.parametrize("file", sorted(ROOT.glob("grids/*.toml")), ids=lambda file: file.stem)
def test_the_papers_grids_take_any_suitable_dataset(file, photos, monkeypatch):
    planned = []

    def only_plan(comparison, runner):
        for label, job in {job.label: job for job in comparison.jobs}.items():
            shape = {"ways": 2, "shots": 1} if job.options.ways else {}
            assert plan_of(**vars(job.options) | shape | {"device": "cpu"}).learns
            planned.append(label)
            job.impossible = label
            yield job

    monkeypatch.setattr(comparing, "_in_turn", only_plan)
    assert fsz.compare(file, dataset=photos, image_size=32).outline.order == planned


def test_ties_differences_and_unpaired_runs(tmp_path):
    options = {"dataset": features(300, 20, spread=0.6), "split": "all", "ways": 20}
    weak = {"method": "protonet", "label": "weak", "head": "cosine"}
    twin = {"method": "protonet", "label": "twin", "set": {"head.squared": True}}
    results = fsz.compare(["protonet", weak, twin], **options).results
    (section,) = arrange(
        [*results, fsz.run("protonet", label="apart", seed=1, **options)], "protonet"
    )
    cells = {row: cell for row, _, cell in section.cells()}
    assert {row for row in cells if cells[row].tied} == {"protonet", "twin"}
    assert not any(cell.best for cell in cells.values())
    assert cells["weak"].versus_baseline.p < 0.001
    assert cells["apart"].versus_baseline is None
    assert sorted(column.title for column in section.columns) == [
        f"20-way 5-shot, seed {s}" for s in (0, 1)
    ]
    assert arrange(results[:2])[0].columns[0].cells["protonet"].best


def test_runs_of_other_code_or_options_never_merge_under_one_label():
    options = {"dataset": features(), "split": "all", "label": "same"}
    runs = [
        fsz.run("protonet", head=h, train_seed=s, **options)
        for s, h in enumerate(["cosine", "euclidean"])
    ]
    assert len(arrange(runs)[0].rows) == 2


def test_html_is_whole_offline_and_keeps_text_as_text(awkward):
    page = fsz.write_report(awkward, "report.html").read_text("utf-8")
    assert all(html.escape(name) in page for name in AWKWARD)
    assert not re.search(r"<(u|i|script)>", page)
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)"', page))
    titles = (
        "against ways",
        "against shots",
        "Differences from",
        "against time",
        "Learning curves",
        "Most confused",
        "Memory slots",
        "Local-descriptor weights",
    )
    assert [title for title in titles if title not in page] == []
    assert "could not be drawn" not in page


def test_csv_and_markdown_keep_text_as_text(awkward):
    with fsz.write_report(awkward, "report.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert {row["label"] for row in rows} == {"'=1+1", *AWKWARD} - {"=1+1"}
    assert all(0 <= float(row["accuracy"]) <= 100 for row in rows)
    from markdown_it import MarkdownIt

    text = fsz.write_report(awkward, "report.md").read_text("utf-8")
    rendered = MarkdownIt().enable("table").render(text)
    assert all(f">{html.escape(name)}<br>" in rendered for name in AWKWARD)


def test_latex_compiles(awkward):
    assert r"a\_b\&c\%" in fsz.write_report(awkward, "report.tex").read_text("utf-8")
    pdflatex("report.tex")
    fsz.write_report(awkward, "table.tex", table=True)
    compile_in_two_columns("table.tex", "table*")


def test_reports_refuse_bad_input(cli, awkward):
    for arguments, message in [
        ((awkward, "-o", "report.pdf"), "must end in"),
        ((".", "-o", "report.md"), "no run below"),
        ((awkward, "-o", "report.md", "--baseline", "[rde]"), "Did you mean '[red]'"),
    ]:
        outcome = cli("report", *arguments)
        assert (outcome.status, message in outcome.err) == (2, True)
