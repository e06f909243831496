"""One `fsz run` alone, and two at once on the same cores: python benchmarks/sharing.py [SPINS...]

Each row gives the training seconds. Its first has OpenMP's own number of spins.
"""

import json
import os
import subprocess
import sys
import tempfile
from itertools import count

from harness import header

COMMAND = [sys.executable, "-m", "fsz", "run", "--method", "mahinet", "--episodes", "2", "--json"]
OPTIONS = ["--steps", "80", "--set", "train.validations=0"]
OPENMPS_OWN = "300000"
seeds = count(int.from_bytes(os.urandom(4)))  # so that no model comes from the cache


def training_seconds(at_once, spins):
    environment = os.environ | ({"GOMP_SPINCOUNT": spins} if spins else {})
    with tempfile.TemporaryDirectory() as folder:
        commands = [[*COMMAND, *OPTIONS, "--train-seed", str(next(seeds))] for _ in range(at_once)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        runs = [subprocess.Popen(each, cwd=folder, env=environment, **pipes) for each in commands]
        return max(json.loads(run.communicate()[0])["seconds"]["train"] for run in runs)


if __name__ == "__main__":
    header("Spins", "Alone (s)", "Two at once (s)", "Ratio")
    for spins in [OPENMPS_OWN, *(sys.argv[1:] or [None])]:
        alone, together = min(training_seconds(1, spins) for _ in "ab"), training_seconds(2, spins)
        cells = f"{alone:.1f} | {together:.1f} | {together / alone:.2f}"
        print(f"| {spins or 'as fsz sets them'} | {cells} |", flush=True)
