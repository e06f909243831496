"""The figures of `fsz fit` and of the methods for pretrained backbones.

    python benchmarks/own_photos.py DATA [accuracy] [unknown] [mislabelled] [tuned] [cifar]

`photo_sets.py` says what DATA holds. Every image is embedded once, which takes about two and a
half hours on one core. Methods on one network take its piece of the default backbone's features.
"""

import argparse
import json
import warnings
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import fsz
from fsz.api.teaching import Teacher
from fsz.data.taxonomy import Parent, Taxonomy
from fsz.evaluate.assessing import Answers
from fsz.evaluate.taught import Taught
from fsz.model.model import Model
from fsz.model.recipe import method_settings
from fsz.plugins.registry import Registry
from fsz.settings.request import RunOptions
from harness import print_table
from photo_sets import by_class, flat, photo_sets

DRAWS = {1: 10, 5: 5, 10: 3, 16: 3}
SIGLIP, SIGLIP_LAYERS, DINO = slice(0, 768), slice(0, 2304), slice(2304, 3072)


class Embedded:
    """A photo set under a method's backbone."""

    def __init__(self, photos, method):
        self.photos = photos
        options = RunOptions(method=method, device="cpu")
        self.teacher, pool = Teacher.first(options, *flat(photos.pool), None)
        self.pool = self.teacher.shown(pool)
        self.test = self.teacher.shown(self.teacher.further(*flat(photos.test), None)[1])
        self.checkpoint = self.teacher.checkpoint
        self.names = Taught(self.checkpoint, self.pool, {}, {}).names

    def supports(self, shots):
        for number in range(DRAWS[shots]):
            drawn = [str(path) for path in flat(self.photos.draw(shots, number))[0]]
            yield self.pool.where(np.isin(self.pool.paths, drawn))

    def teach(self, support, texts=None):
        return Taught(self.checkpoint, support, texts or {}, self.names)


class Piece(fsz.Backbone):
    """Stands in for one network, whose features are at hand."""

    reads_text = True

    def __init__(self, length):
        super().__init__()
        self.vector_pieces = ((768,) * (length // 768) or (length,),)

    def forward(self, features):
        return features


def answers_of(taught, features, labels):
    logits = taught.support.logits(features) * taught.calibration.scale
    return Answers.of(logits, np.searchsorted(taught.classes, labels), taught.taxonomy)


def auto(data, support):
    return answers_of(data.teach(support), data.test.inputs, data.test.labels)


def with_codes(data, support):
    classes = sorted(set(support.labels))
    taught = data.teach(support, {name: f"c{number}" for number, name in enumerate(classes)})
    return answers_of(taught, data.test.inputs, data.test.labels)


def with_shuffled_names(data, support):
    names = list(data.names)
    shuffled = np.random.default_rng(support.contents).permutation(names).tolist()
    taught = data.teach(support, dict(zip(sorted(set(support.labels)), shuffled, strict=True)))
    return answers_of(taught, data.test.inputs, data.test.labels)


def on_piece(method, piece, **settings):
    def answers(data, support):
        features = support.inputs[:, piece]
        backbone = Piece(features.shape[1])
        if features.shape[1] == data.pool.inputs.shape[1]:
            backbone.vector_pieces = data.checkpoint.model.context.vector_pieces
        options = RunOptions(method=method, backbone=backbone, set=settings)
        context = fsz.Context(tuple(features.shape[1:]), (), ())
        model = Model(method, method_settings(Registry(), options), context)
        names = {phrase: vector[piece] for phrase, vector in data.names.items()}
        checkpoint = replace(data.checkpoint, model=model)
        taught = Taught(checkpoint, replace(support, inputs=features), {}, names)
        return answers_of(taught, data.test.inputs[:, piece], data.test.labels)

    return answers


def scikit_learn(*pieces):
    def answers(data, support):
        def unit(shown):
            joined = torch.cat([shown.inputs[:, piece] for piece in pieces], 1)
            return torch.nn.functional.normalize(joined).numpy()

        fitted = LogisticRegression(C=1000, max_iter=1000).fit(unit(support), support.labels)
        logits = torch.from_numpy(fitted.decision_function(unit(data.test)))
        flat_classes = Taxonomy([Parent()] * len(fitted.classes_))
        return Answers.of(logits, np.searchsorted(fitted.classes_, data.test.labels), flat_classes)

    return answers


ROWS = {
    "auto": ("auto", auto),
    "auto, without names": ("auto", on_piece("auto", slice(None), **{"head.names": False})),
    "auto, names as codes": ("auto", with_codes),
    "auto, names shuffled": ("auto", with_shuffled_names),
    "auto, SigLIP alone": ("auto", on_piece("auto", SIGLIP_LAYERS)),
    "auto-small": ("auto-small", auto),
    **{
        name: ("auto", on_piece(name, SIGLIP))
        for name in ("zero-shot", "tip-adapter", "gda", "proker", "kernel-ridge", "probe")
    },
    "protonet, DINOv2 small": ("auto-small", on_piece("protonet", slice(0, 384))),
    "scikit-learn, SigLIP": ("auto", scikit_learn(SIGLIP)),
    "scikit-learn, DINOv2 base": ("auto", scikit_learn(DINO)),
    "scikit-learn, both": ("auto", scikit_learn(SIGLIP, DINO)),
}


def accuracy(sets, embedded):
    """Accuracy, and in brackets the calibration error."""
    cells = [(name, shots) for shots in (1, 5) for name in sets] + [("EuroSAT", 16)]
    rows = []
    for title, (method, answer) in ROWS.items():
        figures = {}
        for name, shots in cells:
            data = embedded(name, method)
            found = [answer(data, support) for support in data.supports(shots)]
            figures[name, shots] = np.mean(
                [(100 * each.right.mean(), each.calibration_error) for each in found], 0
            )
        means = [np.mean([figures[name, shots][0] for name in sets]) for shots in (1, 5)]
        texts = ["{:.1f} ({:.1f})".format(*pair) for pair in figures.values()]
        rows.append([title, *texts, "{:.1f} / {:.1f}".format(*means)])
    print_table(["Method", *(f"{name} {shots}" for name, shots in cells), "Mean"], *rows)


def novelty(taught, features):
    return taught.calibration.limits.novelty(taught.support.signs(features)).numpy()


def unknown(sets, embedded):
    """The share of each set's test photos that is called unknown, and withheld classes' AUROC."""
    rows = []
    for name, shots in [(name, shots) for shots in (1, 5) for name in sets] + [("Grocery", 10)]:
        data, shares, areas = embedded(name, "auto"), [], []
        classes = np.unique(data.pool.labels)
        for number, support in enumerate(data.supports(shots)):
            taught = data.teach(support)
            tests = (embedded(other, "auto").test.inputs for other in sets)
            shares.append([100 * np.mean(novelty(taught, test) > 1) for test in tests])
            for withheld in np.array_split(np.random.default_rng(number).permutation(classes), 4):
                taught = data.teach(support.where(~np.isin(support.labels, withheld)))
                strange = np.isin(data.test.labels, withheld)
                areas.append(roc_auc_score(strange, novelty(taught, data.test.inputs)))
        percents = [f"{share:.1f}" for share in np.mean(shares, 0)]
        rows.append([f"{name}, {shots}", *percents, f"{np.mean(areas):.3f}"])
    print_table(["Taught with", *sets, "AUROC"], *rows)


def mislabelled(sets, embedded):
    """5% of Grocery's labels are swapped, for any other or for one of the same parent folder."""
    data, rows = embedded("Grocery", "auto"), []
    parent = {name: paths[0].parent.parent for name, paths in data.photos.pool.items()}
    for kind in ("any", "sibling"):
        counts = []
        for number, support in enumerate(data.supports(5)):
            random, labels = np.random.default_rng(number), list(support.labels)
            swapped = random.choice(len(labels), round(0.05 * len(labels)), replace=False)
            for place in swapped:
                others = [name for name in parent if name != labels[place]]
                siblings = [name for name in others if parent[name] == parent[labels[place]]]
                choices = siblings if kind == "sibling" and siblings else others
                labels[place] = str(random.choice(choices))
            taught = data.teach(replace(support, labels=labels))
            held = taught.held_out
            found = Answers.of(
                held.logits * taught.calibration.scale,
                taught.support.ways[held.rows],
                taught.taxonomy,
            )
            listed = held.rows[found.suspects()]
            counts.append((len(swapped), len(listed), np.isin(swapped, listed).sum()))
        rows.append([kind, *(", ".join(map(str, column)) for column in zip(*counts, strict=True))])
    print_table(["Swapped for", "Swaps", "Listed", "Swaps among them"], *rows)


def tuned(sets, embedded):
    """The methods that take gradient steps, on EuroSAT at one shot, and without those steps."""
    photos, rows = sets["EuroSAT"], []
    test, labels = flat({name: paths[:20] for name, paths in photos.test.items()})
    for method in ("pmf", "lora"):
        for steps in ({"adapter.steps": 0}, {}):
            classifier, figures = fsz.Classifier(method=method, set=steps), []
            for number in range(1 if method == "lora" and steps else 3):
                classifier.fit(*flat(photos.draw(1, number)))
                figures.append(f"{100 * classifier.score(test, labels):.1f}")
            rows.append([method + ", no steps" * bool(steps), ", ".join(figures)])
    print_table(["Method", "Accuracy in each draw"], *rows)


def cifar(data, images):
    """5-way episodes among the first `images` of each test class in CIFAR-100's test part."""

    def split(name):
        return json.loads(next(data.rglob(f"splits/{name}.json")).read_text())

    pairs = [pair for part in ("train", "val", "test") for pair in split(f"cifar-fs/{part}")]
    tested = {
        "CIFAR-FS": [fine for _, fine in split("cifar-fs/test")],
        "FC100": [fine for coarse, fine in pairs if coarse in split("fc100/test")],
    }
    every, rows = by_class(next(data.rglob("cifar/test")), 0, images), []
    for name, classes in tested.items():
        dataset = flat({fine: every[fine] for fine in classes})
        methods = [{"method": "auto", "set": {"head.names": names}} for names in (False, True)]
        for result in fsz.compare(methods, dataset=dataset, split="all", shots=[1, 5]).results:
            figure = f"{result.accuracy:.2f} ± {result.ci95:.2f} (± {result.ci95_images:.1f})"
            rows.append([name, result.label, str(result.shots), figure])
    print_table(["Test classes of", "Method", "Shots", "Accuracy (over images)"], *rows)


def main():
    parts = {"accuracy": accuracy, "unknown": unknown, "mislabelled": mislabelled, "tuned": tuned}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=[*parts, "cifar"])
    parser.add_argument("--cifar-images", type=int, default=100)
    options = parser.parse_args()
    fsz.tune_allocator()
    warnings.filterwarnings("ignore", "The number of unique classes")  # scikit-learn, at one shot
    sets = photo_sets(options.data)
    embedded = cache(lambda name, method: Embedded(sets[name], method))
    for part in options.parts:
        if part == "cifar":
            cifar(options.data, options.cifar_images)
        else:
            parts[part](sets, embedded)


if __name__ == "__main__":
    main()
