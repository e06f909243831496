"""What a taxonomy gives a frozen backbone, with no training. DATA is as photo_sets.py says."""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import fsz
from fsz.api.teaching import Teacher
from fsz.data.taxonomy import Parent
from fsz.evaluate.taught import Taught
from fsz.results.statistics import t_interval
from fsz.settings.request import RunOptions
from harness import print_table
from photo_sets import PhotoSet, by_class, flat, grocery

DRAWS = {1: 20, 5: 4, 16: 4}
GROCERY_DRAWS = 10


def cifar(data):
    """All 100 classes at once, from CIFAR-100's test part. Its training part chose the settings."""
    folder = next(data.rglob("cifar/test"))
    photos = PhotoSet(by_class(folder, 0, 20), by_class(folder, 20, 20))
    lists = [next(data.rglob(f"splits/cifar-fs/{part}.json")) for part in ("train", "val", "test")]
    parents = {fine: coarse for file in lists for coarse, fine in json.loads(file.read_text())}
    teacher, examples = Teacher.first(RunOptions(method="auto-small"), *flat(photos.pool), None)
    pool, test = (
        teacher.shown(examples),
        teacher.shown(teacher.further(*flat(photos.test), None)[1]),
    )
    output = teacher.checkpoint.model.context.vector_pieces[0][0]

    def auto(support, taxonomy):
        support = replace(support, parents=[Parent(taxonomy.get(name)) for name in support.labels])
        taught = Taught(teacher.checkpoint, support, {}, {})
        return taught.classes[taught.support.logits(test.inputs).argmax(1).numpy()]

    def protonet(support, taxonomy):
        coarse = [taxonomy.get(name) for name in support.labels]
        classifier = fsz.Classifier(method="protonet")
        classifier.fit(support.inputs[:, :output], support.labels, coarse)
        return classifier.predict(test.inputs[:, :output])

    def accuracies(predicted):
        pairs = list(zip(predicted, test.labels, strict=True))
        return 100 * np.mean([(a == b, parents[a] == parents[b]) for a, b in pairs], 0)

    rows = []
    for name, method in {"`auto-small`": auto, "`protonet`": protonet}.items():
        for shots, count in DRAWS.items():
            found = []
            for number in range(count):
                drawn = list(map(str, flat(photos.draw(shots, number))[0]))
                support = pool.where(np.isin(pool.paths, drawn))
                shuffled = np.random.default_rng(number).permutation(list(parents.values()))
                taxonomies = ({}, parents, dict(zip(parents, shuffled.tolist(), strict=True)))
                found.append([accuracies(method(support, each)) for each in taxonomies])
            without, true, random = np.swapaxes(found, 0, 1)
            gains = [*(true - without).T, (random - without)[:, 0]]
            figures = [f"{gain.mean():+.2f} ± {t_interval(gain):.2f}" for gain in gains]
            rows.append([name, str(shots), "{:.1f} / {:.1f}".format(*without.mean(0)), *figures])
    header = ["Method", "Shots", "Flat, fine / coarse", "Fine", "Coarse", "Fine, random hierarchy"]
    print_table(header, *rows)


def fallback(data):
    """Grocery at five shots, with the three levels of its folders."""
    photos, rows = grocery(data), []
    # A product that is the only one of its kind lies directly in its group's folder.
    lineages = {
        name: (*paths[0].parts[paths[0].parts.index("train") + 1 : -2], name)[:2]
        for name, paths in photos.pool.items()
    }
    draws, gains = [], []
    for number in range(GROCERY_DRAWS):
        paths, labels = flat(photos.draw(5, number))
        without, found = (
            _tested(fsz.Classifier().fit(paths, labels, coarse), flat(photos.test))
            for coarse in (None, [lineages[label] for label in labels])
        )
        draws.append([(*each.shares[::-1], each.accuracy) for each in found.fallbacks])
        gains.append(found.accuracy - without.accuracy)
    for each, figures in zip(found.fallbacks, np.swapaxes(draws, 0, 1), strict=True):
        specific = figures[:, :2].sum(1)
        both = f"{specific.mean():.1f} ({specific.min():.1f} to {specific.max():.1f})"
        rows.append([f"{each.confidence:.0%}", *(f"{x:.1f}" for x in figures.mean(0)), both])
    print_table(["Confidence", "Product", "Kind", "Group", "Right", "Product or kind"], *rows)
    print(f"The taxonomy adds {np.mean(gains):+.2f} ± {t_interval(np.array(gains)):.2f} points.")


def _tested(classifier, test):
    with TemporaryDirectory() as folder:
        classifier.save(folder)
        return fsz.fit(model=folder, test=test)


def main():
    parts = {"cifar": cifar, "fallback": fallback}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    fsz.tune_allocator()
    for part in options.parts:
        parts[part](options.data)


if __name__ == "__main__":
    main()
