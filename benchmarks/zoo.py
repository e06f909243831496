"""Every method's speed, beside a peer where one has it: python benchmarks/zoo.py [PART...]

heads      evaluation on cached 512-d features, against EasyFSL
steps      a training step and an evaluated episode of every method, at 28 and 84 px
interface  a whole small run through the command line and through Python
"""

import subprocess
import sys
import tempfile
import time
from functools import partial

from evaluation import SIZES, clusters
from harness import header, in_own_process, median_seconds, plan_of, row, trainer_of

WAYS = (5, 50)
TUNED = {"name": "tuned", "lr": 1e-4, "scale": 1}
UNSHIFTED = {"sharpness": 1, "score_shifted": False}
# EasyFSL's class, and our head with that class's default hyperparameters.
HEADS = {
    "SimpleShot": {"name": "cosine"},
    "MatchingNetworks": {"name": "matching", "scale": 1, "normalise": "support"},
    "FEAT": {"name": "feat"},
    "Finetune": TUNED | {"steps": 200},
    "BDCSPN": {"name": "bd-cspn", "top": 0} | UNSHIFTED,
    "LaplacianShot": {"name": "laplacian"} | UNSHIFTED,
    "TIM": TUNED | {"steps": 50, "scale": 10, "entropy": 0.1, "marginal": 1},
    "PTMAP": {"name": "pt-map", "steps": 10},
    "TransductiveFinetuning": TUNED
    | {"metric": "euclidean", "steps": 25, "lr": 5e-5, "entropy": 1},
    "RelationNetworks": {"name": "relation"},
}
MAP = (64, 5, 5)


def seconds_each(evaluate, budget=0.5, count=1):
    """Seconds an episode, from as many episodes as take about `budget` seconds."""
    while (spent := median_seconds(partial(evaluate, count), 1, warm_up=0)) < budget:
        count = max(2 * count, int(count * 1.2 * budget / spent))
    return spent / count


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
    from fsz.engine.evaluator import Evaluator

    fsz.tune_allocator()
    data, seconds = fsz.Features(*unit_features(name)), []
    for ways in WAYS:
        head = HEADS[name] | ({"reads": 5 * ways} if name == "MatchingNetworks" else {})
        settings = {"head": head, "transforms": ["power"] * (name == "PTMAP")}
        maps = {"backbone": torch.nn.Unflatten(1, MAP)} if name == "RelationNetworks" else {}
        plan = plan_of(
            method="protonet", set=settings, dataset=data, split="all", ways=ways, steps=0, **maps
        )
        evaluator = Evaluator(plan.model.to(plan.device), plan.test, plan.device)
        evaluator.bank.fetch(slice(None))
        seconds.append(seconds_each(partial(evaluator.episodes, plan.shape, seed=0)))
    return seconds


def easyfsl_heads(name):
    import torch
    from easyfsl import methods
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.modules import MultiHeadAttention
    from easyfsl.utils import evaluate

    import peers

    vectors, labels = unit_features(name)
    vectors = torch.from_numpy(vectors)
    vectors = vectors.view(-1, *MAP) if name == "RelationNetworks" else vectors
    dataset, dim = FeaturesDataset(labels.tolist(), vectors, []), vectors.shape[1]
    needs = {
        "FEAT": {"attention_module": MultiHeadAttention(1, dim, dim, dim)},
        **dict.fromkeys(("MatchingNetworks", "RelationNetworks"), {"feature_dimension": dim}),  # noqa: RUF024
    }
    model = getattr(methods, name)(**needs.get(name, {})).to(peers.DEVICE)

    def run(ways, count):
        evaluate(model, peers.easyfsl_loader(dataset, ways, 5, 15, count), peers.DEVICE, False)

    # Building a loader is left out, as building our evaluator is.
    setup = median_seconds(lambda: peers.easyfsl_loader(dataset, 5, 5, 15, 1), 3)
    return [seconds_each(lambda n, w=ways: run(w, n), 0.5 + 50 * setup) for ways in WAYS]


def all_of(side):
    return {name: globals()[side](name) for name in HEADS}


def matrix_rate():
    import torch

    matrix = torch.randn(2048, 2048)
    return 2 * 2048**3 / median_seconds(lambda: matrix @ matrix, 3) / 1e9


def heads():
    header("A 5-shot episode", "fsz", "EasyFSL", "Ratio")
    ours, theirs = (in_own_process(all_of, side=side) for side in ("fsz_heads", "easyfsl_heads"))
    for name in HEADS:
        for ways, *seconds in zip(WAYS, ours[name], theirs[name], strict=True):
            row(f"{name}, {ways}-way", *seconds, "ms")
    print(f"\nA large float32 matrix product runs at {matrix_rate():.0f} GFLOP/s.\n")


def steps():
    import fsz
    from fsz.engine.evaluator import Evaluator
    from fsz.registry import Registry

    fsz.tune_allocator()
    sizes = (28, 84)
    header(
        "Method",
        *(f"{what}, {size} px (ms)" for size in sizes for what in ("Step", "5-way episode")),
    )
    for method in (name for name in Registry().names("methods") if name != "classifier"):
        cells = []
        for size in sizes:
            plan = plan_of(method=method, image_size=size)
            step = median_seconds(trainer_of(plan).step, 1, warm_up=size == 28)
            evaluator = Evaluator(plan.model.to(plan.device), plan.test.thinned(5, 20), plan.device)
            evaluator.bank.fetch(slice(None))
            batch = 32 if evaluator.bank.embedded and not plan.model.needs_maps else 1
            cells += [
                step,
                seconds_each(partial(evaluator.episodes, plan.shape, seed=0), 0.1, batch),
            ]
        print(
            f"| {method} | " + " | ".join(f"{1000 * cell:,.2f}" for cell in cells) + " |",
            flush=True,
        )


def interface():
    header("An untrained 50-way run, images decoded", "Seconds")
    plan_of(method="protonet")
    python = "import fsz, sys; fsz.run('mahinet', ways=50, steps=0, out=sys.argv[1])"
    for name, arguments in (
        ("fsz run", "-m fsz run --method mahinet --ways 50 --steps 0 --out".split()),  # noqa: SIM905
        ("fsz.run", ["-c", python]),
    ):
        with tempfile.TemporaryDirectory() as out:
            started = time.perf_counter()
            subprocess.run([sys.executable, *arguments, out], check=True, capture_output=True)
            print(f"| `{name}` | {time.perf_counter() - started:.1f} |")


if __name__ == "__main__":
    for part in sys.argv[1:] or ("heads", "steps", "interface"):
        {"heads": heads, "steps": steps, "interface": interface}[part]()
