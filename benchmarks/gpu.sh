#!/usr/bin/env bash
# The GPU tests and benchmarks. The argument is a folder with Omniglot and its split files.
set -euo pipefail
data=$(realpath "$1")
cd "$(dirname "$0")/.."
python -m pytest -o addopts=--strict-markers -m gpu  # in one process, with the GPU to itself
python benchmarks/evaluation.py many "$data"
python benchmarks/evaluation.py images "$data"
python benchmarks/training.py "$data"
python benchmarks/heads.py
python benchmarks/zoo.py --cells 5x28 50x28 5x84 50x84 --meta-batch 16
