"""What `fsz fit` found out about a classifier."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from fsz.results.result import FORMAT_VERSION, Confusion, Levels

_LEAST_TO_JUDGE_LABELS = 70


class ClassScore(BaseModel):
    name: str
    photos: int
    """In the support set."""
    asked: int
    accuracy: float | None


class Coverage(BaseModel):
    """If only answers of at least this `probability` count: their share, and their accuracy."""

    probability: float
    coverage: float
    accuracy: float | None


class Fallback(BaseModel):
    """If each photo gets the most specific answer that has this `confidence`."""

    confidence: float
    shares: list[float]
    """Of the photos that get an answer at each level from the top, and last a class."""
    accuracy: float | None
    """Of those answers."""


class Suspect(BaseModel):
    """A support photo that the others put in another class."""

    path: str
    label: str
    predicted: str
    probability: float

    @property
    def verdict(self) -> str:
        return f"is labelled {self.label}, and looks like {self.predicted} ({self.probability:.0%})"


class Assessment(BaseModel):
    """Accuracies, intervals, shares and errors are in percent. Intervals are 95% Wilson ones."""

    format_version: int = FORMAT_VERSION
    method: str
    backbone: str
    classes: int
    photos: int
    class_names: bool
    """Whether the method read the classes' names."""
    model: Path | None = None
    """Where it is saved."""

    estimate: float | None = None
    """Accuracy on held-out support photos, and so on photos like these. None at one shot."""
    estimate_ci95: float | None = None
    estimate_photos: int = 0

    accuracy: float | None = None
    """On the test photos of the known classes."""
    ci95: float | None = None
    calibration_error: float | None = None
    test_photos: int = 0
    called_unknown: float | None = None
    """The share of those."""
    other_photos: int = 0
    """Test photos of classes that the classifier lacks."""
    others_called_unknown: float | None = None

    details_from: Literal["test", "support"] | None = None
    """Which photos the next five are of."""
    per_class: list[ClassScore] = []
    confusions: list[Confusion] = []
    coverage: list[Coverage] = []
    levels: Levels | None = None
    fallbacks: list[Fallback] = []
    suspects: list[Suspect] = []
    """The likeliest first."""

    notes: list[str] = []
    left_out: dict[str, list[str]] = {}
    seconds: dict[str, float] = {}
    classifier: Any = Field(default=None, exclude=True, repr=False)
    """The fitted `fsz.Classifier`."""

    def summary(self) -> list[str]:
        """The main figures, each with what it means."""
        names = ", using their names" if self.class_names else ""
        lines = [
            f"{self.method} learnt {self.classes:,} classes from {self.photos:,} photos{names}."
        ]
        if self.accuracy is not None:
            lines.append(
                f"Accuracy {self.accuracy:.1f}% ± {self.ci95:.1f} on {self.test_photos:,} test "
                f"photos. Its probabilities are off by {self.calibration_error:.1f} points."
            )
        if self.called_unknown is not None:
            lines.append(f"It calls {self.called_unknown:.1f}% of those photos unknown.")
        if self.others_called_unknown is not None:
            lines.append(
                f"Of {self.other_photos:,} test photos of other classes, it calls "
                f"{self.others_called_unknown:.1f}% unknown."
            )
        if self.levels and self.details_from == "test":
            lines.append(str(self.levels))
        if self.estimate is None:
            return [
                *lines,
                "No estimate: that takes a class with two photos that are new to the model.",
            ]
        lines.append(
            f"Estimate {self.estimate:.1f}% ± {self.estimate_ci95:.1f} on photos like these, from "
            f"{self.estimate_photos:,} held-out support photos."
        )
        if self.accuracy is None:
            lines.append(
                "Photos from another day, place or camera may score far lower. Try --test."
            )
        return lines

    @property
    def suspects_title(self) -> str:
        weak = self.estimate is not None and self.estimate < _LEAST_TO_JUDGE_LABELS
        caution = ". At so low an estimate, most may be the classifier's mistakes" * weak
        return f"Support photos that are probably mislabelled{caution}"

    def __str__(self) -> str:
        return "\n".join(self.summary())
