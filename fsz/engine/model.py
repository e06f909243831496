"""A method's parts, put together. Training, evaluation and prediction all go through here."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from fsz.engine.device import own_randomness, reseed, working_bytes
from fsz.engine.recipe import Choice, Recipe
from fsz.errors import InputError
from fsz.options import construct
from fsz.parts import (
    Adapter,
    Backbone,
    Context,
    Episodes,
    Head,
    Part,
    Prototypes,
    Task,
    Transform,
    Wrapper,
)

P = TypeVar("P", bound=Part)
_CPU = torch.device("cpu")


class Model(nn.Module):
    def __init__(self, recipe: Recipe, context: Context, seed: int = 0) -> None:
        super().__init__()
        self.recipe = recipe
        self.mixed_precision = False

        def build(choice: Choice, base: type[P]) -> P:
            with own_randomness(_CPU):
                # A seed for each part, so that methods with the same backbone start alike.
                reseed(_CPU, seed, choice.key)
                return _build(choice, base, context)

        self.backbone = build(recipe.backbone, Backbone)
        self.context = context = _measured(context, self.backbone, recipe.backbone.name)
        self.transforms = nn.ModuleDict({c.key: build(c, Transform) for c in recipe.transforms})
        self.prototypes = build(recipe.prototypes, Prototypes) if recipe.prototypes else None
        self.head = build(recipe.head, Head)
        self.wrappers = nn.ModuleDict({c.key: build(c, Wrapper) for c in recipe.wrappers})
        self.adapter = build(recipe.adapter, Adapter) if recipe.adapter else None

        self.needs_maps = bool(self.declaring("needs_maps"))
        self.transductive = bool(self.declaring("transductive"))
        self._refuse_misfits()
        self.backbone.to(memory_format=torch.channels_last)
        if self.adapter:
            self.adapter.attach(self)
        self.eval()

    def parts(self) -> dict[str, Any]:
        """Every part, by the prefix of its weights' names."""
        single = ("backbone", "prototypes", "head", "adapter")
        parts = {name: part for name in single if (part := getattr(self, name)) is not None}
        for kind in ("transforms", "wrappers"):
            parts |= {f"{kind}.{name}": part for name, part in getattr(self, kind).items()}
        return parts

    def declaring(self, trait: str) -> list[str]:
        return [name for name, part in self.parts().items() if getattr(part, trait, False)]

    def _refuse_misfits(self) -> None:
        if self.needs_maps:
            who = (
                f"The {self.declaring('needs_maps')[0]} of {self.recipe.method} needs feature maps"
            )
            if not self.context.map_shape:
                raise InputError(
                    f"{who}, and the backbone gives vectors. Choose another of either."
                )
            if self.transforms:
                raise InputError(f"{who}, and transforms take vectors. Pass --set transforms=none.")

    @property
    def frozen(self) -> bool:
        """Whether the backbone never learns."""
        return not any(weight.requires_grad for weight in self.backbone.parameters())

    @property
    def embeds_once(self) -> bool:
        """Whether an image has the same features in every episode."""
        return self.frozen or self.adapter is None or not self.adapter.adapts_backbone

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.context.map_shape if self.needs_maps else (self.context.dim,)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        return self

    def embed(self, images: Tensor) -> Tensor:
        """`[N, C, H, W]` to the backbone's features `[N, *F]`."""
        encode = self.backbone if self.needs_maps else self.backbone.vectors
        # A frozen backbone's features are cached for evaluation too, so they stay float32.
        if not self.mixed_precision or self.frozen:
            return encode(images)
        with torch.autocast(images.device.type, torch.bfloat16):
            return encode(images).float()

    def embedded(self, episodes: Episodes) -> Episodes:
        """Support and queries go through the backbone together, as one batch."""
        if episodes.embedded:
            return episodes
        support, query = episodes.support.flatten(0, 2), episodes.query.flatten(0, 1)
        features = self.embed(torch.cat([support, query]))
        return replace(
            episodes,
            support=features[: len(support)].unflatten(0, episodes.mask.shape),
            query=features[len(support) :].unflatten(0, episodes.query.shape[:2]),
            embedded=True,
        )

    def prepare(self, episodes: Episodes) -> Task:
        """The task of embedded episodes. Their queries play no part."""
        support, mask = self._transformed(episodes.support), episodes.mask
        slots, slot_mask = self.prototypes(support, mask) if self.prototypes else (support, mask)
        support, slots = self._as_for(self.head, support), self._as_for(self.head, slots)
        task = Task(support, mask, slots, slot_mask, episodes.coarse, episodes.coarse_count)
        return replace(task, weights=self.head.episode_weights(task))

    def score(self, query: Tensor, task: Task) -> Tensor:
        """Query features `[E, Q, *F]` to logits `[E, Q, W]`."""
        query = self._transformed(query)
        logits = self.head(self._as_for(self.head, query), task)
        for wrapper in self.wrappers.values():
            logits = wrapper(logits, self._as_for(wrapper, query), task)
        return logits

    def criterion(self, query: Tensor, task: Task, labels: Tensor) -> Tensor:
        """The loss of the head and of its wrappers."""
        query = self._transformed(query)
        seen = self._as_for(self.head, query)
        logits = self.head(seen, task)
        loss = self.head.loss(logits, labels, seen, task)
        wrappers: list[Any] = list(self.wrappers.values())
        for wrapper in wrappers:
            seen = self._as_for(wrapper, query)
            loss = wrapper.loss(loss, logits, labels, seen, task)
            if wrapper is not wrappers[-1]:
                logits = wrapper(logits, seen, task)
        return loss

    def score_in_chunks(self, query: Tensor, task: Task) -> Tensor:
        """`score`, within bounded memory however many classes and queries there are."""
        room = max(working_bytes(query.device), 8 * task.slots.numel())
        size = max(1, room // (8 * task.slot_mask.numel()))
        if self.transductive or size >= query.shape[1]:
            return self.score(query, task)
        return torch.cat([self.score(chunk, task) for chunk in query.split(size, 1)], 1)

    def forward(self, episodes: Episodes) -> Tensor:
        """Logits `[E, Q, W]`."""
        if self.adapter:
            return self.adapter(self, episodes)
        episodes = self.embedded(episodes)
        return self.score_in_chunks(episodes.query, self.prepare(episodes))

    def loss(self, episodes: Episodes, labels: Tensor) -> Tensor:
        if self.adapter:
            return self.adapter.loss(self, episodes, labels)
        episodes = self.embedded(episodes)
        return self.criterion(episodes.query, self.prepare(episodes), labels)

    def _transformed(self, features: Tensor) -> Tensor:
        for transform in self.transforms.values():
            features = transform(features)
        return features

    def _as_for(self, part: nn.Module, features: Tensor) -> Tensor:
        return self.backbone.pool(features) if self.needs_maps and not part.needs_maps else features

    def inherit(self, weights: dict[str, Tensor]) -> list[str]:
        """Take each tensor whose name and shape match one here. Returns their names."""
        own = self.state_dict()
        shared = {n: w for n, w in weights.items() if n in own and w.shape == own[n].shape}
        self.load_state_dict(shared, strict=False)
        return list(shared)

    def untrained(self, trained: Iterable[str]) -> list[str]:
        """The parts that should have learnt, given the names of the weights that did."""
        names = list(trained)
        given = {choice.key for choice in self.recipe.parts if isinstance(choice.target, nn.Module)}
        return [
            prefix
            for prefix, part in self.parts().items()
            if any(weight.requires_grad for weight in part.parameters())
            or getattr(part, "fitted", False)
            if prefix not in given and not getattr(part, "pretraining", None)
            if not any(name.startswith(prefix + ".") for name in names)
        ]


def _build(choice: Choice, base: type[P], context: Context) -> P:
    if isinstance(choice.target, nn.Module):
        module = copy.deepcopy(choice.target)  # training must not change the caller's object
    else:
        module = construct(choice.target, choice.options, context)
    if isinstance(module, base):
        return module
    if isinstance(module, Part) or not isinstance(module, nn.Module):
        raise InputError(f"'{choice.name}' must be a subclass of fsz.{base.__name__}.")

    class Plain(base):  # type: ignore[valid-type, misc]
        def forward(self, *inputs: Any) -> Any:
            return self.module(*inputs)

    part = Plain()
    part.module = module
    for trait in {name for kind in (Part, base) for name in kind.__annotations__}:
        setattr(part, trait, getattr(module, trait, getattr(base, trait)))
    return part


def _measured(context: Context, backbone: Backbone, name: str) -> Context:
    weight = next(backbone.parameters(), torch.zeros(()))
    image = torch.zeros(1, *context.image_shape, device=weight.device)
    try:
        with torch.no_grad():
            maps, vectors = backbone.eval()(image), backbone.vectors(image)
    except RuntimeError as error:
        raise InputError(
            f"The backbone '{name}' cannot take inputs of the shape {list(context.image_shape)}. "
            f"Try another --image-size. It said: {error}"
        ) from error
    if vectors.ndim != 2:
        raise InputError(f"The backbone '{name}' must return [N, C, H, W] or [N, D].")
    map_shape = tuple(maps.shape[1:]) if maps.ndim == 4 else ()
    return replace(context, map_shape=map_shape, dim=vectors.shape[1])
