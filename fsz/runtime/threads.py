"""The host's threads: how they wait, and work that runs beside the main one's."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_MOST_THREADS = 32
_SPINS = "1000"


def share_cores() -> None:
    """Let idle OpenMP threads sleep soon. Call it before torch is imported, which reads this.

    By default they spin for milliseconds, on the cores that another program's threads wait for.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", _SPINS)
        os.environ.setdefault("KMP_BLOCKTIME", "1")  # milliseconds, in Intel's and LLVM's OpenMP


def host_threads() -> int:
    """The cores that this process may use. Not torch's threads: torchrun and Ray make those 1."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _MOST_THREADS)


def ahead[Job, Answer](
    work: Callable[[Job], Answer], jobs: Iterable[Job], threads: int
) -> Iterator[Answer]:
    """`map`, with at most two answers a thread made before they are asked for."""
    waiting: deque[Future[Answer]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for job in jobs:
            waiting.append(pool.submit(work, job))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
