"""The options of a run, declared once for Python, the command line and grid files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from fsz.errors import InputError, require_at_least, unknown


def _option(default: Any, panel: str, help: str, typed_as: Any = None) -> Any:
    """`typed_as` is the option's type on the command line, where that is narrower."""
    return field(default=default, metadata={"panel": panel, "help": help, "typed_as": typed_as})


_TEXT = str | None


@dataclass(frozen=True)
class RunOptions:
    method: str | None = _option(None, "Method", "A name from `fsz list methods`, or NAME+WRAPPER.")
    backbone: Any = _option(None, "Method", "Replace the method's backbone.", _TEXT)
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
        None, "Episodes", "Support images a class. Default: 5, or all under --protocol supervised."
    )
    queries: int | None = _option(
        None, "Episodes", "Queries a class. Default: 15, or what the smallest class leaves."
    )
    episodes: int = _option(600, "Episodes", "Episodes to evaluate.")
    seed: int = _option(0, "Episodes", "Fixes the evaluation's episodes.")
    protocol: Literal["episodic", "supervised"] = _option(
        "episodic", "Episodes", "Test on new classes, or on new images of all classes."
    )
    within_coarse: bool = _option(False, "Episodes", "Draw each episode within one coarse class.")
    imbalance: float | None = _option(
        None, "Episodes", "Share out the queries by a Dirichlet draw of this concentration."
    )

    dataset: Any = _option(
        "glyphs", "Data", "A name from `fsz list datasets`, or a folder, zip or CSV.", str
    )
    data_dir: Path | None = _option(None, "Data", "Look for a named dataset's files below here.")
    classes: Path | None = _option(None, "Data", "A table of class, coarse and split.")
    split: Literal["test", "val", "all"] = _option("test", "Data", "The classes to evaluate on.")
    image_size: int | None = _option(None, "Data", "The side of the images, in pixels.")
    drop_small_classes: bool = _option(False, "Data", "Leave out classes too small for an episode.")

    budget: Literal["quick", "paper"] = _option(
        "quick", "Training", "Minutes on two cores, or the paper's own schedule."
    )
    steps: int | None = _option(None, "Training", "Steps of each stage. 0 skips training.")
    train_seed: int = _option(0, "Training", "Fixes the training.")
    device: Literal["auto", "cpu", "cuda", "mps"] = _option("auto", "Training", "Where to run.")

    label: str | None = _option(None, "Output", "The run's name in tables and reports.")
    out: Path | None = _option(None, "Output", "The directory to save in. Default: below ./runs.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "RunOptions":
        """Validate options, and refuse those that contradict each other."""
        from fsz.options import checked

        types = {option.name: option.type for option in fields(cls)}
        for name in given.keys() - types.keys():
            raise unknown("option", name, types)
        options = cls(**{name: checked(flag(name), v, types[name]) for name, v in given.items()})
        least = {"ways": 2, "imbalance": 0.01, "steps": 0, "seed": 0, "train_seed": 0}
        for name in (*least, "shots", "queries", "episodes", "image_size"):
            require_at_least(least.get(name, 1), **{flag(name): getattr(options, name)})
        if not (options.method or options.checkpoint):
            raise InputError("Name a --method (see `fsz list methods`) or a --checkpoint.")
        if options.checkpoint:
            options._refuse(("backbone", "steps", "budget", "train_seed"), "--checkpoint")
        if options.protocol == "supervised":
            episodic = ("ways", "queries", "episodes", "within_coarse", "imbalance")
            options._refuse((*episodic, "drop_small_classes"), "--protocol supervised")
            if options.split == "all":
                raise InputError("--protocol supervised evaluates on --split test or val.")
        return options

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) != getattr(RunOptions, name):
                raise InputError(f"{flag(name)} has no meaning with {reason}. Leave it out.")

    @property
    def overrides(self) -> dict[str, Any]:
        """Every change to the method's row, by its dotted key."""
        parts = {"backbone": self.backbone, "prototypes": self.prototypes, "head": self.head}
        return {key: part for key, part in parts.items() if part is not None} | dict(self.set or {})


def flag(name: str) -> str:
    return "--plugin" if name == "plugins" else "--" + name.replace("_", "-")
