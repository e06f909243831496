"""Refuses a model that would fail late, on this data or under this protocol."""

from contextlib import suppress

from fsz.data.protocol import ImpossibleTaskError
from fsz.errors import InputError, Remedy
from fsz.plan.plan import Plan
from fsz.plugins.registry import Registry
from fsz.settings.request import TASK_OPTIONS


def refuse_misfits(plan: Plan, registry: Registry) -> None:
    model, division = plan.model, plan.division
    method, name = model.method, division.train.dataset.name
    needing = model.declaring("needs_hierarchy")
    if needing and not plan.checkpoint and not division.train.dataset.hierarchical:
        wrapper = needing[0].removeprefix("wrappers.")
        table = "--train-classes" if plan.options.crosses_domains else "--classes"
        raise ImpossibleTaskError(
            f"{method} needs coarse classes, and {name} has none. They come from coarse/class "
            f"folders, or from a table in {table}.",
            [Remedy({"set": {wrapper: False}})] if wrapper != needing[0] else [],
        )
    if plan.tasks.shots == 0 and (model.head.needs_shots or not model.uses_names):
        raise ImpossibleTaskError(
            f"{method} learns from images alone, so --shots must be at least 1. To classify by the "
            f"classes' names, pass --method {registry.default('method_for_fit')} and no "
            "--backbone or --head."
        )
    if plan.learns and len(division.train.classes) < 2:
        raise InputError(f"Training needs two training classes, and {name} lacks them.")
    if (most := model.head.most_ways) and plan.tasks.ways > most:
        raise ImpossibleTaskError(
            f"The head of {method} has {most} ways, and these tasks have up to {plan.tasks.ways}.",
            [Remedy({"head": registry.default("head_for_any_ways")}, "which takes any number")],
        )
    if model.head.fixed_classes:
        if plan.protocol.holds_out == "classes" or plan.options.crosses_domains:
            others = dict.fromkeys((*TASK_OPTIONS, "train_dataset")) | {"shots": plan.options.shots}
            raise InputError(
                f"The head of {method} knows only its training classes.",
                [Remedy({"protocol": each} | others) for each in _holding_out_images(registry)],
                otherwise="Choose another method.",
            )
        if model.context.classes != tuple(info.name for info in division.train.classes):
            raise InputError(f"The checkpoint classifies other classes than those of {name}.")
    one_task = plan.tasks.support is division.train and plan.tasks.count == 1
    if one_task and not model.embeds_once and (plan.learns or plan.tasks.shots is None):
        raise InputError(
            f"{method} adapts to each support set, which under --protocol "
            f"{plan.protocol_settings.name} is all the training data. Use a method that does not"
            f"{'' if plan.learns else ', or pass --shots'}."
        )


def _holding_out_images(registry: Registry) -> list[str]:
    names = []
    for name in registry.names("protocols"):
        with suppress(InputError):  # a broken plugin is no advice
            protocol = registry.load("protocols", name)
            if (protocol.holds_out, protocol.training) == ("images", "own"):
                names.append(name)
    return names
