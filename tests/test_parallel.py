"""Several processes: torchrun, Ray, commands that share a cache, and kills."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import fsz
from conftest import ROOT, SMALL, weights_of
from fsz.runtime.cluster import connected

RANK_SCRIPT = """
import json, sys, fsz
for options in json.loads(sys.argv[1]):
    fsz.run(**options)
"""
DIES_ONCE = """
import os, pathlib, signal, fsz
from fsz_plugins.heads.metric import Euclidean

class Fragile(Euclidean):
    def forward(self, query, task):
        marker = pathlib.Path(__file__).with_name("kill-me")
        if marker.exists():
            marker.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().forward(query, task)

@fsz.hookimpl
def fsz_heads():
    return [fsz.Entry("fragile", "Kills its process once", Fragile)]
"""


def torchrun(*arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    command = [*launcher, *loopback, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def test_two_processes_score_each_cell_as_one_and_one_of_them_writes(run, photos):
    alone = run("mahinet", episodes=21)
    data = ("--checkpoint", alone.directory, "--dataset", photos, "--out", "two", "--json")
    shape = ("--ways", 3, "--shots", "1,2", "--episodes", 21, "--device", "cpu")
    cell = json.loads(torchrun("-m", "fsz", "compare", *data, *shape))[1]  # so only one spoke
    assert cell["episodes_hash"] == alone.episodes_hash
    (directory,) = Path("two").glob("*3w2s*")
    shared = fsz.load_result(directory).scores()["episodes"]
    assert shared.tolist() == alone.scores()["episodes"].tolist()


def test_two_processes_take_the_gradient_of_one_that_accumulates(photos):
    # After one step of plain SGD at a rate of 1, the weights differ as the gradients do.
    sgd = {
        "optimizer": "sgd",
        "lr": 1,
        "momentum": 0,
        "schedule": "constant",
        "precision": "float32",
    }
    train = sgd | {"steps": 1, "val_episodes": 1, "ways": 4}
    shared = {"dataset": str(photos), "ways": 3, "shots": 2, "episodes": 3, "device": "cpu"}

    def options(method, accumulate):
        stages = {"stages": ["train"], "train": train | {"accumulate": accumulate}}
        if method == "mahinet":  # a refit would replace the weights that are compared
            stages["hierarchy.refit"] = False
        return {"method": method, "set": SMALL | stages, "out": f"{method}-{accumulate}", **shared}

    methods = ["mahinet", "maml", "reptile"]
    Path("ranks.py").write_text(RANK_SCRIPT)
    torchrun("ranks.py", json.dumps([options(method, 1) for method in methods]))
    for method in methods:
        two, one = (
            weights_of(fsz.load_result(f"{method}-1")),
            weights_of(fsz.run(**options(method, 2))),
        )
        half = weights_of(fsz.run(**options(method, 1) | {"out": None}))
        learned = [name for name in one if name.endswith(("weight", "bias"))]
        error, effect = (sum((w[n] - one[n]).abs().sum() for n in learned) for w in (two, half))
        assert error < 1e-4 * effect


def test_work_on_ray_equals_the_serial_and_survives_a_killed_worker(
    cli, photos, monkeypatch, tmp_path
):
    pytest.importorskip("ray")
    Path("fragile.py").write_text(DIES_ONCE)
    Path("grid.toml").write_text(
        'plugins = ["fragile.py"]\nways = [3, 9]\nsteps = 3\nepisodes = 9\ndevice = "cpu"\n'
        "set = { backbone.width = 8 }\n"
        'methods = ["mahinet", { method = "protonet", head = "fragile" }]'
    )
    command = ("compare", tmp_path / "grid.toml", "--dataset", photos, "--json")
    serial = cli(*command, "--out", "serial").json
    monkeypatch.setenv("FSZ_CACHE_DIR", str(tmp_path / "another cache"))
    Path("kill-me").touch()
    search = ("tune", "--method", "protonet", "--backbone", "identity", "--dataset", photos)
    search += ("--search", "head=euclidean,cosine", "--search", "prototypes=mean,all", "--json")
    search += ("--episodes", 3, "--device", "cpu")
    with connected("local"):  # one start serves both commands
        on_ray = cli(*command, "--ray", "--out", "ray", "--track", "tensorboard").json
        searched = cli(*search, "--ray", "--out", "searched").json
    assert len(list(Path("ray").glob("*/logs/tensorboard/events*"))) == 2
    alone = cli(*search).json
    assert searched["trials"] == alone["trials"]
    assert searched["test"][0]["run_key"] == alone["test"][0]["run_key"]
    assert not Path("kill-me").exists()
    assert [cell["status"] for cell in on_ray] == ["done", "N/A"] * 2
    for key in ("run_key", "accuracy", "calibration_error"):
        assert [cell.get(key) for cell in on_ray] == [cell.get(key) for cell in serial]
    assert "mahinet" in fsz.write_report("ray", "report.md").read_text("utf-8")


def test_commands_started_at_once_and_killed_at_random_end_alike(photos):
    command = f"--method mahinet --dataset {photos} --set backbone.width=8 --steps 150 --shots 2"
    script = [sys.executable, ROOT / "benchmarks" / "survival.py", "--kills", "1", "--at-once", "2"]
    done = subprocess.run([*script, "--", *command.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 of 1 killed runs" in done.stdout
