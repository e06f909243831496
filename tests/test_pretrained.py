"""Backbones that read text or are joined, LoRA, and the heads for them against their equations."""

import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.kernel_ridge import KernelRidge as SklearnsKernelRidge
from torch.nn.functional import normalize
from torch.testing import assert_close

import fsz
from conftest import PRETRAINED, features, plan_of, require_download, weights_of
from fsz import testing
from fsz.data.phrases import phrase_of
from fsz.model.stages import stages_of
from fsz.runtime.tensors import load_tensors
from fsz.train.optimizers import Optimizers
from fsz_plugins.backbones.open_clip_models import OpenClip
from fsz_plugins.heads import auto_settings
from fsz_plugins.heads.auto import Auto
from fsz_plugins.heads.kernel_ridge import KernelRidge, Proker
from fsz_plugins.heads.named import Gda, TipAdapter, ZeroShot

DIM = 10
CONTEXT = fsz.Context((DIM,), (), (), dim=DIM)
COUNTS = st.lists(st.integers(1, 4), min_size=2, max_size=4)


def task_of(shots, counts, names=None):
    """`shots` are grouped by class."""
    mask = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    support = shots.new_ones(*mask.shape, shots.shape[1])
    support[mask] = shots
    coarse = torch.zeros(1, len(counts), dtype=torch.long)
    names = None if names is None else names[None]
    return fsz.Task(support[None], mask[None], support[None], mask[None], coarse, 1, names=names)


def logits_of(head, queries, task):
    return head(queries[None], replace(task, weights=head.episode_weights(task)))[0]


def problem(counts):
    """Unit queries f, shots F, names T and one-hot labels Y, with the task of the longer shots."""
    dice = torch.Generator().manual_seed(sum(counts))
    f, F, T = (
        normalize(torch.randn(rows, DIM, generator=dice, dtype=torch.float64))
        for rows in (5, sum(counts), len(counts))
    )
    Y = torch.eye(len(counts)).double().repeat_interleave(torch.tensor(counts), 0)
    return f, F, T, Y, task_of(3 * F, counts, T)


@given(COUNTS)
def test_zero_shot_and_tip_adapter_follow_their_equations(counts):
    f, F, T, Y, task = problem(counts)
    assert_close(logits_of(ZeroShot(CONTEXT), 2 * f, task), 100 * f @ T.T)
    expected = 100 * f @ T.T + 1.17 * torch.exp(-5.5 * (1 - f @ F.T)) @ Y
    assert_close(logits_of(TipAdapter(CONTEXT, alpha=1.17, beta=5.5), 2 * f, task), expected)


@given(COUNTS.filter(lambda counts: max(counts) > 1))
def test_gda_follows_its_equations(counts):
    f, F, T, Y, task = problem(counts)
    mu = Y.T @ F / Y.sum(0)[:, None]
    S = (F - Y @ mu).T.cov()
    P = DIM * torch.linalg.inv((len(F) - 1) * S + S.trace() * torch.eye(DIM))
    b = -torch.stack([m @ P @ m for m in mu]) / 2
    expected = 100 * f @ T.T + 0.5 * (f @ P @ mu.T + b)
    found = logits_of(Gda(CONTEXT, alpha=0.5), 2 * f, task)
    assert_close(found.log_softmax(1), expected.log_softmax(1))


@given(COUNTS)
def test_proker_follows_its_equations(counts):
    f, F, T, Y, task = problem(counts)
    A = torch.linalg.inv(torch.eye(len(F)) + torch.exp(-2 * (1 - F @ F.T)) / 0.05) @ (Y - F @ T.T)
    expected = f @ T.T + torch.exp(-2 * (1 - f @ F.T)) @ A
    assert_close(logits_of(Proker(CONTEXT, 2, 0.05, scale=1), 2 * f, task), expected)


@pytest.mark.parametrize("counts", [[1, 1], [3, 1, 2], [150, 2, 2]])
def test_kernel_ridge_is_scikit_learns(counts):
    f, F, _, Y, task = problem(counts)
    x, shots = (normalize(each - F.mean(0)) for each in (f, F))
    peer = SklearnsKernelRidge(0.03, kernel="rbf", gamma=0.5).fit(shots, Y - 1 / len(counts))
    found = logits_of(KernelRidge(CONTEXT, scale=1), 2 * f, task)
    assert found.numpy() == pytest.approx(peer.predict(x), abs=1e-8)


@given(COUNTS)
def test_autos_held_out_evidence_is_that_of_leaving_each_shot_out(counts):
    _, F, _, Y, task = problem(counts)
    shots, K = task.shots, F @ F.T + 1
    likelihoods = torch.zeros(len(auto_settings._SCALES), dtype=torch.float64)
    for row in (row for row in range(len(F)) if Y[row] @ Y.sum(0) > 1):
        rest = torch.arange(len(F)) != row
        solved = torch.linalg.solve(
            K[rest][:, rest] + 0.3 * torch.eye(len(F) - 1).double(), Y[rest]
        )
        sizes = Y[rest].sum(0)
        scores = K[row, rest] @ solved * (sizes.log().mean().exp() / sizes).sqrt()
        for place, scale in enumerate(auto_settings._SCALES):
            likelihoods[place] += (scale * scores).log_softmax(0) @ Y[row]
    grams = (shots.features @ shots.features.mT / 9)[None]
    found = auto_settings._held_out_evidence(grams, shots, F.new_tensor([0.3]))
    assert_close(found[0, 0], likelihoods.logsumexp(0))


def clusters(counts, noise, dim=64, seed=0):
    """Centres, shots, and 30 queries a class with their labels."""
    dice = torch.Generator().manual_seed(seed)
    centres = normalize(torch.randn(len(counts), dim, generator=dice))
    shots, queries = (
        (rows := centres.repeat_interleave(torch.tensor(sizes), 0))
        + noise * torch.randn(rows.shape, generator=dice)
        for sizes in (counts, [30] * len(counts))
    )
    return centres, shots, queries, torch.arange(len(counts)).repeat_interleave(30)


def accuracy(head, queries, labels, task):
    return 100 * float((logits_of(head, queries, task).argmax(1) == labels).float().mean())


@pytest.mark.parametrize("shots", [1, 4])
def test_auto_gains_from_names_that_fit_and_ignores_others(shots):
    counts, head = [shots] * 12, Auto(fsz.Context((64,), (), (), dim=64))
    centres, support, queries, labels = clusters(counts, noise=0.3)
    codes = clusters(counts, 0, seed=1)[0]
    none, fitting, shuffled, coded = (
        accuracy(head, queries, labels, task_of(support, counts, names))
        for names in (None, centres, centres.roll(1, 0), codes)
    )
    assert fitting > none + 10
    assert min(shuffled, coded) > none - 1


def test_auto_finds_the_piece_that_tells_the_classes_apart():
    counts = [4] * 8
    _, support, _, _ = clusters(counts, noise=0.12, dim=32)
    noise = torch.randn(len(support), 32, generator=torch.Generator().manual_seed(3))
    head = Auto(fsz.Context((64,), (), (), dim=64, vector_pieces=((32,), (32,))))
    for place, pieces in enumerate([(support, noise), (noise, support)]):
        importance = head.episode_weights(task_of(torch.cat(pieces, 1), counts))["importance"]
        assert importance[0, place] > 0.7


@pytest.mark.parametrize("large", [20, 200])
def test_auto_does_not_favour_large_classes(large):
    counts = [2, large] * 3
    _, support, queries, labels = clusters(counts, noise=0.18)
    head, small = Auto(fsz.Context((64,), (), (), dim=64)), labels % 2 == 0
    assert accuracy(head, queries[small], labels[small], task_of(support, counts)) > 65


def test_auto_separates_short_vectors_that_differ_only_in_length():
    y = np.arange(200) % 5
    X = (y[:, None] + np.random.default_rng(0).normal(3, 0.15, (200, 2))) * [1, 1000]
    assert fsz.Classifier().fit(X[:25], y[:25]).score(X[25:], y[25:]) > 0.97


@pytest.mark.parametrize("method", [*PRETRAINED, "auto+hierarchy"])
def test_each_conforms(method):
    changes = {"adapter.steps": 2} if method in ("pmf", "lora") else {}
    assert testing.failures(method, set=changes) == {}


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("001.Black_footed_Albatross", "Black footed Albatross"),
        ("AnnualCrop", "Annual Crop"),
        ("7-Up", "7 Up"),
        ("c17", "c17"),
        (3, "3"),
    ],
)
def test_names_become_words(name, phrase):
    assert phrase_of(name) == phrase


def agrees_with_open_clip(variant, place, side, texts):
    import open_clip

    options = OpenClip.pinned_options(variant=variant) | {"layers": (0.5,)}
    ours = OpenClip(fsz.Context((3, side, side), (), ()), variant, **options).eval()
    images, ((length, _),) = torch.zeros(2, 3, side, side), ours.vector_pieces
    images[0, 0] = images[1, 2] = 1
    with torch.no_grad():
        theirs = open_clip.create_model(place).eval()
        vectors = ours.vectors(images)
        expected = theirs.encode_image((images - ours.mean) / ours.std, normalize=True)
        assert_close(vectors[:, :length], expected, atol=1e-5, rtol=0)
        return theirs, vectors, ours.text_vectors(texts)


def test_a_clip_model_is_open_clips(tiny_clip):
    import open_clip

    folder = tiny_clip.removeprefix("open_clip/")
    theirs, _, texts = agrees_with_open_clip(folder, f"local-dir:{folder}", 16, ["a cat"])
    assert_close(texts[:, :12], theirs.encode_text(open_clip.tokenize(["a cat"], 12)))
    assert not texts[:, 12:].any()


def test_siglip_is_open_clips_and_reads_colours():
    name = "timm/ViT-B-16-SigLIP"
    require_download(name, "open_clip_model.safetensors")
    _, vectors, texts = agrees_with_open_clip(name, f"hf-hub:{name}", 224, ["Red.", "blue " * 70])
    assert (vectors @ normalize(texts).T).argmax(1).tolist() == [0, 1]


def test_names_need_no_shots_and_are_marked_and_cached(run, cli, tiny_clip, monkeypatch):
    results = [run(m, backbone=tiny_clip, shots=0) for m in ("zero-shot", "auto", "gda", "proker")]
    assert len({(r.accuracy, r.shots, r.class_names) for r in results}) == 1
    assert "uses class names" in str(results[0])
    assert run("auto", backbone=tiny_clip, shots=0, protocol="supervised").shots == 0
    monkeypatch.delattr(OpenClip, "text_vectors")
    plain = run("auto", {"head.names": False}, backbone=tiny_clip)
    assert (plain.class_names, run("tip-adapter", backbone=tiny_clip).class_names) == (False, True)
    assert cli("report", "runs", "--output", "r.md").status == 0
    assert "uses class names" in Path("r.md").read_text("utf-8")


def test_what_needs_names_or_shots_is_refused(run, tiny_clip):
    with pytest.raises(fsz.ImpossibleTaskError, match="--shots must be at least 1"):
        run("probe", backbone=tiny_clip, shots=0)
    with pytest.raises(fsz.InputError, match="reads no text"):
        run("zero-shot", backbone="conv4")
    with pytest.raises(fsz.InputError, match="lora=2"):
        run("lora", backbone=tiny_clip)
    with pytest.raises(fsz.InputError, match="pass open_clip/timm/ViT-B-16-SigLIP"):
        run("auto", backbone="timm/ViT-B-16-SigLIP")


@pytest.mark.parametrize(
    "table",
    [
        "class,name,description\nc000,Granny_Smith,\nc001,,a red apple",
        "Display Name;Label;Description\nGranny_Smith;C000;\n;c001;a red apple",
        "label,class_name,description\nc000,Granny_Smith,\nc001,,a red apple",
    ],
)
def test_a_class_table_gives_readable_names(table):
    Path("names.csv").write_text(table)
    plan = plan_of(dataset=features(), classes="names.csv", split="all")
    assert plan.tasks.support.phrases[:3] == ["Granny Smith", "c001, a red apple", "c002"]


def test_a_benchmark_takes_names_and_no_other_split(tiny_clip):
    class Published(fsz.Source):
        def samples(self):
            for shade in range(16):
                image = np.full((8, 8), 16 * shade, np.uint8)
                yield fsz.Sample(image, f"n{shade % 2}", str(shade), split="test")

    options = {"dataset": Published(), "backbone": tiny_clip, "ways": 2, "classes": "names.csv"}
    Path("names.csv").write_text("class,name\nn0,robin\nn1,wren")
    assert plan_of(**options).tasks.support.phrases == ["robin", "wren"]
    Path("names.csv").write_text("class,split\nn0,test\nn1,train")
    with pytest.raises(fsz.InputError, match="published"):
        plan_of(**options)


def test_joined_backbones_keep_their_own_options_and_a_checkpoint_restores_them(run, tiny_clip):
    changes = {"backbone.1.layers": [0.5], "backbone.2.width": 8}
    first = run("auto", changes, backbone=f"{tiny_clip}+conv4")
    assert (first.config["backbone.2.width"], first.class_names) == (8, True)
    assert run(checkpoint=first.directory).accuracy == first.accuracy
    classifier = fsz.Classifier(first.directory, device="cpu")
    model = classifier.fit(np.zeros((2, 16, 16, 3), "u1"), ["a", "b"]).model_
    assert model.context.vector_pieces == ((12, 16), (8,))
    lengths = [piece.norm(dim=1) for piece in model.embed(torch.rand(1, 3, 16, 16)).split(28, 1)]
    assert_close(torch.cat(lengths), torch.ones(2))


@pytest.mark.parametrize("method", ["auto", "zero-shot", "probe"])
def test_the_hierarchy_trains_on_top_of_them(run, tiny_clip, method):
    result = run(f"{method}+hierarchy", {"train.val_episodes": 2}, backbone=tiny_clip)
    assert weights_of(result)["wrappers.hierarchy.mlp.weight"].abs().min() > 0


def test_lora_alone_learns_at_the_full_rate_and_is_all_that_a_stage_stores(run, photos):
    name = "timm/resnet18.a1_in1k"
    require_download(name)
    options = {"backbone": name, "image_size": 32}
    changes = {"backbone.lora": 2, "train.ways": 3, "train.val_episodes": 2, "train.validations": 1}
    model = plan_of(dataset=photos, set=changes, **options).model
    learner = stages_of(model, 0)[0].learner
    assert {g["lr"] for o in Optimizers(learner, model).all for g in o.param_groups} == {learner.lr}
    before, after = model.state_dict(), weights_of(run(set=changes, steps=2, **options))
    moved = {key.rpartition(".")[2] for key in before if not before[key].equal(after[key])}
    assert moved == {"a", "b"}
    (stored,) = Path("cache/models").glob("*.safetensors")
    assert sum(t.numel() for t in load_tensors(stored)[0].values()) < 200_000


def test_pmfs_steps_are_adam_on_changed_shots_against_their_prototypes():
    subject = testing.Subject("pmf", set={"adapter.steps": 3, "adapter.lr": 0.01})
    episode, model = subject.episodes()[:1], subject.model()
    found = subject.scores(episode, model)[0]
    shots, labels = episode.support[0].flatten(0, 1), episode.support_labels()[0]

    def logits(images):
        prototypes = model.embed(shots).unflatten(0, (4, 3)).mean(1)
        return 10 * normalize(model.embed(images)) @ normalize(prototypes).T

    optimizer = torch.optim.Adam(model.backbone.parameters(), 0.01)
    for step in range(3):
        dice = random.Random(step)
        optimizer.zero_grad()
        changed = model.adapter._changed(shots, fsz.PHOTOS, dice)
        torch.nn.functional.cross_entropy(logits(changed), labels).backward()
        optimizer.step()
    assert_close(found, logits(episode.query[0]).log_softmax(1))


def test_lora_fits_random_names_to_the_shots(run, tiny_clip):
    options = {"backbone": tiny_clip, "episodes": 2}
    changes = {"backbone.lora": 4, "adapter.lr": 0.02, "adapter.batch": 4, "adapter.crop": 1}
    tuned = run("lora", changes | {"head.scale": 20, "adapter.steps": 40}, **options)
    assert tuned.accuracy > run("zero-shot", **options).accuracy + 25
