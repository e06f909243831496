#!/usr/bin/env bash
# The GPU tests and benchmarks. The argument is a folder with Omniglot and its split files.
set -euo pipefail
data=$(realpath "$1")
cd "$(dirname "$0")/.."
python -m pytest -m gpu
python benchmarks/evaluation.py many "$data"
python benchmarks/evaluation.py images "$data"
python benchmarks/training.py "$data"
python benchmarks/zoo.py
