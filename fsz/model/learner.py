"""The contract of a learner."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn

from fsz.model.model import Model
from fsz.settings.limits import Count, Repeats, Steps

if TYPE_CHECKING:
    from fsz.train.training_data import TrainingData

Share = Annotated[float, Field(ge=0, le=1)]


@dataclass(kw_only=True)
class Learner:
    """One stage of training. Subclass it as a dataclass: its fields are the stage's options.

    The trainer seeds torch before each step, so a stage that keeps whatever else it must remember
    in `state` resumes exactly.
    """

    sequential: ClassVar[bool] = False
    """Its batches must come one after another, so processes cannot share them out."""
    size_options: ClassVar[tuple[str, ...]] = ()
    """Those of its options that decide how much memory a step takes, for messages."""

    steps: Steps = 1000
    optimizer: Literal["muon", "adamw", "adam", "sgd"] = "muon"
    """`muon` orthogonalises the updates of convolution kernels, and uses AdamW for the rest."""
    lr: PositiveFloat = 0.01
    muon_lr: PositiveFloat = 0.04
    pretrained_lr_factor: NonNegativeFloat = 0.01
    """Scales the learning rates of a pretrained backbone that is fine-tuned."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.01
    schedule: Literal["triangle", "linear", "cosine", "halving", "constant"] = "triangle"
    """`triangle` is `linear` decay after a warm-up over 5% of the steps."""
    halve_every: Annotated[Steps, Field(ge=1)] = 10_000
    drops: tuple[tuple[Share, Share], ...] = ()
    """Pairs (a, b): once the share a of the steps is done, the rate is b times the schedule's."""
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm. 0 does not clip."""
    accumulate: Count = 1
    """Batches whose gradients each process averages into one step."""
    augment: NonNegativeFloat = 1.0
    """Scales the dataset's augmentation. 0 turns it off."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    compile: bool = False
    """Run the backbone and the loss through `torch.compile`, as CUDA graphs on a GPU."""
    head: str | None = None
    """Train this head in place of the method's, as a warm start for the backbone and wrappers."""
    validations: Repeats = 4
    """How often to score the model on validation data. The best one is kept."""
    val_ways: Count = 20
    val_shots: Count = 5
    val_episodes: Count = 200
    state: dict[str, Tensor] = field(default_factory=dict, init=False)

    def check(self, model: Model) -> None:
        """Raise `fsz.InputError` if this learner cannot train the model. Runs before any stage."""

    def parameters(self, model: Model) -> Iterable[nn.Parameter]:
        """What this stage trains."""
        return model.parameters()

    def at_its_smallest(self) -> "Learner":
        """One whose step is the least that this one can divide its own into, to save memory."""
        return self

    def how_to_need_less(self, stage: str) -> str:
        options = " or ".join(f"{stage}.{name}" for name in self.size_options)
        return f"Lower {options} with --set, or --image-size" if options else "Lower --image-size"

    def start(self, model: Model, data: "TrainingData") -> None:
        """Runs once, before the first step."""

    def backward(self, model: Model, data: "TrainingData", step: int) -> Tensor:
        """Add one batch's gradients to the parameters', and return its loss. `step` numbers it."""
        raise NotImplementedError
