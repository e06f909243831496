"""Kills and races a run: python benchmarks/survival.py --kills 20 --at-once 4 -- RUN_OPTIONS"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.numpy import load_file


def start(options, folder):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "fsz", "run", *options, "--out", folder / "run", "--json"]
    environment = os.environ | {"FSZ_CACHE_DIR": str(folder / "cache")}
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def outcome(process, folder):
    """The result without its timings, and the weights."""
    out, err = process.communicate()
    if process.returncode:
        sys.exit(err.decode())
    result = json.loads(out)
    del result["seconds"], result["finished"], result["files"]
    result["stages"] = [stage | {"seconds": 0, "reused": None} for stage in result["stages"]]
    weights = load_file(folder / "run" / "model.safetensors")
    return result, {name: array.tobytes() for name, array in weights.items()}


def phase(folder):
    """How far a run has come, by the files that it has made."""
    for name, pattern in (
        ("finished", "run/result.json"),
        ("saving", "run/*safetensors*"),
        ("evaluating", "cache/models/*.safetensors"),
        ("training", "cache/models/*"),
        ("planning", "cache/images/*.index"),
        ("decoding", "cache/images/*"),
    ):
        if any(folder.glob(pattern)):
            return name
    return "starting"


def watch(process, folder):
    """Yield the phase about once a millisecond, while the process runs."""
    while process.poll() is None:
        yield phase(folder)
        time.sleep(0.001)


def main(kills, at_once, options, root):
    process, seen = start(options, root / "whole"), {}
    for name in watch(process, root / "whole"):
        seen.setdefault(name, []).append(time.monotonic())
        if name == "finished":
            break
    expected = outcome(process, root / "whole")
    lengths = {name: times[-1] - times[0] for name, times in seen.items()}
    targets = [name for name in ("training", "decoding", "evaluating", "saving") if name in seen]

    chance, hit, same = random.Random(0), Counter(), 0
    for number in range(kills):
        folder, target = root / f"killed{number}", targets[number % len(targets)]
        process = start(options, folder)
        if any(name in (target, "finished") for name in watch(process, folder)):
            time.sleep(chance.uniform(0, lengths[target]))
        process.kill()
        process.communicate()
        hit[phase(folder)] += 1
        same += outcome(start(options, folder), folder) == expected
    print(f"{same} of {kills} killed runs ended with the same result and weights: {dict(hit)}")

    racers = [start(options, root / "raced") for _ in range(at_once)]
    equal = sum(outcome(racer, root / "raced") == expected for racer in racers)
    print(f"{equal} of {at_once} runs started at once on an empty cache did too")
    return same == kills and equal == at_once


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--at-once", type=int, default=4)
    parser.add_argument("options", nargs="+")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(**vars(parser.parse_args()), root=Path(scratch)))
