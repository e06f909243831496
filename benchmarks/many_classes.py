"""Very many classes of 384-d features, one of them huge: fsz beside scikit-learn and FAISS.

Each row runs in a process of its own, whose peak memory includes the input. FAISS needs
`pip install faiss-cpu`.
"""

import argparse
import resource
import time
from tempfile import TemporaryDirectory

import numpy as np

from harness import in_own_process, print_table

DIM, SHOTS, HUGE, QUERIES, SIBLINGS = 384, 5, 10_000, 10_000, 20


def data(classes):
    """Classes lie around their parents, and some directions vary more, as in real features."""
    random = np.random.default_rng(0)
    spread = np.arange(1, DIM + 1, dtype="f4") ** -0.3
    parents = np.arange(classes + 1) // SIBLINGS
    centres = random.standard_normal((parents[-1] + 1, DIM), "f4")[parents]
    centres += random.standard_normal(centres.shape, "f4")

    def images(labels):
        vectors = random.standard_normal((len(labels), DIM), "f4")
        for start in range(0, len(labels), QUERIES):
            part = slice(start, start + QUERIES)
            vectors[part] = (2.4 * vectors[part] + centres[labels[part]]) * spread
        return vectors

    y = np.repeat(np.arange(classes + 1), [HUGE] + [SHOTS] * classes)
    asked = random.integers(0, classes + 1, QUERIES)
    return images(y), y, parents[y], images(asked), asked


def with_fsz(X, y, parents, queries, lap):
    import fsz

    classifier = fsz.Classifier().fit(X, y, parents)
    lap()
    with TemporaryDirectory() as folder:
        classifier.save(folder)
    lap()
    return classifier.predict(queries)


def with_scikit_learn(X, y, parents, queries, lap):
    from sklearn.neighbors import NearestCentroid

    classifier = NearestCentroid().fit(X, y)
    lap(), lap()
    return classifier.predict(queries)


def with_faiss(X, y, parents, queries, lap, means=False):
    import faiss

    if means:
        y, starts, counts = np.unique(y, return_index=True, return_counts=True)
        X = np.add.reduceat(X, starts) / counts[:, None].astype("f4")
    index = faiss.IndexFlatL2(DIM)
    index.add(X)
    lap(), lap()
    return y[index.search(queries, 1)[1][:, 0]]


METHODS = {
    "fsz": lambda X, y, parents, *rest: with_fsz(X, y, None, *rest),
    "fsz, with parents": with_fsz,
    "NearestCentroid": with_scikit_learn,
    "FAISS, all images": with_faiss,
    "FAISS, class means": lambda *arguments: with_faiss(*arguments, means=True),
}


def measure(method, classes):
    *inputs, asked = data(classes)
    small = [each[-2 * DIM :] for each in inputs[:3]]
    METHODS[method](*small, inputs[3][:2], lambda: None)  # imports are not timed
    times = [time.perf_counter()]
    predicted = METHODS[method](*inputs, lambda: times.append(time.perf_counter()))
    fit, save, answer = np.diff([*times, time.perf_counter()])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    saving = f"{save:.1f}" if method.startswith("fsz") else ""
    accuracy = 100 * np.mean(predicted == asked)
    return [f"{fit:.1f}", saving, f"{answer:.1f}", f"{peak:.2f}", f"{accuracy:.1f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--classes", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    options = parser.parse_args()
    rows = [
        [f"{classes:,}", method, *in_own_process(measure, method=method, classes=classes)]
        for classes in options.classes
        for method in options.methods
    ]
    header = ["Classes", "Method", "Fit (s)", "Save (s)", "Answer (s)", "Peak (GB)", "Accuracy"]
    print_table(header, *rows)


if __name__ == "__main__":
    main()
