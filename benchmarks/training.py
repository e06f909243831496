"""ProtoNet's training step against EasyFSL: python benchmarks/training.py DATA_DIR"""

import sys
from pathlib import Path

from harness import header, in_own_process, median_seconds, plan_of, row, trainer_of

EPISODE = {"ways": 50, "shots": 5, "queries": 5}


def omniglot(data_dir, settings=None):
    return plan_of(method="protonet", set=settings, dataset="mcfs-omniglot", data_dir=data_dir)


def fsz_protonet(data_dir, precision):
    import fsz

    fsz.tune_allocator()
    settings = {"train": EPISODE | {"precision": precision, "rotate_roles": False}}
    return median_seconds(trainer_of(omniglot(data_dir, settings)).step, 12, 3)


def easyfsl_protonet(data_dir, from_files, tuned_allocator):
    import fsz
    import peers

    if tuned_allocator:
        fsz.tune_allocator()
    subset = omniglot(data_dir).division.train
    dataset = peers.Characters(subset, data_dir) if from_files else peers.InMemory(subset)
    model = peers.Episodic(peers.easyfsl_method("PrototypicalNetworks", peers.flat_conv4(), 64))
    return median_seconds(model.trainer(peers.episodes_of(dataset, *EPISODE.values())), 12, 3)


if __name__ == "__main__":
    data = {"data_dir": Path(sys.argv[1]).resolve()}
    header("One step on 500 images", "fsz", "EasyFSL", "Ratio")
    for name, precision, from_files, tuned in (
        ("Each as its users get it", "auto", True, False),
        ("float32, equal allocator, EasyFSL on tensors in memory", "float32", False, True),
    ):
        ours = in_own_process(fsz_protonet, **data, precision=precision)
        theirs = in_own_process(
            easyfsl_protonet, **data, from_files=from_files, tuned_allocator=tuned
        )
        row(name, ours, theirs, "ms")
