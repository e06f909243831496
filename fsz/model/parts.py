"""The contracts of the parts that make up a model.

Shapes use E episodes, W ways, S shots, M slots and Q queries. `*F` is one image's features:
`[D]`, or `[C, H, W]` for a part that sets `needs_maps`. A part keeps no state between episodes,
and sees query labels only in `loss`, which the trainer alone calls.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fsz.data.source import Augmentation
from fsz.model.operations import IGNORED, cross_entropy
from fsz.model.shots import Shots

if TYPE_CHECKING:
    from fsz.model.model import Model

Pieces = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Context:
    """What a part may know when it is built. Name a parameter `context` to get it."""

    image_shape: tuple[int, ...]
    classes: tuple[str, ...]
    """The training classes."""
    coarse: tuple[str, ...]
    """The coarse classes seen in training."""
    restoring: bool = False
    """A checkpoint's weights will be loaded, so none need be downloaded."""
    map_shape: tuple[int, ...] = ()
    """`[C, H, W]` of the backbone's feature maps. Empty for the backbone itself."""
    dim: int = 0
    """The length of the backbone's feature vectors. Zero for the backbone itself."""
    augmentation: Augmentation = field(default_factory=Augmentation)
    """The changes that keep an image in its class, as the training data declares them."""
    vector_pieces: Pieces = ()
    """As `Backbone.vector_pieces`. The lengths add up to `dim`."""

    def for_the_backbone(self) -> Self:
        """Without what is measured from the backbone."""
        return replace(self, map_shape=(), dim=0, vector_pieces=())


class Tree(NamedTuple):
    """The ancestors of each coarse index. `tree.ancestors[task.coarse]` is `[E, W, L]`."""

    ancestors: Tensor
    """`[coarse_count, L]`, from the top down to the coarse class itself, and then -1."""
    nodes: int
    """Every number in `ancestors` is below this."""


@dataclass(frozen=True)
class Episodes:
    """A batch of episodes on the device, without query labels. Padding in `support` is finite."""

    support: Tensor  # [E, W, S, ...]
    mask: Tensor  # [E, W, S], false where a class has fewer than S shots
    query: Tensor  # [E, Q, ...]
    coarse: Tensor  # [E, W], see `Task.coarse`
    coarse_count: int
    embedded: bool = False
    """Whether `support` and `query` hold the backbone's features, and not images."""
    names: Tensor | None = None  # [E, W, D], see `Task.names`
    tree: Tree | None = None
    rows: Shots | None = None
    """One episode's shots without padding, if its parts take them so. S is then 0."""

    def __len__(self) -> int:
        return len(self.mask)

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, **{name: tensor[rows] for name, tensor in self.tensors().items()})

    def tensors(self) -> dict[str, Any]:
        """Its fields that have an episode axis."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def support_labels(self) -> Tensor:
        """The way of each support image, `[E, W * S]`, and `IGNORED` for padding."""
        ways = torch.arange(self.mask.shape[1], device=self.mask.device)
        return torch.where(self.mask, ways[:, None], IGNORED).flatten(1)


@dataclass(frozen=True)
class Task:
    """What a head knows of a batch of episodes."""

    support: Tensor  # [E, W, S, *F]
    mask: Tensor  # [E, W, S]
    slots: Tensor  # [E, W, M, *F], from the prototype builder
    slot_mask: Tensor  # [E, W, M]
    coarse: Tensor
    """`[E, W]`: each way's index in `Context.coarse`, or a larger one if training never saw it."""
    coarse_count: int
    """Every index in `coarse` is below this."""
    weights: dict[str, Tensor] = field(default_factory=dict)
    """What `Head.episode_weights` gave, after any adaptation."""
    names: Tensor | None = None
    """`[E, W, D]`: unit vectors of the ways' names, if a part `uses_names` and they can be had."""
    tree: Tree | None = None
    """None if nothing is known but `coarse`. Classes without a hierarchy have L = 0."""
    rows: Shots | None = None
    """As `Episodes.rows`. Read `shots`."""
    _done: dict[Any, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    def once[T](self, work: Callable[[Self], T]) -> T:
        """`work(task)`, which is not repeated for each chunk of queries. Pass a part's method."""
        if work not in self._done:
            self._done[work] = work(self)
        return self._done[work]

    @property
    def shots(self) -> Shots:
        """The support set's vectors as rows, with padding or without."""
        return self.once(_rows_of)


def _rows_of(task: Task) -> Shots:
    return Shots.of_padded(task.support, task.mask) if task.rows is None else task.rows


class Part(nn.Module):
    """What a part declares. The engine picks its fast paths, and refuses, by these."""

    needs_maps: bool = False
    """It takes feature maps, not vectors."""
    needs_hierarchy: bool = False
    """It can train only on a dataset with coarse classes."""
    teaches_itself: bool = False
    """It also works with no `Context.coarse`, and gets none where training has no use."""
    transductive: bool = False
    """A query's prediction depends on the other queries."""
    assumes_balance: bool = False
    """It is right only if the queries hold about as many images of each class."""
    uses_names: bool = False
    """It takes `Task.names` where the backbone reads text. Results then say so."""
    needs_names: bool = False
    """It cannot do without them."""
    order_matters: bool = False
    """Its output depends on the order of classes or of shots."""
    takes_rows: bool = False
    """It reads `Task.shots`, and never `support` or `mask`, so a support set needs no padding."""
    former_defaults: Mapping[str, Any] = MappingProxyType({})
    """Values for options that a checkpoint lacks, since they were added after it was stored."""

    @classmethod
    def pinned_options(cls, **options: Any) -> dict[str, Any]:
        """Options to fill in from outside, such as from a file, so that a checkpoint has them."""
        return {}

    def study(self, task: Task) -> None:
        """Runs after training, with one task that has images of all the training classes."""

    def exhibit(self, task: Task) -> dict[str, Tensor]:
        """Arrays that a run stores for an `fsz.Figure`, given a task of its first classes."""
        return {}

    def implements(self, method: str) -> bool:
        """Whether it has one of its own, in place of `Part`'s."""
        return getattr(getattr(self, method), "__func__", None) is not getattr(Part, method)


class Backbone(Part):
    """Images to features. One whose parameters need no gradient is frozen, and cached on disk."""

    pretraining: str | None = None
    """The data that its weights have seen, which results and reports show."""
    whole_images: bool = False
    """It was made for images squashed to a square, so a user's photos are not cropped for it."""
    reads_text: bool = False
    """It has `text_vectors`."""
    vector_pieces: Pieces = ()
    """If its vectors are put together: for each network, the length of its output and then those
    of any inner layers."""

    def forward(self, images: Tensor) -> Tensor:
        """`[N, C, H, W]` in 0..1 to maps `[N, C, H, W]`, or to vectors `[N, D]` if it has none."""
        raise NotImplementedError

    def pool(self, maps: Tensor) -> Tensor:
        """`[..., C, H, W]` to `[..., D]`."""
        return maps.mean((-2, -1))

    def vectors(self, images: Tensor) -> Tensor:
        """Override this if vectors are not pooled maps, as with a class token."""
        features = self(images)
        return self.pool(features) if features.ndim == 4 else features

    def text_vectors(self, texts: Sequence[str]) -> Tensor:
        """`[N, D]` on the CPU, whose products with `vectors` say how well a text fits an image."""
        raise NotImplementedError

    def pretrained_parameters(self) -> list[nn.Parameter]:
        """They train at a lower rate. Override this if it adds new weights to pretrained ones."""
        return list(self.parameters()) if self.pretraining else []

    def for_inference(self, maps: bool) -> "Backbone":
        """If frozen: a faster stand-in, for `forward` if `maps` and for `vectors` otherwise."""
        return self

    @classmethod
    def image_size(cls, **options: Any) -> int | None:
        """The size that it was made for, if any, which then replaces the dataset's default."""
        return None


class Transform(Part):
    """Feature vectors to feature vectors of the same length, each on its own."""

    fitted: bool = False
    """It needs `fit` before use."""

    def forward(self, features: Tensor) -> Tensor:
        """`[..., D]` to `[..., D]`."""
        raise NotImplementedError

    def fit(self, features: Tensor) -> None:
        """Set buffers from features `[N, D]` of the training classes, whenever a model trains."""


class Prototypes(Part):
    """Support features to slots."""

    def forward(self, support: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """`[E, W, S, *F]` and `[E, W, S]` to slots `[E, W, M, *F]` and their mask `[E, W, M]`."""
        raise NotImplementedError

    def of_rows(self, shots: Shots) -> tuple[Tensor, Tensor]:
        """The same, for a builder that `takes_rows`."""
        raise NotImplementedError


class Head(Part):
    """Query features and the task to logits."""

    fixed_classes: bool = False
    """It scores the training classes, in their order, and cannot take new ones."""
    most_ways: int | None = None
    """If it cannot take any number."""
    needs_shots: bool = True
    """If false, and if it gets names, it also takes tasks with S = 0."""
    reads_shots: bool = True
    """If false, the support set's features play no part, and need not be computed."""
    reads_slots: bool = True
    """If false, it `takes_rows` whatever the prototype builder is."""
    name_prompts: Sequence[str] = ("a photo of {}.",)
    """The sentences that a class's name is put into. `Task.names` has the mean of their vectors."""

    def forward(self, query: Tensor, task: Task) -> Tensor:
        """`[E, Q, *F]` to logits `[E, Q, W]`."""
        raise NotImplementedError

    def loss(self, logits: Tensor, labels: Tensor, query: Tensor, task: Task) -> Tensor:
        """The mean loss over `labels`, `[E, Q]`, which may hold `IGNORED`."""
        return cross_entropy(logits, labels)

    def familiarity(self, query: Tensor, task: Task) -> Tensor:
        """`[E, Q]`, within about 0 to 1: its own sign that a query is of one of the classes.

        A classifier's novelty is the query's distance from the shots, minus this.
        """
        return query.new_zeros(query.shape[:2])

    def episode_weights(self, task: Task) -> dict[str, Tensor]:
        """Weights `[E, ...]` made for each episode, which an adapter may then train.

        A head that has some keeps the rest of its task as it was before any adaptation.
        """
        return {}


class Wrapper(Part):
    """Any method's logits to better ones."""

    def forward(self, logits: Tensor, query: Tensor, task: Task) -> Tensor:
        """`[E, Q, W]` to `[E, Q, W]`."""
        raise NotImplementedError

    def loss(
        self, inner: Tensor, logits: Tensor, labels: Tensor, query: Tensor, task: Task
    ) -> Tensor:
        """The loss of the wrapped method, whose own loss is `inner` and logits are `logits`."""
        return cross_entropy(self(logits, query, task), labels)

    def note(self, new_names: Sequence[str | None]) -> str | None:
        """A remark for the user, given the task's coarse classes that are not in `Context`."""
        return None


class Adapter(Part):
    """Changes the model's weights within each episode. It never changes them for good."""

    adapts_backbone: bool = True
    """If false, each image is embedded once and the adapter gets features."""

    def attach(self, model: "Model") -> None:
        """Runs once all parts are built, for weights that take their shapes from the model's."""

    def forward(self, model: "Model", episodes: Episodes) -> Tensor:
        """Logits `[E, Q, W]` after adapting to each episode's support set."""
        raise NotImplementedError

    def loss(self, model: "Model", episodes: Episodes, labels: Tensor) -> Tensor:
        """The mean query loss after adapting."""
        raise NotImplementedError
