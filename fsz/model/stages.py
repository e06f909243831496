"""The stages that would train a model, built and checked."""

from typing import NamedTuple

from fsz.errors import InputError
from fsz.model.learner import Learner
from fsz.model.model import Model


class Stage(NamedTuple):
    name: str
    learner: Learner
    model: Model
    """The method's own, or one with the stage's head."""
    trains: frozenset[str]
    """The names of the method's weights that it reaches."""


def stages_of(model: Model, seed: int) -> list[Stage]:
    """Without those that take no step, or would change nothing that the method keeps."""
    stages = []
    kept = dict(model.named_parameters())
    for name, settings in model.settings.stages.items():
        learner: Learner = settings.learner.target(**settings.learner.options)
        if not learner.steps:
            continue
        trained = model
        if settings.head:
            own = model.settings.of_stage(name)
            trained = Model(model.method, own, model.context, seed, earlier=[model])
        learner.check(trained)
        if learner.compile and not trained.embeds_once:
            raise InputError(
                f"{name}.compile cannot follow a backbone that adapts to episodes. Leave it out."
            )
        chosen = {weight for weight in learner.parameters(trained) if weight.requires_grad}
        names = {key for key, weight in trained.named_parameters() if weight in chosen}
        if reached := names & kept.keys():
            stages.append(Stage(name, learner, trained, frozenset(reached)))
    return stages
