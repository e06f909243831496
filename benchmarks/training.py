"""Training steps against EasyFSL and learn2learn: python benchmarks/training.py DATA_DIR"""

import sys
from pathlib import Path

from harness import header, in_own_process, median_seconds, plan_of, row, trainer_of

PROTONET = {"ways": 50, "shots": 5, "queries": 5}
META_BATCH, INNER_STEPS, INNER_LR = 4, 3, 0.1


def omniglot(data_dir, method, settings=None, **options):
    data = {"dataset": "mcfs-omniglot", "data_dir": data_dir}
    return plan_of(method=method, set=settings, **data, **options)


def fsz_protonet(data_dir, precision):
    import fsz

    fsz.tune_allocator()
    settings = {"train": PROTONET | {"precision": precision, "rotate_roles": False}}
    return median_seconds(trainer_of(omniglot(data_dir, "protonet", settings)).step, 12, 3)


def easyfsl_protonet(data_dir, from_files, tuned_allocator):
    import torch
    from easyfsl.methods import PrototypicalNetworks

    import fsz
    import peers

    if tuned_allocator:
        fsz.tune_allocator()
    subset = omniglot(data_dir, "protonet").train
    dataset = peers.Characters(subset, data_dir) if from_files else peers.InMemory(subset)
    model = PrototypicalNetworks(peers.conv4()).to(peers.DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    episodes = iter(peers.easyfsl_loader(dataset, *PROTONET.values(), 100))

    def step():
        support, support_labels, query, labels = (t.to(peers.DEVICE) for t in next(episodes)[:4])
        optimizer.zero_grad()
        model.process_support_set(support, support_labels)
        torch.nn.functional.cross_entropy(model(query), labels).backward()
        optimizer.step()

    return median_seconds(step, 12, 3)


def fsz_maml(data_dir, shots, order, statistics):
    import fsz

    fsz.tune_allocator()
    adapter = {"steps": INNER_STEPS, "lr": INNER_LR, "order": order, "statistics": statistics}
    settings = {"train.episodes": META_BATCH, "adapter": adapter}
    plan = omniglot(data_dir, "maml", settings, budget="paper", ways=5, shots=shots)
    return median_seconds(trainer_of(plan).step, 5)


def learn2learn_maml(data_dir, shots, order):
    import learn2learn as l2l
    import torch
    from torch.nn.functional import cross_entropy

    import peers

    dataset = peers.InMemory(omniglot(data_dir, "protonet").train)
    episodes = iter(peers.easyfsl_loader(dataset, 5, shots, shots, 100))
    net = torch.nn.Sequential(peers.conv4(), torch.nn.Linear(64, 5)).to(peers.DEVICE)
    maml = l2l.algorithms.MAML(net, INNER_LR, first_order=order == 1)
    optimizer = torch.optim.Adam(maml.parameters(), 1e-3)

    def step():
        optimizer.zero_grad()
        for _ in range(META_BATCH):
            support, own, query, labels = (t.to(peers.DEVICE) for t in next(episodes)[:4])
            learner = maml.clone()
            for _ in range(INNER_STEPS):
                learner.adapt(cross_entropy(learner(support), own))
            (cross_entropy(learner(query), labels) / META_BATCH).backward()
        optimizer.step()

    return median_seconds(step, 5)


if __name__ == "__main__":
    data = {"data_dir": Path(sys.argv[1]).resolve()}
    header("One step", "fsz", "Peer", "Ratio")
    if "maml" not in sys.argv:
        for name, precision, from_files, tuned in (
            ("each as its users get it", "auto", True, False),
            ("float32, equal allocator, EasyFSL on tensors in memory", "float32", False, True),
        ):
            ours = in_own_process(fsz_protonet, **data, precision=precision)
            theirs = in_own_process(
                easyfsl_protonet, **data, from_files=from_files, tuned_allocator=tuned
            )
            row(f"ProtoNet, 500 images: {name}", ours, theirs, "ms")
    if "protonet" not in sys.argv:
        for shots, order in ((1, 2), (5, 2), (5, 1)):
            theirs = in_own_process(learn2learn_maml, **data, shots=shots, order=order)
            for statistics in ("batch", "running"):
                ours = in_own_process(
                    fsz_maml, **data, shots=shots, order=order, statistics=statistics
                )
                name = f"MAML, order {order}, 5-way {shots}-shot, `{statistics}` statistics"
                row(name, ours, theirs, "ms")
