"""The step from options to a plan."""

import os
import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fsz.data.dataset import Dataset
from fsz.data.loading import DataRequest, load_dataset
from fsz.data.protocol import Division, Protocol, Tasks
from fsz.errors import InputError
from fsz.model.checkpoint import Checkpoint
from fsz.model.identity import parts_digest, settings_digest
from fsz.model.loading import ModelLoader
from fsz.model.model import Model
from fsz.model.recipe import schedule_of
from fsz.model.stages import stages_of
from fsz.plan.literature import published
from fsz.plan.plan import Plan
from fsz.plan.refusals import refuse_misfits, refuse_seen
from fsz.plugins.registry import Registry
from fsz.results.store import MODEL, RESULT
from fsz.runtime import ranks
from fsz.runtime.files import digest
from fsz.runtime.tensors import tensor_digest
from fsz.settings.options import construct, parameters_of, resolve_options
from fsz.settings.records import PartSettings, Settings
from fsz.settings.request import TASK_OPTIONS, RunOptions, flag

Loaded = list[tuple[DataRequest, Dataset]]
_PACKAGES = ("fsz", "torch", "numpy", "pillow", "timm")


def make_plan(
    options: RunOptions, registry: Registry, loaded: Loaded | None = None, steps_code: str = ""
) -> Plan:
    """`loaded` lets plans share datasets. `steps_code` identifies what will carry this one out."""
    loader = ModelLoader.of(options, registry)
    checkpoint = loader.checkpoint
    protocol_settings = _protocol_settings(options, loader.settings, registry)
    protocol: Protocol = construct(protocol_settings.target, protocol_settings.options, None)

    started = time.perf_counter()
    dataset = _dataset(loader.data_request(), registry, [] if loaded is None else loaded)
    data_seconds = time.perf_counter() - started
    division = protocol.divide(dataset, options.split)
    tasks = protocol.tasks(division, options.seed)

    model = loader.model(dataset.store, dataset.rows, division.train)
    learns = not checkpoint and _settle_learning(model, division, options, loader.device)
    paired_tasks = None
    if not (learns or (checkpoint and checkpoint.history.train_classes)):
        whole = protocol.divide_without_training(dataset, options.split)
        if len(whole.train) != len(division.train):
            division, paired_tasks, tasks = whole, tasks, protocol.tasks(whole, options.seed)
    label = options.label_from(checkpoint.history.label if checkpoint else None)
    own_options = {k: v for k, v in protocol_settings.options.items() if k not in TASK_OPTIONS}
    protocol_for_training = protocol_settings.model_copy(update={"options": own_options})

    data_key = _data_key(division, protocol_for_training, loader.device)
    if model.uses_names:
        data_key = digest(data_key, dataset.texts)
    recipe_key = digest(settings_digest(model.settings) or _unique(), data_key, steps_code)
    model_key = digest(recipe_key, tensor_digest(model.state_dict()), options.train_seed)
    tasks_key = _tasks_key(tasks, protocol_settings, options.seed)
    plan = Plan(
        options=options,
        label=label,
        device=loader.device,
        dataset=dataset,
        data_seconds=data_seconds,
        protocol_settings=protocol_for_training,
        protocol=protocol,
        division=division,
        tasks=tasks,
        paired_tasks=paired_tasks,
        model=model,
        checkpoint=checkpoint,
        learns=learns,
        data_key=data_key,
        recipe_key=recipe_key,
        model_key=model_key,
        run_key=digest(model_key, tasks_key, label, options.budget, options.thumbnails),
        published=published(options, model.settings, division, tasks, registry) if learns else None,
        schedule_of=schedule_of(registry, options) if learns else None,
        versions=_versions(registry),
    )
    refuse_misfits(plan, registry)
    if checkpoint:
        refuse_seen(checkpoint, division.test, protocol)
    if lender := _run_that_lent_weights(model.settings, registry):
        refuse_seen(lender, division.test, protocol)
    return plan


def _settle_learning(
    model: Model, division: Division, options: RunOptions, device: torch.device
) -> bool:
    """Whether it trains. Coarse classes alone are no reason to, if the test has their classes."""

    def learns() -> bool:
        return bool(stages_of(model, options.train_seed) or model.declaring("fitted"))

    coarse = model.context.coarse
    tests_them = np.isin(division.test.class_ids, division.train.class_ids).any()
    if model.declaring("teaches_itself") and ((model.frozen and tests_them) or not learns()):
        model.rebuild_for((), options.train_seed, device)
        if learns():
            model.rebuild_for(coarse, options.train_seed, device)
    return learns()


def _run_that_lent_weights(settings: Settings, registry: Registry) -> Checkpoint | None:
    """If an option of the backbone names the weights of a finished run."""
    for value in (v for member in settings.backbone.leaves() for v in member.options.values()):
        is_model = isinstance(value, Path) and value.name == MODEL
        if is_model and (value.expanduser().parent / RESULT).is_file():
            return Checkpoint.open(value.parent, registry, RunOptions())
    return None


def _protocol_settings(options: RunOptions, settings: Settings, registry: Registry) -> PartSettings:
    """The protocol gets those of the run's options that it has parameters for."""
    name = options.protocol or registry.default("protocol")
    target = registry.load("protocols", name)
    taken = [option for option in TASK_OPTIONS if option in parameters_of(target)]
    options.refuse([o for o in TASK_OPTIONS if o not in taken], f"--protocol {name}")
    if doubled := settings.protocol.keys() & taken:
        raise InputError(f"protocol.{min(doubled)} is the run's {flag(min(doubled))}. Pass that.")
    given = {o: getattr(options, o) for o in taken if getattr(options, o) is not None}
    resolved = resolve_options(target, given | settings.protocol, "protocol")
    return PartSettings(name=name, options=resolved, target=target)


def _dataset(request: DataRequest, registry: Registry, loaded: Loaded) -> Dataset:
    for known, dataset in loaded:
        if known.asks_the_same_as(request):
            return dataset
    loaded.append((request, load_dataset(request, registry)))
    return loaded[-1][1]


def _data_key(division: Division, protocol: PartSettings, device: torch.device) -> str:
    dataset = division.train.dataset
    return digest(
        [(part.digest, part.taxonomy.parents) for part in division[:2]],
        dataset.preprocessing,
        dataset.augmentation,
        parts_digest([protocol]) or _unique(),
        ranks.size(),
        device.type,
    )


def _tasks_key(tasks: Tasks, protocol: PartSettings, seed: int) -> str:
    dataset = tasks.query.dataset
    shape: dict[str, Any] = {"ways": tasks.ways, "shots": tasks.shots, "queries": tasks.queries}
    images = (
        dataset.name,
        dataset.digest,
        dataset.reading.remarks(),
        tasks.support.digest,
        tasks.query.digest,
    )
    return digest(images, protocol.model_dump(mode="json")["options"] | shape, tasks.count, seed)


def _unique() -> str:
    return os.urandom(16).hex()


def _versions(registry: Registry) -> dict[str, str]:
    packages = {package: version(package) for package in _PACKAGES}
    plugins = {plugin.name: plugin.version for plugin in registry.plugins if plugin.version}
    return {"python": platform.python_version()} | packages | plugins
