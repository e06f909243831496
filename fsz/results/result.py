"""What a run found, as `result.json` holds it."""

from collections import defaultdict
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, computed_field
from safetensors import SafetensorError, safe_open

from fsz.errors import InputError
from fsz.settings.records import Settings
from fsz.settings.request import Interval

FORMAT_VERSION = 2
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


class Levels(_Record):
    """Figures by the levels of a taxonomy, in percent."""

    accuracies: list[float]
    """From the top. Where a class has no ancestor so deep, it stands for itself."""
    mistake_heights: list[float]
    """The share of the mistakes that meet the true class 1, 2, … steps above it."""

    @property
    def accuracy_text(self) -> str:
        return " / ".join(f"{accuracy:.1f}" for accuracy in self.accuracies)

    @property
    def height_text(self) -> str:
        return " / ".join(f"{share:.0f}" for share in self.mistake_heights)

    def __str__(self) -> str:
        text = f"Accuracy at each level above the classes, from the top: {self.accuracy_text}%."
        if not self.mistake_heights:
            return text
        return f"{text} Mistakes by the steps up to a shared ancestor: {self.height_text}%."


class Published(_Record):
    accuracy: float
    source: str
    differences: list[str] = []
    """What this run has that the published procedure has not. Empty if they are the same."""


class Tuned(_Record):
    """The search behind a method's options."""

    tried: int = Field(ge=1)
    """Distinct settings."""
    datasets: dict[str, str] = {}
    """Those whose validation data chose among them: each one's name and `data_key`."""
    classes: dict[str, list[str]] = {}
    """Their validation classes, by their origin. None of a dataset whose images were split."""

    @classmethod
    def joined(cls, searches: "list[Tuned]") -> "Tuned":
        classes = defaultdict(set)
        for search in searches:
            for origin, names in search.classes.items():
                classes[origin].update(names)
        return cls(
            tried=sum(search.tried for search in searches),
            datasets={name: key for search in searches for name, key in search.datasets.items()},
            classes={origin: sorted(names) for origin, names in classes.items()},
        )


class Result(_Record):
    """Accuracies, intervals and errors are in percent. Each of `METRICS` is an attribute too."""

    model_config = ConfigDict(extra="allow")

    format_version: int = FORMAT_VERSION
    method: str
    label: str
    """The method with its overrides."""
    dataset: str
    trained_on: str | None = None
    """The dataset that the model learnt from. None if it learnt from none, or if not recorded."""
    tuned: Tuned | None = None
    split: str
    protocol: str
    holds_out: Literal["classes", "images"]
    unit: Literal["episodes", "images"]
    """What intervals and paired tests count."""
    ways: int | None
    shots: int | None
    queries: int | None
    """Each is None where the tasks have no one number."""
    task_title: str | None = None
    """The protocol's own words for its tasks, where ways and shots do not say all."""
    episodes: int
    within_coarse: bool
    imbalance: float | None
    seed: int
    train_seed: int
    budget: str
    image_size: int | None

    accuracy: float
    ci95: float | None
    """Half a Student-t interval over its units."""
    ci95_images: float
    """The longer arm of a Wilson interval over the distinct query images."""
    distinct_images: int
    confusions: list[Confusion]
    levels: Levels | None = None
    """None without a hierarchy."""
    published: Published | None

    episodes_hash: str
    run_key: str
    recipe_key: str
    """Equal for models that differ only in their training seed."""
    data_key: str | None
    """Identifies the whole dataset. None for a run of format 1."""
    data_place: str | None = None
    """A digest of its path, which tells changed data from other data of the same name."""
    transductive: bool
    class_names: bool = False
    """Whether the method read the classes' names, beside their images."""
    pretraining: str | None
    parameters: int
    device: str
    seconds: Seconds
    finished: datetime
    stages: list[StageRecord]
    notes: list[str]
    drawn_split: dict[str, list[str]] | None
    """The classes of each split, where fsz drew it."""
    dropped_classes: list[str]
    left_out: dict[str, list[str]] = {}
    """Each file or row of the data that went unused, by the reason."""
    thumbnails: bool
    """Whether a report may show its images unasked."""
    settings: Settings
    versions: dict[str, str]
    files: dict[str, str] = {}
    """The checksum of each other file of the run."""

    directory: Path = Field(default=Path(), exclude=True)
    unsaved: dict[str, Any] = Field(default={}, exclude=True)
    """Its arrays by file name, until it is saved."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def config(self) -> dict[str, Any]:
        """`settings`, by the keys that `--set` takes."""
        return self.settings.config()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def precision(self) -> str:
        """What the backbone embedded in."""
        return self.settings.precision

    def metric(self, name: str) -> float | None:
        """None where it does not apply, or was not yet measured when the run was stored."""
        return getattr(self, name, None)

    @property
    def small(self) -> bool:
        """Whether its tasks ask the same images over and over."""
        return self.distinct_images < SMALL_DATASET or self._has_support_draws

    @property
    def _has_support_draws(self) -> bool:
        return self.holds_out == "images" and self.unit == "episodes"

    @property
    def units(self) -> str:
        """What `ci95` is over."""
        if self.unit == "images":
            return "test images"
        return f"{self.episodes} {'support draws' if self._has_support_draws else 'episodes'}"

    @property
    def interval(self) -> tuple[float, str]:
        """The half-width to show, and what it is."""
        return self.interval_as("cautious")

    def interval_as(self, kind: Interval) -> tuple[float, str]:
        cautious = kind == "cautious" and self.small
        if self.ci95 is None or (cautious and self.ci95_images > self.ci95):
            return self.ci95_images, "95% Wilson interval over the distinct query images"
        return self.ci95, f"95% Student-t interval over {self.units}"

    @property
    def shape(self) -> str:
        shots = "all shots" if self.shots is None else f"{self.shots}-shot"
        return self.task_title or f"{self.ways}-way {shots}"

    @property
    def tried(self) -> int:
        """How many settings a search chose among. 1 without a search."""
        return self.tuned.tried if self.tuned else 1

    @property
    def crosses_domains(self) -> bool:
        return self.trained_on not in (None, self.dataset)

    @property
    def marks(self) -> str:
        """What it drew on besides the support images, to be shown beside its figure."""
        used = {"transductive": self.transductive, "uses class names": self.class_names}
        return ", ".join(mark for mark, applies in used.items() if applies)

    def __str__(self) -> str:
        width, meaning = self.interval
        name = f"{self.label} ({self.marks})" if self.marks else self.label
        if self.crosses_domains:
            name += f", trained on {self.trained_on},"
        figure = f"{self.accuracy:.2f}% ± {width:.2f}"
        return f"{name} on {self.dataset}, {self.shape}: {figure} ({meaning})"

    def __repr__(self) -> str:
        return f"<Result: {self}>"

    def scores(self) -> dict[str, np.ndarray]:
        """`episodes`: each one's accuracy. `asked` and `missed`: counts for each image.

        Open-set tasks add each one's `auroc`, `aupr` and `precision_at_90`.
        """
        return self._arrays("scores")

    def exhibits(self) -> dict[str, np.ndarray]:
        """Thumbnails, and what the parts stored for figures."""
        return self._arrays("exhibits")

    def exhibit_names(self) -> set[str]:
        if self.unsaved:
            return set(self.exhibits())
        with self._open("exhibits") as file:
            return set(file.keys())

    def _arrays(self, name: str) -> dict[str, np.ndarray]:
        if self.unsaved:
            return self.unsaved[name]
        with self._open(name) as file:
            return {key: file.get_tensor(key) for key in file.offset_keys()}

    def _open(self, name: str) -> Any:
        path = self.directory / f"{name}.safetensors"
        try:
            return safe_open(path, "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(f"Cannot read '{path}': {error}. Restore it, or run again.") from None
