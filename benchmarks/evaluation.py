"""Evaluation against EasyFSL: python benchmarks/evaluation.py features | images DIR | many DIR"""

import sys
from functools import partial
from pathlib import Path

import numpy as np

from harness import header, in_own_process, median_seconds, plan_of, row

EPISODES, QUERIES = 600, 15
SHAPES = [(5, 1), (5, 5), (20, 5), (50, 5)]
# Classes, images a class, and dimensions: those of mcfsImageNet and of mcfsOmniglot.
SIZES = [(152, 180, 512), (1624, 20, 64)]


def clusters(classes, images, dim):
    """About 90% of 50-way 5-shot queries are nearest to their own class."""
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(classes), images)
    centres = random.standard_normal((classes, dim)) * 2.9 / dim**0.36
    return (centres[labels] + random.standard_normal((len(labels), dim))).astype("f"), labels


def fsz_on_features(size, shapes):
    import fsz
    from fsz.evaluate.evaluator import Evaluator

    fsz.tune_allocator()
    features, seconds = fsz.Features(*clusters(*size)), []
    for ways, shots in shapes:
        plan = plan_of(method="protonet", dataset=features, split="all", ways=ways, shots=shots)
        evaluator = Evaluator(plan.model, plan.device)

        seconds.append(median_seconds(partial(evaluator.score, plan.tasks), 5))
    return seconds


def easyfsl_on_features(size, shapes):
    import torch
    from easyfsl.datasets import FeaturesDataset
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.utils import evaluate

    import peers

    vectors, labels = clusters(*size)
    dataset = FeaturesDataset(labels.tolist(), torch.from_numpy(vectors), list(range(size[0])))
    seconds = []
    for ways, shots in shapes:
        loader = peers.easyfsl_loader(dataset, ways, shots, QUERIES, EPISODES)

        def run(loader=loader):
            return evaluate(PrototypicalNetworks(), loader, peers.DEVICE, use_tqdm=False)

        seconds.append(median_seconds(run, 3, warm_up=0))
    return seconds


def omniglot(data_dir):
    return plan_of(method="protonet", dataset="mcfs-omniglot", data_dir=data_dir, ways=50, steps=0)


def fsz_on_images(data_dir):
    import fsz
    from fsz.evaluate.evaluator import Evaluator

    fsz.tune_allocator()
    plan = omniglot(data_dir)
    return median_seconds(lambda: Evaluator(plan.model, plan.device).score(plan.tasks), 1)


def easyfsl_on_images(data_dir, from_files, episodes=30):
    """Its episodes all cost the same, so a share of them is timed."""
    from easyfsl.methods import PrototypicalNetworks
    from easyfsl.utils import evaluate

    import peers

    subset = omniglot(data_dir).division.test
    dataset = peers.Characters(subset, data_dir) if from_files else peers.InMemory(subset)
    model = PrototypicalNetworks(peers.flat_conv4()).to(peers.DEVICE)
    loader = peers.easyfsl_loader(dataset, 50, 5, QUERIES, episodes)
    seconds = median_seconds(lambda: evaluate(model, loader, peers.DEVICE, False), 1, warm_up=0)
    return seconds * EPISODES / episodes


def many_episodes(data_dir):
    from fsz.evaluate.evaluator import Evaluator

    plan = plan_of(
        method="mahinet",
        episodes=10_000,
        dataset="mcfs-omniglot",
        data_dir=data_dir,
        ways=50,
        steps=0,
    )
    return median_seconds(lambda: Evaluator(plan.model, plan.device).score(plan.tasks), 1)


if __name__ == "__main__":
    if sys.argv[1] == "many":
        print(f"10,000 50-way MahiNet episodes, with embedding: {many_episodes(sys.argv[2]):.2f} s")
        sys.exit()
    header(f"{EPISODES} episodes", "fsz", "EasyFSL", "Ratio")
    if sys.argv[1:] == ["features"]:
        for size in SIZES:
            ours = in_own_process(fsz_on_features, size=size, shapes=SHAPES)
            theirs = in_own_process(easyfsl_on_features, size=size, shapes=SHAPES)
            for (ways, shots), *seconds in zip(SHAPES, ours, theirs, strict=True):
                row(f"{size[0]} × {size[1]} × {size[2]}-d, {ways}-way {shots}-shot", *seconds, "ms")
    else:
        folder = Path(sys.argv[2]).resolve()
        ours = in_own_process(fsz_on_images, data_dir=folder)
        for name, from_files in (("reading files", True), ("on tensors in memory", False)):
            theirs = in_own_process(easyfsl_on_images, data_dir=folder, from_files=from_files)
            row(f"mcfsOmniglot images, 50-way 5-shot; EasyFSL {name}", ours, theirs)
