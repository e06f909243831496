"""A method's parts, put together. Training, evaluation and prediction all go through here."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fsz.data.taxonomy import as_spelt_in
from fsz.errors import InputError
from fsz.model.building import build_part
from fsz.model.measuring import measured, pooled_length
from fsz.model.parts import (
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
from fsz.model.shots import Shots
from fsz.runtime.device import seeded
from fsz.runtime.memory import working_bytes
from fsz.settings.records import Settings

_CPU = torch.device("cpu")


class Model(nn.Module):
    def __init__(
        self,
        method: str,
        settings: Settings,
        context: Context,
        seed: int = 0,
        earlier: Iterable["Model"] = (),
    ) -> None:
        """It shares a frozen backbone with one of the `earlier` models that has the same."""
        super().__init__()
        self.method, self.settings, self.context = method, settings, context
        self.mixed_precision = False

        self.backbone_key = settings.backbone, context.for_the_backbone(), seed
        lenders = [m for m in earlier if m.frozen and m.backbone_key == self.backbone_key]
        self.backbone: Backbone
        if lenders:
            self.backbone, self.context = lenders[0].backbone, lenders[0].measured_context
        else:
            self.backbone = self._part("backbone", Backbone, seed)
            with seeded(_CPU, seed):  # a lazy layer draws its weights at its first input
                self.context = measured(context, self.backbone, settings.backbone.name)
        self.measured_context: Context = self.context
        self._build_the_rest(seed)
        if self.needs_maps and self.context.map_shape:
            # Other parts then get pooled maps, which need not be as long as the vectors.
            dim = pooled_length(self.backbone, self.context.map_shape)
            if dim != self.context.dim:
                self.context = replace(self.context, dim=dim, vector_pieces=((dim,),))
                self._build_the_rest(seed)
        self.transductive = bool(self.declaring("transductive"))
        self.uses_names = bool(self.declaring("uses_names")) and self.backbone.reads_text
        self._refuse_misfits()
        self.backbone.to(memory_format=torch.channels_last)
        self._finish(seed)

    def _finish(self, seed: int) -> None:
        if self.adapter:
            with seeded(_CPU, seed, "attach"):
                self.adapter.attach(self)
        self.eval()

    def rebuild_for(self, coarse: tuple[str, ...], seed: int, device: torch.device) -> None:
        """All but the backbone starts anew, for these coarse classes of training."""
        self.context = replace(self.context, coarse=coarse)
        self._build_the_rest(seed)
        self._finish(seed)
        self.to(device)

    def _part[P: Part](self, key: str, kind: type[P], seed: int) -> P:
        # A seed for each part, so that methods with the same backbone start alike.
        with seeded(_CPU, seed, key):
            return build_part(self.settings.parts()[key], kind, self.context)

    def _build_the_rest(self, seed: int) -> None:
        settings = self.settings
        self.transforms = nn.ModuleDict(
            {t.name: self._part(t.name, Transform, seed) for t in settings.transforms}
        )
        self.prototypes = (
            self._part("prototypes", Prototypes, seed) if settings.prototypes else None
        )
        self.head = self._part("head", Head, seed)
        self.wrappers = nn.ModuleDict(
            {w.name: self._part(w.name, Wrapper, seed) for w in settings.wrappers}
        )
        self.adapter = self._part("adapter", Adapter, seed) if settings.adapter else None
        self.needs_maps = bool(self.declaring("needs_maps"))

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
        if self.declaring("needs_names") and not self.uses_names:
            raise InputError(
                f"{self.method} needs the classes' names, and the backbone "
                f"'{self.settings.backbone.name}' reads no text. Choose one that does, as `fsz "
                "list backbones` shows, or another method."
            )
        if not self.needs_maps:
            return
        if self.uses_names:
            raise InputError(
                f"{self.method} compares names with vectors, and a part of it needs feature maps. "
                "Leave that part out."
            )
        needing = "head" if self.head.needs_maps else self.declaring("needs_maps")[0]
        who = f"The {needing} of {self.method} needs feature maps"
        if not self.context.map_shape:
            raise InputError(f"{who}, and the backbone gives vectors. Choose another of either.")
        if self.transforms and self.head.needs_maps:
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
    def judges_alone(self) -> bool:
        """Whether an image's answer follows from its own features, as a saved classifier needs."""
        return self.embeds_once and not self.transductive

    @property
    def takes_rows(self) -> bool:
        """Whether a support set can go without padding."""
        reading: list[Any] = [self.head, *self.wrappers.values()]
        if getattr(self.head, "reads_slots", True):
            reading.append(self.prototypes)
        plain = not (self.adapter or self.needs_maps)
        return plain and all(getattr(part, "takes_rows", False) for part in reading)

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.context.map_shape if self.needs_maps else (self.context.dim,)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.frozen)
        for layer in self.backbone.modules():
            # Frozen weights were made for the statistics that came with them.
            if hasattr(layer, "running_mean") and _is_frozen(layer):
                layer.eval()
        return self

    def learning_state(self) -> dict[str, Tensor]:
        """`state_dict` without the pretrained weights that stay as they came."""
        fixed = {w for w in self.backbone.pretrained_parameters() if not w.requires_grad}
        names = {name for name, weight in self.named_parameters() if weight in fixed}
        return {name: tensor for name, tensor in self.state_dict().items() if name not in names}

    def embed(self, images: Tensor) -> Tensor:
        """`[N, C, H, W]` to the backbone's features `[N, *F]`."""
        encode = self.backbone if self.needs_maps else self.backbone.vectors
        if not self.mixed_precision:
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

    def prepare(self, episodes: Episodes, weights: dict[str, Tensor] | None = None) -> Task:
        """The task of embedded episodes' support sets. `weights` are the head's, if known."""
        support, mask = self._entering(episodes.support), episodes.mask
        if (rows := episodes.rows) is not None:
            rows = replace(rows, features=self._entering(rows.features))
        slots, slot_mask = self._slots(support, mask, rows)
        coarse = episodes.coarse, episodes.coarse_count
        task = Task(
            support,
            mask,
            slots,
            slot_mask,
            *coarse,
            names=episodes.names,
            tree=episodes.tree,
            rows=rows,
        )
        if not any(part.needs_maps for part in (self.head, *self.wrappers.values())):
            task = self.task_for(self.head, task)  # pooled once, and not for each chunk of queries
        if weights is None:
            weights = self.head.episode_weights(self.task_for(self.head, task))
        return replace(task, weights=weights)

    def _slots(self, support: Tensor, mask: Tensor, rows: Shots | None) -> tuple[Tensor, Tensor]:
        if rows is not None and self.prototypes and self.head.reads_slots:
            return self.prototypes.of_rows(rows)
        has_shots = mask.shape[2] > 0
        return self.prototypes(support, mask) if self.prototypes and has_shots else (support, mask)

    def task_for(self, part: nn.Module, task: Task) -> Task:
        """With vectors, unless the part needs maps."""
        holds_maps = self.needs_maps and task.support.ndim > 4
        return task.once(self._pooled_task) if holds_maps and not part.needs_maps else task

    def _pooled_task(self, task: Task) -> Task:
        return replace(task, support=self._pooled(task.support), slots=self._pooled(task.slots))

    def _pooled(self, maps: Tensor) -> Tensor:
        return self._transformed(self.backbone.pool(maps))

    def _inputs_for(self, part: nn.Module, query: Tensor, task: Task) -> tuple[Tensor, Task]:
        if self.needs_maps and not part.needs_maps:
            query = self._pooled(query)
        return query, self.task_for(part, task)

    def score(self, query: Tensor, task: Task) -> Tensor:
        """Query features `[E, Q, *F]` to logits `[E, Q, W]`."""
        query = self._entering(query)
        logits = self.head(*self._inputs_for(self.head, query, task))
        for wrapper in self.wrappers.values():
            logits = wrapper(logits, *self._inputs_for(wrapper, query, task))
        return logits

    def familiarity(self, query: Tensor, task: Task) -> Tensor:
        """The head's, `[E, Q]`."""
        return self.head.familiarity(*self._inputs_for(self.head, self._entering(query), task))

    def criterion(self, query: Tensor, task: Task, labels: Tensor) -> Tensor:
        """The loss of the head and of its wrappers."""
        query = self._entering(query)
        inputs = self._inputs_for(self.head, query, task)
        logits = self.head(*inputs)
        loss = self.head.loss(logits, labels, *inputs)
        wrappers: list[Any] = list(self.wrappers.values())
        for wrapper in wrappers:
            inputs = self._inputs_for(wrapper, query, task)
            loss = wrapper.loss(loss, logits, labels, *inputs)
            if wrapper is not wrappers[-1]:
                logits = wrapper(logits, *inputs)
        return loss

    def score_in_chunks(self, query: Tensor, task: Task) -> Tensor:
        """`score`, within bounded memory however many classes and queries there are."""
        rows = 0 if task.rows is None else len(task.rows)
        room = max(working_bytes(query.device), 8 * task.slots.numel(), 2 * rows * query.shape[-1])
        scores = max(task.slot_mask.numel(), task.coarse.numel(), rows)
        size = max(1, room // (8 * scores))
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

    def _entering(self, features: Tensor) -> Tensor:
        """Transforms take vectors, so they wait for maps to be pooled."""
        return features if self.needs_maps else self._transformed(features)

    def _transformed(self, features: Tensor) -> Tensor:
        for transform in self.transforms.values():
            features = transform(features)
        return features

    def inherit(self, weights: dict[str, Tensor]) -> list[str]:
        """Take each tensor whose name and shape match one here. Returns their names."""
        own = self.state_dict()
        shared = {n: w for n, w in weights.items() if n in own and w.shape == own[n].shape}
        self.load_state_dict(shared, strict=False)
        return list(shared)

    def untrained(self, trained: Iterable[str]) -> list[str]:
        """The parts that should have learnt, given the names of the weights that did."""
        trained, settings, found = list(trained), self.settings.parts(), []
        for prefix, part in self.parts().items():
            learns = any(w.requires_grad for w in part.parameters()) or getattr(
                part, "fitted", False
            )
            passed_built = isinstance(settings[prefix.split(".", 1)[-1]].target, nn.Module)
            came_trained = passed_built or getattr(part, "pretraining", None)
            learnt = any(name.startswith(prefix + ".") for name in trained)
            if learns and not (came_trained or learnt):
                found.append(prefix)
        return found

    def notes(self, coarse: Sequence[str | None]) -> list[str]:
        """The wrappers' remarks on a task with these coarse classes."""
        known = set(self.context.coarse)
        names = dict.fromkeys(as_spelt_in(self.context.coarse, coarse))
        new_names = [name for name in names if name not in known]
        wrappers: list[Any] = list(self.wrappers.values())
        return [note for wrapper in wrappers if (note := wrapper.note(new_names))]


def _is_frozen(layer: nn.Module) -> bool:
    weights = list(layer.parameters(recurse=False))
    return bool(weights) and not any(weight.requires_grad for weight in weights)
