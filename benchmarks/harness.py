"""Times contestants side by side, each in a process of its own."""

import json
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path


def median_seconds(function, repeats, warm_up=1):
    import torch

    times = []
    for _ in range(warm_up + repeats):
        started = time.perf_counter()
        function()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[warm_up:])


def in_own_process(function, **arguments):
    """Call a module-level function of the running script in a fresh interpreter."""
    script = Path(sys.argv[0]).resolve()
    code = (
        f"import json, sys, {script.stem} as script; "
        f"print(json.dumps(script.{function.__name__}(**json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    done = subprocess.run(command, cwd=script.parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def header(*columns):
    import torch

    from fsz.engine.device import choose_device, has_fast_bfloat16

    device = choose_device("auto")
    name = torch.cuda.get_device_name() if device.type == "cuda" else platform.machine()
    print(
        f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}, "
        f"{'with' if has_fast_bfloat16(device) else 'without'} bf16\n"
    )
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")


def row(name, ours, theirs, unit="s"):
    scale = {"s": 1, "ms": 1000}[unit]
    cells = (
        name,
        f"{ours * scale:,.{2 if ours * scale < 10 else 0}f} {unit}",
        f"{theirs * scale:,.{2 if theirs * scale < 10 else 0}f} {unit}",
    )
    print("| " + " | ".join(cells) + f" | {theirs / ours:.1f}× |", flush=True)


def plan_of(**options):
    from fsz.engine.plan import Plan
    from fsz.registry import Registry
    from fsz.request import RunOptions

    return Plan(RunOptions.parse(options), Registry(), [])


def trainer_of(plan):
    """The trainer of a plan's last stage, ready for `step`."""
    from fsz.engine.learner import TrainingData
    from fsz.engine.trainer import Trainer

    _, learner, model = plan.training.stages[-1]
    data = TrainingData(model.to(plan.device), plan.train, plan.device, 0, learner.augment)
    return Trainer(model, learner, data, record=None)
