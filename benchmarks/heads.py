"""Heads on cached 512-d features, against EasyFSL: python benchmarks/heads.py"""

from functools import partial

from evaluation import SIZES, clusters
from harness import (
    header,
    in_own_process,
    matrix_rate,
    median_seconds,
    operations,
    plan_of,
    row,
    score,
    seconds_each,
)

WAYS, SHOTS = (5, 50), 5
TUNED = {"name": "tuned", "lr": 1e-4, "scale": 1}
UNSHIFTED = {"sharpness": 1, "score_shifted": False}
# EasyFSL's class, and our head with that class's default hyperparameters.
HEADS = {
    "SimpleShot": {"name": "cosine"},
    "MatchingNetworks": {"name": "matching", "scale": 1, "normalise": "support"},
    "FEAT": {"name": "feat"},
    "Finetune": TUNED | {"steps": 200},
    "BDCSPN": {"name": "bd-cspn", "top": 0} | UNSHIFTED,
    "LaplacianShot": {"name": "laplacian", "softmax_over": "images"} | UNSHIFTED,
    "TIM": TUNED | {"steps": 50, "scale": 10, "entropy": 0.1, "marginal": 1},
    "PTMAP": {"name": "pt-map", "steps": 10, "centred": False},
    "TransductiveFinetuning": TUNED
    | {"metric": "euclidean", "steps": 25, "lr": 5e-5, "entropy": 1},
    "RelationNetworks": {"name": "relation"},
}
MAP = (64, 5, 5)


def head_of(name, ways):
    """EasyFSL's Matching Networks read the support set once for each of its images."""
    return HEADS[name] | ({"reads": SHOTS * ways} if name == "MatchingNetworks" else {})


def unit_features(name):
    classes, images, dim = SIZES[0]
    vectors, labels = clusters(
        classes,
        40 if name == "RelationNetworks" else images,
        1600 if name == "RelationNetworks" else dim,
    )
    vectors = abs(vectors + 1)
    return vectors / (vectors**2).sum(1, keepdims=True) ** 0.5, labels


def fsz_heads(name):
    import torch

    import fsz
    from fsz.evaluate.evaluator import Evaluator

    fsz.tune_allocator()
    data, figures = fsz.Features(*unit_features(name)), []
    for ways in WAYS:
        settings = {"head": head_of(name, ways), "transforms": ["power"] * (name == "PTMAP")}
        maps = {"backbone": torch.nn.Unflatten(1, MAP)} if name == "RelationNetworks" else {}
        plan = plan_of(
            method="protonet", set=settings, dataset=data, split="all", ways=ways, steps=0, **maps
        )
        evaluator = Evaluator(plan.model, plan.device)
        evaluator.bank(plan.tasks.query).fetch(slice(None))
        evaluate = partial(score, evaluator, plan.tasks.query, plan.tasks.shape)
        figures.append((seconds_each(evaluate), operations(partial(evaluate, 1))))
    return figures


def easyfsl_heads(name):
    import torch
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.utils import evaluate

    import peers

    vectors, labels = unit_features(name)
    vectors = torch.from_numpy(vectors)
    vectors = vectors.view(-1, *MAP) if name == "RelationNetworks" else vectors
    dataset, dim = FeaturesDataset(labels.tolist(), vectors, []), vectors.shape[1]
    model = peers.easyfsl_method(name, None, dim)

    def run(ways, count):
        evaluate(model, peers.easyfsl_loader(dataset, ways, 5, 15, count), peers.DEVICE, False)

    # Enough episodes that building their loader is at most 2% of the time.
    setup = median_seconds(lambda: peers.easyfsl_loader(dataset, 5, 5, 15, 1), 3)
    return [seconds_each(lambda n, w=ways: run(w, n), 0.5 + 50 * setup) for ways in WAYS]


def all_of(side):
    return {name: globals()[side](name) for name in HEADS}


if __name__ == "__main__":
    header("A 5-shot episode", "fsz", "EasyFSL", "Ratio", "Of the matrix rate")
    ours, theirs = (in_own_process(all_of, side=side) for side in ("fsz_heads", "easyfsl_heads"))
    rate = matrix_rate()
    for name in HEADS:
        for ways, (seconds, work), peer in zip(WAYS, ours[name], theirs[name], strict=True):
            row(f"{name}, {ways}-way", seconds, peer, "ms", f"{work / seconds / rate:.0%}")
    print(f"\nThe matrix rate is {rate / 1e9:.0f} GFLOP/s.")
