"""The contract of a protocol: what trains, what is held out, and the tasks that test a model."""

from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from fsz.data.dataset import Dataset, Subset
from fsz.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor

UNKNOWN = -1
"""The label of a query whose class is none of its task's ways."""


class ImpossibleTaskError(InputError):
    """The data cannot fill a task of this shape. A grid marks the cell N/A."""


class Draw(NamedTuple):
    """E tasks, as indices: of classes and shots into `Tasks.support`, of queries into `query`."""

    classes: np.ndarray  # [E, W]
    support: np.ndarray  # [E, W, S]
    mask: np.ndarray  # [E, W, S], false for padding
    query: np.ndarray  # [E, Q]
    labels: np.ndarray  # [E, Q], each query's way, or UNKNOWN

    def take(self, tasks: slice) -> "Draw":
        return Draw(*(array[tasks] for array in self))


class Tasks:
    """A numbered list of tasks. Each depends on its number alone, not on how many are drawn."""

    support: Subset
    query: Subset
    count: int
    ways: int
    """The most, if they vary."""
    shots: int | None
    queries: int | None
    """For each class. None, like `shots`, where there is no one number."""
    images_per_task: int
    """Roughly. It sizes the blocks in which tasks are drawn."""
    varies = False
    """Tasks differ in their ways or their number of queries, so each is drawn on its own."""
    has_unknowns = False
    """Each task has queries labelled `UNKNOWN`. They count in no accuracy, but in the AUROC."""
    title: str | None = None
    """Heads its column in a report, in place of "N-way K-shot"."""
    note: str | None = None
    """A remark for the result."""

    def draw(self, start: int, stop: int) -> Draw:
        raise NotImplementedError

    def strangeness(self, logits: "Tensor") -> "Tensor":
        """If it `has_unknowns`: logits `[E, Q, W]` to `[E, Q]`, higher for a likelier unknown."""
        raise NotImplementedError


class Division(NamedTuple):
    train: Subset
    val: Subset
    test: Subset
    """What is evaluated: the split that the run names."""
    dropped: tuple[str, ...] = ()
    """The classes that were left out of `test`."""


class Protocol:
    """Its constructor's parameters are its options.

    Those named like a run's (`ways`, `shots`, `queries`, `episodes`, `within_coarse`, `imbalance`,
    `drop_small_classes`) get the run's values, and the others are set as `protocol.NAME`.
    """

    holds_out: Literal["classes", "images"] = "classes"
    """What testing has that training never saw."""
    unit: Literal["episodes", "images"] = "episodes"
    """What intervals and paired tests count."""
    training: Literal["own", "usual", "none"] = "own"
    """`own` trains a model on its division. `usual` trains it as the default protocol does, so the
    two share their models. `none` takes only models that learn nothing from this dataset."""

    def divide(self, dataset: Dataset, split: str) -> Division:
        """`split` is `test`, `val` or `all`."""
        raise NotImplementedError

    def divide_without_training(self, dataset: Dataset, split: str) -> Division:
        """For a model that learns nothing from this data, and so needs no validation."""
        return self.divide(dataset, split)

    def tasks(self, division: Division, seed: int) -> Tasks:
        raise NotImplementedError

    def validation(self, division: Division, ways: int, shots: int, count: int) -> Tasks | None:
        """Tasks that choose a stage's weights, or None to keep its last. The numbers are wishes."""
        return None
