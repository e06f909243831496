"""How time and memory grow: python benchmarks/scale.py [PART...]

startup   `fsz --help` and `fsz list`
episodes  peak memory at 10x the episodes
loading   decoding 10x the images
predict   prediction with 5,000 classes
report    a report over 10x the runs
upkeep    MahiNet's memory update against the paper's per-sample loop
"""

import io
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from harness import in_own_process, median_seconds


def measured(command, **environment):
    """Run `fsz COMMAND`, and print its time and its peak memory."""
    arguments, started = [sys.executable, "-m", "fsz", *command.split()], time.perf_counter()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(arguments, env=os.environ | environment, **quiet)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    seconds = time.perf_counter() - started
    print(f"| `fsz {command}` | {seconds:.2f} s | {usage.ru_maxrss / 1024:,.0f} MB |", flush=True)


def startup():
    for command in ("--help", "list"):
        measured(command)


def episodes():
    for count in (600, 6000):
        measured(f"run --method mahinet --ways 50 --steps 0 --episodes {count}")
    for count in (60, 600):
        measured(f"run --method maml --steps 0 --shots 1 --episodes {count}")


def write_photos(name, classes, images):
    random = np.random.default_rng(classes)
    with zipfile.ZipFile(name, "w") as archive:
        for number in range(classes * images):
            buffer, pixels = io.BytesIO(), random.integers(0, 255, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).resize((160, 120)).save(buffer, "JPEG")
            archive.writestr(f"c{number % classes}/{number}.jpg", buffer.getvalue())


def loading():
    for classes in (2, 100, 1000):
        write_photos(f"{classes * 30}.zip", classes, 30)
        measured(f"data info {classes * 30}.zip", FSZ_CACHE_DIR="cache")


def predict():
    write_photos("5000-classes.zip", 5000, 2)
    write_photos("2000-queries.zip", 20, 100)
    model = "--method protonet --backbone timm/resnet18.a1_in1k --image-size 32"
    measured(f"predict {model} --support 5000-classes.zip 2000-queries.zip --json")


def report():
    measured("run --method protonet --steps 0 --out one")
    stored = json.loads(Path("one/result.json").read_text())
    for count in (50, 500):
        for number in range(count):
            folder = shutil.copytree(
                "one", f"{count}/{number}", ignore=lambda *_: ["model.safetensors"]
            )
            ways = 5 + number % 5
            changes = {"label": f"m{number // 5}", "ways": ways, "episodes_hash": str(ways)}
            Path(folder, "result.json").write_text(
                json.dumps(stored | changes | {"run_key": str(number)})
            )
        measured(f"report {count} --output {count}.html")


def time_upkeep(classes=100, slots=12, dim=256, batch=128):
    import torch

    import fsz
    from fsz_plugins.heads.memory_knn import MemoryKnn
    from fsz_plugins.learners.memory import Memory

    head, learner = MemoryKnn(fsz.Context((1,), ("",) * classes, (), dim=dim), slots), Memory()
    utility, cached = torch.ones(classes, slots), torch.zeros(8000, dtype=torch.bool)
    learner.state = {"cache": torch.zeros(8000, dim), "cached": cached, "utility": utility}
    features, labels = torch.randn(batch, dim), torch.randint(classes, (batch,))
    nearest, correct = torch.randint(slots, (batch,)), torch.rand(batch) < 0.8

    def loop():
        cache = [[] for _ in range(classes)]
        for f, j, k, right in zip(features, labels, nearest, correct, strict=True):
            if right:
                head.memory[j, k] = 0.95 * head.memory[j, k] + 0.05 * f
            else:
                cache[j].append(f)
            utility[j, k] *= 1.05 if right else 0.95

    def batched():
        learner.write(head, features, labels, nearest, correct, torch.arange(batch))

    return median_seconds(batched, 50), median_seconds(loop, 50)


def upkeep():
    ours, loop = in_own_process(time_upkeep)
    print(f"Memory upkeep: {1000 * ours:.2f} ms against {1000 * loop:.2f} ms, {loop / ours:.1f}×")


if __name__ == "__main__":
    sys.argv[0] = str(Path(sys.argv[0]).resolve())
    parts = {part.__name__: part for part in (startup, episodes, loading, predict, report, upkeep)}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for name in sys.argv[1:] or parts:
            parts[name]()
