"""Checks a run from end to end before anything trains."""

import os
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fsz.data.dataset import Dataset, Subset
from fsz.data.episodes import DEFAULT_QUERIES, Shape, require_fit
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.memory import Features
from fsz.engine.checkpoint import Checkpoint
from fsz.engine.device import choose_device
from fsz.engine.model import Model
from fsz.engine.recipe import Recipe, flatten, resolve_method
from fsz.engine.stages import Training
from fsz.engine.tensors import tensor_digest
from fsz.errors import InputError
from fsz.files import digest
from fsz.parts import Context
from fsz.registry import Registry
from fsz.request import RunOptions

DEFAULT_WAYS = DEFAULT_SHOTS = 5


class ImpossibleEpisodeError(InputError):
    """The dataset cannot fill an episode of this shape."""


def own_image_size(recipe: Recipe) -> int | None:
    ask = getattr(recipe.backbone.target, "image_size", None)
    return ask(**recipe.backbone.options) if callable(ask) else None


def resolve(registry: Registry, options: RunOptions) -> tuple[Recipe, Checkpoint | None]:
    if not options.checkpoint:
        if isinstance(options.dataset, Features) and options.backbone is None:
            options = replace(options, backbone="identity")
        ways, shots = options.ways or DEFAULT_WAYS, options.shots or DEFAULT_SHOTS
        return resolve_method(registry, options, ways, shots), None
    checkpoint = Checkpoint.load(options.checkpoint)
    if options.method not in (None, checkpoint.history.method):
        raise InputError(
            f"The checkpoint holds {checkpoint.history.method}, not {options.method}. Leave out "
            "--method."
        )
    return checkpoint.recipe(registry, options.overrides), checkpoint


class Plan:
    """`datasets` lets several plans share what they load."""

    def __init__(
        self, options: RunOptions, registry: Registry, datasets: list[tuple[DataRequest, Dataset]]
    ) -> None:
        self.options, self.registry = options, registry
        self.supervised = options.protocol == "supervised"
        self.device = choose_device(options.device)
        self.recipe, self.checkpoint = resolve(registry, options)

        started = time.perf_counter()
        self.dataset = self._load(datasets)
        self.data_seconds = time.perf_counter() - started
        self.dropped: list[str] = []
        self.shape: Shape | None = None
        if self.supervised:
            subsets = self.dataset.split_images(options.shots)
            self.train, val, self.test = subsets["train"], subsets["val"], subsets[options.split]
            if not len(self.test):
                raise InputError(
                    f"{self.dataset.name} leaves no {options.split} image. Add images."
                )
        else:
            self.train, val = self.dataset.split("train"), self.dataset.split("val")
            self.test, self.shape = self._episodes(self.dataset.split(options.split))

        if self.checkpoint:
            if bool(self.checkpoint.history.preprocessing) != bool(self.dataset.preprocessing):
                raise InputError(
                    "Of the checkpoint and the dataset, one is of images and the other of "
                    "precomputed features. Use the same kind for both."
                )
            self.checkpoint.refuse_seen(self.test, self.supervised)
            self.model = self.checkpoint.model(self.recipe, self.dataset.input_shape)
        else:
            names = tuple(info.name for info in self.train.classes)
            context = Context(self.dataset.input_shape, names, self.train.coarse_names)
            self.model = Model(self.recipe, context, options.train_seed)
        self.training = Training(
            self.model, self.train, val, self.supervised, options.train_seed, self.device
        )
        self.learns = not self.checkpoint and self.training.learns
        self._refuse_misfits()
        code = self.recipe.identity() or os.urandom(16).hex()
        self.recipe_key = digest(code, self.training.data_identity())
        weights = tensor_digest(self.model.state_dict())
        self.model_key = digest(self.recipe_key, weights, options.train_seed)

    def _load(self, datasets: list[tuple[DataRequest, Dataset]]) -> Dataset:
        options, trained = self.options, self.checkpoint and self.checkpoint.history
        request = DataRequest(
            *(options.dataset, options.data_dir, options.classes, self.recipe.dataset_options),
            image_size=options.image_size or (None if trained else own_image_size(self.recipe)),
            preprocessing=trained.preprocessing if trained else None,
        )
        dataset = next((dataset for known, dataset in datasets if known == request), None)
        if dataset is None:
            dataset = load_dataset(request, self.registry)
            datasets.append((request, dataset))
        return dataset

    def _episodes(self, subset: Subset) -> tuple[Subset, Shape]:
        options = self.options
        shots = options.shots or DEFAULT_SHOTS
        if options.drop_small_classes:
            kept = subset.with_at_least(shots + (options.queries or 1))
            self.dropped = sorted(info.name for info in {*subset.classes} - {*kept.classes})
            subset = kept
        spare = int(subset.counts.min(initial=shots + DEFAULT_QUERIES)) - shots
        shape = Shape(
            ways=options.ways or DEFAULT_WAYS,
            shots=shots,
            queries=options.queries or max(1, spare),
            within_coarse=options.within_coarse,
            imbalance=options.imbalance,
        )
        try:
            require_fit(subset, shape)
        except InputError as error:
            raise ImpossibleEpisodeError(str(error)) from None
        return subset, shape

    def _refuse_misfits(self) -> None:
        model, method, name = self.model, self.recipe.method, self.dataset.name
        needing = model.declaring("needs_hierarchy")
        if needing and not self.checkpoint and not self.dataset.hierarchical:
            wrapper = needing[0].removeprefix("wrappers.")
            way_out = f", or pass --set {wrapper}=false" if wrapper != needing[0] else ""
            raise InputError(
                f"{method} needs coarse classes, and {name} has none. Give them as "
                f"coarse/class folders or with --classes{way_out}."
            )
        if self.learns and self.options.split == "all":
            raise InputError(
                f"--split all would test {method} on the classes that it trains on. Use --split "
                "test, or a method with nothing to train, such as protonet on a timm/ backbone."
            )
        if self.learns and len(self.train.classes) < 2:
            raise InputError(f"Training needs two training classes, and {name} lacks them.")
        if model.head.fixed_classes:
            if not self.supervised:
                raise InputError(
                    f"The head of {method} knows only its training classes. Pass --protocol "
                    "supervised."
                )
            if model.context.classes != tuple(info.name for info in self.train.classes):
                raise InputError(f"The checkpoint classifies other classes than those of {name}.")
        if self.supervised and not model.embeds_once:
            raise InputError(
                f"{method} adapts to each support set, which under --protocol supervised is all "
                "the training data. Use the method classifier."
            )

    @cached_property
    def run_key(self) -> str:
        options = self.options
        tested = self.test.digest, [info.coarse for info in self.test.classes], self.dataset.name
        episodes = self.shape, options.shots if self.supervised else None, options.episodes
        return digest(self.model_key, tested, episodes, options.seed, self.label, options.budget)

    @property
    def label(self) -> str:
        return label_of(self.options, self.checkpoint.history.label if self.checkpoint else None)


def label_of(options: RunOptions, base: str | None = None) -> str:
    """The run's own label, or else the method and each override as typed."""
    if options.label:
        return options.label
    steps = {} if options.steps is None else {"steps": options.steps}
    changes = [f"{key}={_shown(v)}" for key, v in (flatten(options.overrides) | steps).items()]
    base = base or options.method or Path(options.checkpoint or "").name
    return f"{base} [{', '.join(sorted(changes))}]" if changes else base


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_shown, value)) or "none"
    if isinstance(value, str | int | float):
        return str(value).lower() if isinstance(value, bool) else str(value)
    return getattr(value, "__name__", type(value).__name__)
