"""Refuses to test a model on what it learns from, or was chosen on."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from fsz.data.dataset import Subset
from fsz.data.protocol import Division
from fsz.errors import InputError, Remedy, listed
from fsz.model.checkpoint import Checkpoint
from fsz.model.stages import stages_of
from fsz.plan.plan import Plan
from fsz.plugins.registry import Registry
from fsz.results.result import Tuned
from fsz.results.store import MODEL, RESULT
from fsz.settings.records import NOT_PARTS
from fsz.settings.request import RunOptions
from fsz.settings.tables import nested


class _Seen(NamedTuple):
    """The classes and images that a model has seen. Each pair is of training and of validation."""

    who: str
    origin: str
    published: bool
    holds_out: str
    classes: tuple[list[str], list[str]]
    images: tuple[np.ndarray, np.ndarray]

    @classmethod
    def by(cls, checkpoint: Checkpoint) -> Self:
        history = checkpoint.history
        return cls(
            who="The checkpoint was",
            origin=history.origin,
            published=history.published,
            holds_out=history.holds_out,
            classes=(history.train_classes, history.val_classes),
            images=(checkpoint.train_images, checkpoint.val_images),
        )

    @classmethod
    def in_training(cls, division: Division) -> Self:
        train, val, source = division.train, division.val, division.train.dataset
        return cls(
            who=f"A model of {source.name} is",
            origin=source.origin,
            published=source.published,
            holds_out="classes",
            classes=(train.upright_names, val.upright_names),
            images=(train.contents, val.contents),
        )


def refuse_leaks(plan: Plan, registry: Registry) -> None:
    test, holds_out = plan.division.test, plan.protocol.holds_out
    if plan.checkpoint:
        _refuse_seen(_Seen.by(plan.checkpoint), test, holds_out)
    elif plan.options.crosses_domains:
        _refuse_seen(_Seen.in_training(plan.division), test, holds_out)
    elif plan.learns:
        _refuse_training_on_the_test(plan, registry)
    if lender := _run_that_lent_weights(plan, registry):
        _refuse_seen(_Seen.by(lender), test, holds_out)
    if plan.tuned:
        refuse_what_chose(plan.tuned, plan)


def refuse_what_chose(tuned: Tuned, plan: Plan) -> None:
    """Refuse to test a search's winner on its validation data, also within another dataset."""
    test, dataset = plan.division.test, plan.dataset
    clash = set(test.upright_names) & set(tuned.classes.get(dataset.origin, ()))
    by_images = dataset.origin not in tuned.classes and dataset.digest in tuned.datasets.values()
    if test.name == "val" or not (clash or (by_images and plan.protocol.holds_out == "classes")):
        return
    what = f"classes ({listed(sorted(clash), 4)})" if clash else "images"
    raise InputError(
        f"The {test.name} split of {dataset.name} holds {what} that the search on "
        f"{listed(tuned.datasets)} chooses by.",
        [Remedy({"split": None})] if test.name == "all" else [],
        otherwise=f"Tune for {dataset.name} alone, under this protocol.",
    )


def _refuse_training_on_the_test(plan: Plan, registry: Registry) -> None:
    division = plan.division
    if plan.protocol.training == "none":
        cause = f"--protocol {plan.protocol_settings.name} gives a model only each draw's shots"
    elif np.isin(division.test.members, division.train.members).any():
        cause = f"--split {plan.options.split} would test on the classes that it trains on"
    else:
        return
    raise InputError(
        f"This model trains its {_what_learns(plan)}, and {cause}. It could train on other data, "
        "which --train-dataset names.",
        [*_ways_to_train_nothing(plan, registry), Remedy({"split": None})],
    )


def _what_learns(plan: Plan) -> str:
    model = plan.model
    weights = [name for stage in stages_of(model, plan.options.train_seed) for name in stage.trains]
    fitted, names = model.declaring("fitted"), model.settings.parts()
    learning = [
        f"{prefix.partition('.')[0].removesuffix('s')} '{names[prefix.rpartition('.')[2]].name}'"
        for prefix in model.parts()
        if prefix in fitted or any(name.startswith(f"{prefix}.") for name in weights)
    ]
    return " and ".join(learning)


def _ways_to_train_nothing(plan: Plan, registry: Registry) -> list[Remedy]:
    plain: dict[str, object] = {"method": registry.default("method")}
    if not plan.model.frozen:
        plain["backbone"] = registry.default("pretrained_backbone")
    elif plan.options.backbone is None and plan.dataset.image_size:
        plain["backbone"] = plan.model.settings.backbone.name
    plain |= {"head": None, "prototypes": None}
    if nested(plan.options.set or {}).keys() - set(NOT_PARTS):
        plain["set"] = None
    another_model = Remedy(plain, "for a model with nothing to train")
    if not plan.model.frozen:
        return [another_model]
    unfitted = {"set": {"transforms": "none"}} if plan.model.declaring("fitted") else {}
    no_steps = {"steps": 0} if stages_of(plan.model, plan.options.train_seed) else {}
    return [Remedy(no_steps | unfitted, "to use it untrained"), another_model]


def _run_that_lent_weights(plan: Plan, registry: Registry) -> Checkpoint | None:
    """If an option of the backbone names the weights of a finished run."""
    members = plan.model.settings.backbone.leaves()
    for value in (value for member in members for value in member.options.values()):
        is_model = isinstance(value, Path) and value.name == MODEL
        if is_model and (value.expanduser().parent / RESULT).is_file():
            return Checkpoint.open(value.parent, registry, RunOptions())
    return None


def _refuse_seen(seen: _Seen, subset: Subset, holds_out: str) -> None:
    """What it was chosen on may serve again, but only as validation."""
    dataset, parts = subset.dataset, 1 if subset.name == "val" else 2
    names = {name for part in seen.classes[:parts] for name in part}
    # An earlier release knew a user's data by its last folder alone.
    same_origin = seen.origin in (dataset.origin, dataset.origin.rpartition("/")[2])
    # Benchmarks stay as published, with the odd image that two of their classes share.
    trusted = same_origin and seen.published and dataset.published
    known = np.isin(subset.contents, np.concatenate(seen.images[:parts])) & (not trusted)
    if holds_out == seen.holds_out == "images":
        if known.any():
            raise InputError(
                f"{seen.who} trained or selected on {known.sum()} of these images. Evaluate it on "
                "the image split that it trained with."
            )
        return
    clash = {subset.classes[label].upright for label in np.unique(subset.labels[known])}
    if same_origin:
        clash |= set(subset.upright_names) & names
    if clash:
        raise InputError(
            f"{seen.who} trained or selected on {len(clash)} of the classes in the {subset.name} "
            f"split of {dataset.name}: {listed(sorted(clash), 4)}. Evaluate it on classes that it "
            "has not seen."
        )
