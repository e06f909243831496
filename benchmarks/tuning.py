"""A search against one run, both as whole commands from an empty cache.

python benchmarks/tuning.py RUN_OPTIONS --search KEY=VALUES
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time


def seconds(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "fsz", *arguments, "--out", f"{folder}/out"]
        environment = os.environ | {"FSZ_CACHE_DIR": f"{folder}/cache"}
        started = time.perf_counter()
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--search", required=True)
    own, options = parser.parse_known_args()
    one = seconds("run", *options)
    thirty = seconds("tune", *options, "--search", own.search, "--trials", "30")
    print(
        f"One run {one:.1f} s; 30 trials and the winner's test {thirty:.1f} s: {thirty / one:.2f}×"
    )
