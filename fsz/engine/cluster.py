"""Runs a comparison's cells as Ray tasks. Results come back as bytes, so no disk is shared."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fsz.engine.runner import Runner, directory_name
from fsz.errors import FszError, InputError
from fsz.registry import Registry
from fsz.request import RunOptions
from fsz.results.result import Result
from fsz.results.store import RESULT, load_result, pack_run, unpack_run

LOCAL = "local"
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
Parcel = tuple[str, dict[str, bytes] | None]
"""A run's directory name, and its files unless the driver already has them."""


@contextmanager
def connected(address: str) -> Iterator[Any]:
    if address == LOCAL:
        os.environ.update(_LOCAL_ONLY)  # the second keeps Ray on loopback; it reads both at import
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray. In fsz's folder, run: pip install '.[ray]'") from None
    if ray.is_initialized():
        yield ray
        return
    quiet = {"logging_level": "ERROR", "log_to_driver": False}
    try:
        if address == LOCAL:
            # Even with the dashboard and the statistics off, Ray would start the dashboard's
            # process, which asks cloud providers' metadata services where it is running.
            with (
                mock.patch("ray._private.node.Node.start_api_server"),
                mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            ):
                ray.init(LOCAL, include_dashboard=False, **quiet)
        else:
            ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"Cannot reach Ray at '{address}': {error}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _work(cells: Sequence[RunOptions], finished: set[str], threads: int) -> list[Parcel | FszError]:
    torch.set_num_threads(threads)
    runner = Runner(Registry(cells[0].plugins or ()))

    def parcel(options: RunOptions, folder: Path) -> Parcel | FszError:
        try:
            plan = runner.plan(options)
            if (name := directory_name(plan)) in finished:
                return name, None
            return name, pack_run(runner.execute(plan, folder / name).directory)
        except FszError as error:
            return error
        except Exception as error:  # the driver may be unable to unpickle a plugin's own error
            return FszError(repr(error))

    with tempfile.TemporaryDirectory() as folder:
        return [parcel(options, Path(folder)) for options in cells]


def run_groups(
    address: str, gpu_share: float, groups: Sequence[Sequence[RunOptions]], directory: Path
) -> Iterator[tuple[int, list[Result | Exception]]]:
    """Each group shares a model, and is one task. Yields its place and outcomes as it ends."""
    finished = {path.parent.name for path in directory.glob(f"*/{RESULT}")}

    def received(parcel: Parcel | FszError) -> Result | Exception:
        if isinstance(parcel, FszError):
            return parcel
        name, files = parcel
        place = directory / Path(name).name
        return load_result(place) if files is None else unpack_run(files, place)

    with connected(address) as ray:
        on_gpus = ray.cluster_resources().get("GPU") and groups[0][0].device != "cpu"
        # A CPU task gets this machine's thread count, on which the last bits of sums depend.
        largest = max(int(node["Resources"].get("CPU", 1)) for node in ray.nodes())
        threads = 1 if on_gpus else min(torch.get_num_threads(), largest)
        task = ray.remote(num_cpus=threads, num_gpus=gpu_share if on_gpus else 0, max_retries=3)(
            _work
        )
        pending = {
            task.remote(group, finished, threads): place for place, group in enumerate(groups)
        }
        while pending:
            (ready,), _ = ray.wait(list(pending))
            place = pending.pop(ready)
            try:
                parcels = ray.get(ready)
            except ray.exceptions.RayError as error:
                parcels = [FszError(f"Its Ray task failed: {error}")] * len(groups[place])
            yield place, list(map(received, parcels))
