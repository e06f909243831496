"""The contract of a tracker."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fsz.results.result import Result


class TrackedRun(NamedTuple):
    label: str
    config: dict[str, Any]
    """Every setting by the key that `--set` takes, and the run's data, shape and seeds."""
    folder: Path
    """For this tracker's files, inside the run's directory. It exists."""


class Tracker:
    """One is made for each run, before it trains. It cannot change the run.

    It gets each curve from its first point, also of a stage that was resumed or reused.
    """

    def __init__(self, run: TrackedRun) -> None:
        self.run = run

    def log(self, stage: str, step: int, values: dict[str, float]) -> None:
        """`loss`, the mean since the last call, and at times `validation`, in percent."""

    def close(self, result: "Result | None") -> None:
        """The last call. There is no result if the run failed or was interrupted."""
