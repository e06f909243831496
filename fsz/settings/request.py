"""The options of a run, declared once for Python, the command line and grid files."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from fsz.errors import InputError, encodable, flag, require_within, unknown
from fsz.settings.tables import Table, as_table, dotted, nested, overlay

Interval = Literal["cautious", "episodes"]
"""What ± shows. `cautious` is over images where those are few, and that one is wider."""
DEFAULT_WAYS = DEFAULT_SHOTS = 5
TASK_OPTIONS = (
    "ways",
    "shots",
    "queries",
    "episodes",
    "within_coarse",
    "imbalance",
    "drop_small_classes",
)
"""Those that go to the protocol."""
MODEL_OPTIONS = (
    "checkpoint",
    "method",
    "backbone",
    "prototypes",
    "head",
    "set",
    "plugins",
    "image_size",
    "classes",
    "device",
    "precision",
)
"""Those that a prediction takes."""
_PARTS = ("backbone", "prototypes", "head")
_OF_TRAINING = ("backbone", "steps", "budget", "train_seed", "train_dataset")
_RANGES = {
    "ways": (2, 1_000_000),
    "shots": (0, 1_000_000),
    "queries": (1, 1_000_000),
    "episodes": (1, 1_000_000),
    "imbalance": (0.01, 1_000_000),
    "image_size": (1, 2048),
    "steps": (0, 1_000_000_000),
    "seed": (0, 2**64 - 1),
    "train_seed": (0, 2**64 - 1),
}


def _option(default: Any, panel: str, help: str, typed_as: Any = None) -> Any:
    """`typed_as` is the option's type on the command line, where that is narrower."""
    return field(default=default, metadata={"panel": panel, "help": help, "typed_as": typed_as})


_TEXT = str | None


@dataclass(frozen=True)
class RunOptions:
    method: str | None = _option(None, "Method", "A name from `fsz list methods`, or NAME+WRAPPER.")
    backbone: Any = _option(None, "Method", "Replace the method's backbone. A+B joins two.", _TEXT)
    prototypes: Any = _option(None, "Method", "Replace its prototype builder.", _TEXT)
    head: Any = _option(None, "Method", "Replace its head.", _TEXT)
    set: Mapping[str, Any] | None = _option(
        None, "Method", "KEY=VALUE, such as head.top_k=2. Repeatable.", list[str] | None
    )
    plugins: Sequence[str | Path] | None = _option(
        None, "Method", "A FILE.py of parts, or a registry.toml. Repeatable.", list[Path] | None
    )
    checkpoint: Path | None = _option(None, "Method", "Use the model of this finished run.")

    ways: int | None = _option(None, "Episodes", "Classes an episode. Default: 5.")
    shots: int | None = _option(
        None, "Episodes", "Support images a class; 0 for names alone. Default: 5, or all."
    )
    queries: int | None = _option(
        None, "Episodes", "Queries a class. Default: 15, or what the smallest class leaves."
    )
    episodes: int | None = _option(
        None, "Episodes", "Episodes to evaluate. Default: 600, or 5 support draws of all classes."
    )
    seed: int = _option(0, "Episodes", "Fixes the evaluation's episodes.")
    protocol: str | None = _option(
        None, "Episodes", "A name from `fsz list protocols`. Default: episodes of new classes."
    )
    within_coarse: bool = _option(False, "Episodes", "Draw each episode within one coarse class.")
    imbalance: float | None = _option(
        None, "Episodes", "Share out the queries by a Dirichlet draw of this concentration."
    )

    dataset: Any = _option(
        None, "Data", "A name from `fsz list datasets`, or a path. Default: a built-in set.", _TEXT
    )
    dataset_name: str | None = _option(None, "Data", "What tables and reports call your dataset.")
    data_dir: Path | None = _option(None, "Data", "Look for a named dataset's files below here.")
    classes: Path | None = _option(None, "Data", "A table of class, coarse, split and name.")
    split: Literal["test", "val", "all"] = _option("test", "Data", "The classes to evaluate on.")
    image_size: int | None = _option(None, "Data", "The side of the images, in pixels.")
    drop_small_classes: bool = _option(False, "Data", "Leave out classes too small for an episode.")

    train_dataset: Any = _option(
        None, "Training", "Train on this dataset, and only test on --dataset.", _TEXT
    )
    train_classes: Path | None = _option(None, "Training", "As --classes, for --train-dataset.")
    train_dataset_name: str | None = _option(None, "Training", "As --dataset-name, for the same.")
    budget: Literal["quick", "paper"] = _option(
        "quick", "Training", "Minutes on two cores, or the paper's own schedule."
    )
    steps: int | None = _option(None, "Training", "Steps of each stage. 0 skips training.")
    train_seed: int = _option(0, "Training", "Fixes the training.")
    device: Literal["auto", "cpu", "cuda", "mps"] = _option("auto", "Training", "Where to run.")
    precision: Literal["auto", "float32", "bfloat16", "float16"] | None = _option(
        None, "Training", "What the backbone embeds in. Default: auto, or the checkpoint's."
    )

    track: Sequence[Any] | None = _option(
        None, "Output", "Follow the training with one of `fsz list trackers`.", list[str] | None
    )
    label: str | None = _option(None, "Output", "The run's name in tables and reports.")
    out: Path | None = _option(None, "Output", "The directory to save in. Default: below ./runs.")
    thumbnails: bool = _option(False, "Output", "Let runs and reports hold your own images, small.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "RunOptions":
        """Validate options, and refuse those that contradict each other."""
        from fsz.settings.options import checked  # pydantic would slow `fsz --help`

        types = {option.name: option.type for option in fields(cls)}
        if strange := given.keys() - types.keys():
            raise unknown("option", min(strange), types)
        options = cls(**{name: checked(flag(name), v, types[name]) for name, v in given.items()})
        for name, (least, most) in _RANGES.items():
            require_within(flag(name), getattr(options, name), least, most)
        if options.checkpoint:
            options.refuse(_OF_TRAINING, "--checkpoint")
        if options.train_dataset is None:
            options.refuse(("train_classes", "train_dataset_name"), "no --train-dataset")
        typed = nested(options.set or {})
        for name in _PARTS:
            both = getattr(options, name), as_table(typed.get(name)).get("name")
            if None not in both and both[0] != both[1]:
                raise InputError(f"{flag(name)} and --set {name} name different parts. Keep one.")
        return options

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Refuse these options, unless they are as by default."""
        for name in names:
            value, default = getattr(self, name), getattr(RunOptions, name)
            if value is not None if default is None else value != default:
                raise InputError(f"{flag(name)} has no meaning with {reason}. Leave it out.")

    @property
    def overrides(self) -> Table:
        """Every change to the method's row."""
        parts = {name: getattr(self, name) for name in _PARTS if getattr(self, name) is not None}
        return overlay(nested(parts), nested(self.set or {}))

    @property
    def crosses_domains(self) -> bool:
        """Whether it trains on another dataset than it is tested on."""
        return self.train_dataset is not None and not same_data(self.train_dataset, self.dataset)

    def without_source(self) -> "RunOptions":
        return replace(self, train_dataset=None, train_classes=None, train_dataset_name=None)

    def label_from(self, base: str | None = None) -> str:
        """The run's own label, or else the method and each override as typed."""
        base = base or self.method or Path(self.checkpoint or "").name
        changes = dotted(self.overrides) | ({} if self.steps is None else {"steps": self.steps})
        shown = ", ".join(sorted(f"{key}={as_typed(value)}" for key, value in changes.items()))
        return encodable(self.label or (f"{base} [{shown}]" if shown else base))


def as_typed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(as_typed, value)) or "none"
    if isinstance(value, bool | None):
        return str(value).lower()
    if isinstance(value, str | int | float | Path):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


def same_data(first: Any, second: Any) -> bool:
    """Whether two values of `dataset` are one name, one path or one object."""
    named = isinstance(first, str | Path) and isinstance(second, str | Path)
    return first == second if named else first is second
