"""What a run found, as `result.json` holds it."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open

from fsz.errors import InputError

FORMAT_VERSION = 1
SMALL_DATASET = 5000
"""Below this many distinct images, episodes repeat the same few, and their interval misleads."""


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Seconds(_Record):
    data: float
    train: float
    """What training took when it ran, even if this run reused it."""
    eval: float


class StageRecord(_Record):
    name: str
    learner: str
    steps: int
    selected_step: int
    seconds: float = 0
    reused: bool = False
    losses: list[tuple[int, float]] = []
    validation: list[tuple[int, float]] = []


class Confusion(_Record):
    true: str
    predicted: str
    count: int


class Published(_Record):
    accuracy: float
    source: str


class Result(_Record):
    """Accuracies, intervals and errors are in percent."""

    format_version: int = FORMAT_VERSION
    method: str
    label: str
    """The method with its overrides."""
    dataset: str
    split: str
    protocol: str
    ways: int
    shots: int | None
    queries: int | None
    episodes: int
    within_coarse: bool
    imbalance: float | None
    seed: int
    train_seed: int
    budget: str
    image_size: int | None

    accuracy: float
    ci95: float | None
    """Half a Student-t interval over episodes, or over test images if supervised."""
    ci95_images: float
    """The longer arm of a Wilson interval over the distinct query images."""
    distinct_images: int
    coarse_accuracy: float | None
    mistakes_within_coarse: float | None
    calibration_error: float
    confusions: list[Confusion]
    published: Published | None

    episodes_hash: str
    run_key: str
    recipe_key: str
    """Equal for models that differ only in their training seed."""
    transductive: bool
    pretraining: str | None
    parameters: int
    device: str
    seconds: Seconds
    stages: list[StageRecord]
    notes: list[str]
    drawn_split: dict[str, list[str]] | None
    """The classes of each split, where fsz drew it."""
    dropped_classes: list[str]
    config: dict[str, Any]
    versions: dict[str, str]

    directory: Path = Field(default=Path(), exclude=True)

    @property
    def small(self) -> bool:
        return self.distinct_images < SMALL_DATASET

    @property
    def interval(self) -> tuple[float, str]:
        """The half-width to show, and what it is."""
        if self.ci95 is None or (self.small and self.ci95_images > self.ci95):
            return self.ci95_images, "95% Wilson interval over the distinct query images"
        over = "test images" if self.protocol == "supervised" else f"{self.episodes} episodes"
        return self.ci95, f"95% Student-t interval over {over}"

    @property
    def shape(self) -> str:
        shots = "all shots" if self.shots is None else f"{self.shots}-shot"
        return f"{self.ways}-way {shots}"

    def __str__(self) -> str:
        width, meaning = self.interval
        name = f"{self.label} (transductive)" if self.transductive else self.label
        figure = f"{self.accuracy:.2f}% ± {width:.2f}"
        return f"{name} on {self.dataset}, {self.shape}: {figure} ({meaning})"

    def __repr__(self) -> str:
        return f"<Result: {self}>"

    def scores(self) -> dict[str, np.ndarray]:
        """`episodes`: each one's accuracy. `asked` and `missed`: counts for each image."""
        with self._open("scores") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    def exhibits(self) -> dict[str, np.ndarray]:
        """Thumbnails, and what the parts stored for figures."""
        with self._open("exhibits") as file:
            return {name: file.get_tensor(name) for name in file.offset_keys()}

    def exhibit_names(self) -> set[str]:
        with self._open("exhibits") as file:
            return set(file.keys())

    def _open(self, name: str) -> Any:
        path = self.directory / f"{name}.safetensors"
        try:
            return safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read '{path}': {error}. Restore it, or run again.") from None
