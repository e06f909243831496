"""All that a run will do, as data."""

from dataclasses import dataclass

import torch

from fsz.data.dataset import Dataset
from fsz.data.protocol import Division, Protocol, Tasks
from fsz.model.checkpoint import Checkpoint
from fsz.model.model import Model
from fsz.results.result import Published, Tuned
from fsz.settings.records import PartSettings
from fsz.settings.request import RunOptions


@dataclass(frozen=True)
class Plan:
    options: RunOptions
    label: str
    device: torch.device

    dataset: Dataset
    data_seconds: float
    protocol: Protocol
    protocol_settings: PartSettings
    """Its name, and those of its options that are not the run's own."""
    training_protocol: Protocol
    training_protocol_name: str
    division: Division
    """Its `train` and `val` may be of another dataset."""
    tasks: Tasks
    paired_tasks: Tasks | None
    """Those of a model that trains, where this one has its validation images as shots too."""

    model: Model
    """As it starts. Training works on a copy."""
    checkpoint: Checkpoint | None
    """The finished run that the model comes from, if any."""
    learns: bool

    data_key: str
    """Of all that decides training, besides the model, its stages and the seed."""
    recipe_key: str
    """Equal for models that differ only in their training seed."""
    model_key: str
    run_key: str
    published: Published | None
    tuned: Tuned | None
    schedule_of: str | None
    """The paper whose training schedule it follows, if any."""
    versions: dict[str, str]
