"""Runs jobs as Ray tasks."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, Self
from unittest import mock

import torch

from fsz.errors import FszError, InputError
from fsz.runtime import ranks
from fsz.runtime.device import choose_device

LOCAL = "local"
_LOCAL_ONLY = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_RETRIES = 3


@contextmanager
def connected(address: str) -> Iterator[Any]:
    if address == LOCAL:
        os.environ.update(_LOCAL_ONLY)  # the second keeps Ray on loopback; it reads both at import
    try:
        import ray
    except ImportError:
        raise InputError(
            "--ray needs Ray, and so Python 3.14 or older. In fsz's folder, run: "
            "pip install '.[ray]'"
        ) from None
    if ray.is_initialized():
        yield ray
        return
    quiet = {"logging_level": "ERROR", "log_to_driver": False}
    try:
        if address == LOCAL:
            # Even with the dashboard and the statistics off, Ray would start the dashboard's
            # process, which asks cloud providers' metadata services where it is running. It has
            # no public switch for that, so pyproject.toml bounds Ray's version.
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


class Workers(NamedTuple):
    """Who does a command's work: Ray's tasks, or else this process and torchrun's others."""

    ray: str | None
    gpu_share: float
    """0 keeps to the CPUs."""

    @classmethod
    def joined(cls, ray: str | None, gpu_share: float, device: str) -> Self:
        if not 0 < gpu_share <= 1:
            raise InputError(f"--gpu-share must be above 0 and at most 1, not {gpu_share}.")
        # Ray's workers may have a device that this machine lacks.
        ranks.join(choose_device("cpu" if ray else device))
        if ray and ranks.size() > 1:
            raise InputError("torchrun and --ray both share out the work. Use one of them.")
        return cls(ray, 0 if device == "cpu" else gpu_share)

    def staying_connected(self) -> AbstractContextManager[Any]:
        """For several calls of `on_ray`, whose processes then keep what they have loaded."""
        return connected(self.ray) if self.ray else nullcontext()

    def on_ray[Job, Answer](
        self, work: Callable[[Job], Answer], jobs: Sequence[Job]
    ) -> Iterator[tuple[int, Answer | FszError]]:
        """Yield each job's place and answer as it ends."""
        with self.staying_connected() as ray:
            gpus = self.gpu_share if ray.cluster_resources().get("GPU") else 0
            # A CPU task gets this machine's thread count, on which the last bits of sums depend.
            largest = max(int(node["Resources"].get("CPU", 1)) for node in ray.nodes())
            threads = 1 if gpus else min(torch.get_num_threads(), largest)
            task = ray.remote(num_cpus=threads, num_gpus=gpus, max_retries=_RETRIES)(_with_threads)
            pending = {task.remote(threads, work, job): place for place, job in enumerate(jobs)}
            while pending:
                (ready,), _ = ray.wait(list(pending))
                try:
                    answer = ray.get(ready)
                except ray.exceptions.RayError as error:
                    answer = FszError(f"Its Ray task failed: {error}")
                yield pending.pop(ready), answer


def _with_threads[Job, Answer](threads: int, work: Callable[[Job], Answer], job: Job) -> Answer:
    torch.set_num_threads(threads)
    return work(job)
