"""What local-descriptor prototypes add when one shot of each class is wrong or cluttered.

python benchmarks/spoilt_shots.py RUN... [--data-dir DIR] [--split val] [--temperatures 1 30]

Each run's backbone is scored with plain means and with the weighted prototypes, on the same 5-way
5-shot episodes. Differences are paired against the first run's plain means.
"""

import argparse
from dataclasses import replace

import numpy as np
import torch

import fsz
from fsz.evaluate.bank import ImageBank, episodes_of
from fsz.results.statistics import t_interval
from fsz_plugins.local_descriptor import LocalDescriptor
from fsz_plugins.prototypes import Mean
from harness import plan_of

CONDITIONS = ("Clean", "A wrong shot", "A cluttered shot")


def spoilt(support, strangers, condition, random):
    """The first shot of each way is a stranger's image, or has a quarter covered by one."""
    support, half = support.clone(), support.shape[-1] // 2
    if condition == "A wrong shot":
        support[:, 0] = strangers
    elif condition == "A cluttered shot":
        for shot, stranger in zip(support[:, 0], strangers, strict=True):
            top, left = random.integers(0, half + 1, 2)
            patch = np.s_[:, top : top + half, left : left + half]
            shot[patch] = stranger[patch]
    return support


@torch.no_grad()
def accuracies(plan, builders):
    """`[builders, conditions, episodes]`, in percent."""
    model, subset, random = plan.model.eval(), plan.tasks.query, np.random.default_rng(0)
    images = ImageBank(subset.dataset.store, subset.rows, plan.device)
    model.needs_maps, coarse = True, np.zeros(len(subset.classes), np.int64)
    found = np.zeros((len(builders), len(CONDITIONS), plan.tasks.count))
    for number in range(plan.tasks.count):
        draw = plan.tasks.draw(number, number + 1)
        raw = episodes_of(draw, images, images, coarse)
        outside = np.flatnonzero(~np.isin(subset.labels, draw.classes))
        strangers = images.gather(random.choice(outside, plan.tasks.ways))
        clean = model.embedded(raw)
        for column, condition in enumerate(CONDITIONS):
            support = clean.support.clone()
            support[0, :, 0] = model.embed(
                spoilt(raw.support[0], strangers, condition, random)[:, 0]
            )
            for row, builder in enumerate(builders.values()):
                model.prototypes = builder
                ways = model(replace(clean, support=support)).argmax(2).cpu().numpy()
                found[row, column, number] = 100 * (ways == draw.labels).mean()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--data-dir")
    parser.add_argument("--split", default="test")
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--temperatures", nargs="*", type=float, default=[1, 30])
    options = parser.parse_args()
    fsz.tune_allocator()
    builders = {"Means": Mean()}
    builders |= {f"Weighted, T = {t:g}": LocalDescriptor(t) for t in options.temperatures}
    print("| Trained as | Prototypes | " + " | ".join(CONDITIONS) + " |\n" + "|---" * 5 + "|")
    reference = None
    for run in options.runs:
        result = fsz.load_result(run)
        data = {"dataset": result.dataset, "data_dir": options.data_dir, "split": options.split}
        found = accuracies(plan_of(checkpoint=run, episodes=options.episodes, **data), builders)
        reference = found[0] if reference is None else reference
        for name, scores in zip(builders, found, strict=True):
            cells = [
                f"{own.mean():.2f}"
                + f" ({gain.mean():+.2f} ± {t_interval(gain):.2f})" * bool(gain.any())
                for own, gain in zip(scores, scores - reference, strict=True)
            ]
            print(f"| `{result.method}` | {name} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
