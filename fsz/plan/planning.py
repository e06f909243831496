"""The step from options to a plan."""

import platform
import time
from dataclasses import replace
from importlib.metadata import version

import numpy as np
import torch

from fsz.data.protocol import Division, Protocol
from fsz.errors import InputError, flag
from fsz.model.loading import ModelLoader
from fsz.model.model import Model
from fsz.model.recipe import schedule_of, trains_as_usual, tuning_of
from fsz.model.stages import stages_of
from fsz.plan.advice import working_remedies
from fsz.plan.datasets import source_and_target
from fsz.plan.keys import data_key_of, recipe_key_of, tasks_key_of
from fsz.plan.leaks import refuse_leaks
from fsz.plan.literature import published
from fsz.plan.plan import Plan
from fsz.plan.refusals import refuse_misfits
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry
from fsz.runtime.files import digest
from fsz.runtime.tensors import tensor_digest
from fsz.settings.options import construct, parameters_of, resolve_options
from fsz.settings.records import PartSettings
from fsz.settings.request import TASK_OPTIONS, RunOptions
from fsz.settings.tables import Table

_PACKAGES = ("fsz", "torch", "numpy", "pillow", "timm")


def make_plan(
    options: RunOptions, registry: Registry, shared: Shared | None = None, steps_code: str = ""
) -> Plan:
    """`steps_code` identifies what will carry the plan out."""
    shared = shared or Shared()

    def attempt(changed: RunOptions) -> Plan:
        if changed.backbone is not options.backbone:  # advice is not worth a download
            changed = replace(changed, backbone=registry.default("backbone_for_features"))
        return _planned(changed, registry, shared, steps_code)

    try:
        return _planned(options, registry, shared, steps_code)
    except InputError as error:
        error.remedies = working_remedies(error, options, attempt)
        raise


def _planned(options: RunOptions, registry: Registry, shared: Shared, steps_code: str) -> Plan:
    loader = ModelLoader.of(options, registry)
    checkpoint = loader.checkpoint
    protocol, protocol_settings = _protocol(options, loader.settings.protocol, registry)

    started = time.perf_counter()
    source, dataset = source_and_target(loader, registry, shared)
    data_seconds = time.perf_counter() - started
    division = protocol.divide(dataset, options.split)
    tasks = protocol.tasks(division, options.seed)
    training_protocol, training_settings = protocol, protocol_settings
    if trains_as_usual(registry, options):
        training_protocol, training_settings = _protocol(RunOptions(), {}, registry)
        division = division._replace(train=source.split("train"), val=source.split("val"))

    model = loader.model(source.store, source.rows, division.train, shared.lenders)
    learns = not checkpoint and _settle_learning(model, division, options, loader.device)
    if options.crosses_domains and not learns:  # the other dataset then plays no part
        return _planned(options.without_source(), registry, shared, steps_code)
    if not checkpoint:
        shared.remember(model)
    paired_tasks = None
    if not (learns or (checkpoint and checkpoint.history.train_classes)):
        whole = protocol.divide_without_training(dataset, options.split)
        if training_protocol is protocol and len(whole.train) != len(division.train):
            division, paired_tasks, tasks = whole, tasks, protocol.tasks(whole, options.seed)
    label = options.label_from(checkpoint.history.label if checkpoint else None)
    tuned = checkpoint.history.tuned if checkpoint else tuning_of(registry, options.method or "")

    data_key = data_key_of(model, division, _without_run_options(training_settings), loader.device)
    recipe_key = recipe_key_of(model, data_key, steps_code)
    model_key = digest(recipe_key, tensor_digest(model.state_dict()), options.train_seed)
    tasks_key = tasks_key_of(model, tasks, protocol_settings, options.seed)
    shown = label, source.name, source.digest, tuned, options.budget, options.thumbnails
    plan = Plan(
        options=options,
        label=label,
        device=loader.device,
        dataset=dataset,
        data_seconds=data_seconds,
        protocol=protocol,
        protocol_settings=_without_run_options(protocol_settings),
        training_protocol=training_protocol,
        training_protocol_name=training_settings.name,
        division=division,
        tasks=tasks,
        paired_tasks=paired_tasks,
        model=model,
        checkpoint=checkpoint,
        learns=learns,
        data_key=data_key,
        recipe_key=recipe_key,
        model_key=model_key,
        run_key=digest(model_key, tasks_key, shown),
        published=published(options, model.settings, division, tasks, registry) if learns else None,
        tuned=tuned,
        schedule_of=schedule_of(registry, options) if learns else None,
        versions=_versions(registry),
    )
    refuse_misfits(plan, registry)
    refuse_leaks(plan, registry)
    return plan


def _settle_learning(
    model: Model, division: Division, options: RunOptions, device: torch.device
) -> bool:
    """Whether it trains. Coarse classes alone are no reason to, if the test has their classes."""

    def learns() -> bool:
        return bool(stages_of(model, options.train_seed) or model.declaring("fitted"))

    coarse = model.context.coarse
    train, test = division.train, division.test
    tests_them = test.dataset is train.dataset and np.isin(test.class_ids, train.class_ids).any()
    if model.declaring("teaches_itself") and ((model.frozen and tests_them) or not learns()):
        model.rebuild_for((), options.train_seed, device)
        if learns():
            model.rebuild_for(coarse, options.train_seed, device)
    return learns()


def _protocol(
    options: RunOptions, own_options: Table, registry: Registry
) -> tuple[Protocol, PartSettings]:
    """The protocol gets those of the run's options that it has parameters for."""
    name = options.protocol or registry.default("protocol")
    target = registry.load("protocols", name)
    taken = [option for option in TASK_OPTIONS if option in parameters_of(target)]
    options.refuse([o for o in TASK_OPTIONS if o not in taken], f"--protocol {name}")
    if doubled := own_options.keys() & taken:
        raise InputError(f"protocol.{min(doubled)} is the run's {flag(min(doubled))}. Pass that.")
    given = {o: getattr(options, o) for o in taken if getattr(options, o) is not None}
    resolved = resolve_options(target, given | own_options, "protocol")
    settings = PartSettings(name=name, options=resolved, target=target)
    return construct(target, resolved, None), settings


def _without_run_options(protocol: PartSettings) -> PartSettings:
    own = {key: value for key, value in protocol.options.items() if key not in TASK_OPTIONS}
    return protocol.model_copy(update={"options": own})


def _versions(registry: Registry) -> dict[str, str]:
    packages = {package: version(package) for package in _PACKAGES}
    plugins = {plugin.name: plugin.version for plugin in registry.plugins if plugin.version}
    return {"python": platform.python_version()} | packages | plugins
