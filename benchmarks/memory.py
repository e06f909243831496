"""Counts the bytes of every cell of the papers' grids on a fake GPU of 8 GiB, under both budgets.

A stand-in with each dataset's image size takes its place, so this needs no data.
"""

import os
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import fsz
from fsz.evaluate.evaluator import Evaluator
from fsz.model.stages import stages_of
from fsz.plan.planning import make_plan
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry
from fsz.runtime import memory
from fsz.settings.grid import expand_grid
from fsz.train import rehearsal, stage_cache

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from fake_gpu import CUDA, fake_gpu, moved  # noqa: E402

FREE = 8 << 30
MOST_OPERATORS = 25_000
"""Long inner loops and meta-batches repeat themselves well within this."""


class StandIn(fsz.Source):
    def __init__(self, real, by_image):
        self.image_size, self.channels = real.image_size, real.channels
        self.augmentation, self.by_image = real.augmentation, by_image

    def samples(self):
        random = np.random.default_rng(0)
        for label in range(100 if self.by_image else 170):
            for number in range(110 if self.by_image else 35):
                split = "train" if label < 100 else "val" if label < 120 else "test"
                if self.by_image:
                    split = "train" if number < 100 else "test"
                image = random.integers(0, 255, (4, 4, 3), np.uint8)
                yield fsz.Sample(image, str(label), f"{label} {number}", str(label % 20), split)


def counted(plan, known):
    """The most that a step or a batch of episodes holds, with the weights and the data."""
    on_gpu, peaks = replace(plan, device=CUDA), []

    def step(stage):
        trainer = stage_cache.trainer_of(stage._replace(model=moved(stage.model)), on_gpu)
        trainer.learner.start(trainer.model, trainer.data)
        trainer.step()

    def evaluate(draw):
        Evaluator(moved(plan.model), CUDA).predict(plan.tasks, draw)

    jobs = {
        str(s.model.settings.of_stage(s.name)): partial(step, s) for s in stages_of(plan.model, 0)
    }
    shape = plan.tasks.ways, plan.tasks.shots, str(plan.model.settings.parts())
    jobs[shape] = partial(evaluate, plan.tasks.draw(0, min(8, plan.tasks.count)))
    for key, job in jobs.items():
        if (key := (key, plan.dataset.image_size)) not in known:
            with fake_gpu(FREE):
                known[key] = memory.peak_bytes(job, MOST_OPERATORS)
        peaks.append(known[key])
    return max(peaks)


def main(grids):
    registry, shared, sources, known = Registry(), Shared(), {}, {}
    print("| Grid | Budget | Cells | Largest that runs | Refused |\n|---|---|---|---|---|")
    for grid in grids:
        for budget in ("quick", "paper"):
            cells = expand_grid(grid, {"budget": budget, "device": "cpu", "train_seeds": 1}).cells
            peaks, refused = [], []
            for cell in cells:
                real = registry.load("datasets", cell.dataset)
                source = sources.setdefault(real, StandIn(real, cell.protocol == "supervised"))
                plan = make_plan(replace(cell, dataset=source), registry, shared)
                name = f"{cell.label_from()} {plan.tasks.ways}w{cell.shots}s"
                try:
                    with (
                        mock.patch.object(memory, "free_bytes", lambda device: FREE),
                        mock.patch.object(rehearsal, "precision_of", lambda *_: "float32"),
                    ):
                        rehearsal.require_memory(replace(plan, device=CUDA))
                except fsz.InputError:
                    refused.append(name)
                else:
                    peaks.append((counted(plan, known), name))
            largest = f"{max(peaks)[0] / 2**30:.1f} GiB, {max(peaks)[1]}"
            row = grid.stem, budget, str(len(cells)), largest, ", ".join(refused)
            print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FSZ_CACHE_DIR"] = cache
        tables = sorted(ROOT.glob("grids/mahinet-table-*.toml"))
        main(list(map(Path, sys.argv[1:])) or [ROOT / "grids/local-descriptor.toml", *tables])
