"""Training on sampled episodes: ProtoNet's Algorithm 1 and MahiNet's Algorithm 2."""

from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

import fsz


@dataclass(kw_only=True)
class OnEpisodes(fsz.Learner):
    size_options = ("ways", "shots", "queries")

    ways: Annotated[int, Field(ge=2, le=1_000_000)] = 5
    shots: fsz.Count = 5
    queries: fsz.Count = 5
    episodes: Annotated[int, Field(ge=1, le=4096)] = 1
    """Episodes a step."""

    def check(self, model: fsz.Model) -> None:
        if model.head.fixed_classes:
            raise fsz.InputError("A head with fixed classes needs the learner 'supervised'.")

    def draw(self, data: fsz.TrainingData, step: int) -> tuple[fsz.Episodes, Tensor]:
        return data.episodes(step, self.ways, self.shots, self.queries, self.episodes)


@dataclass(kw_only=True)
class Episodic(OnEpisodes):
    rotate_roles: bool = False
    """Let every image take its turn as a query: more episodes for the same embedding work."""

    def backward(self, model: fsz.Model, data: fsz.TrainingData, step: int) -> Tensor:
        episodes, labels = self.draw(data, step)
        if self.rotate_roles and model.embeds_once:
            episodes, labels = rotated(model.embedded(episodes), labels)
        loss = model.loss(episodes, labels)
        loss.backward()
        return loss


def rotated(episodes: fsz.Episodes, labels: Tensor) -> tuple[fsz.Episodes, Tensor]:
    """From each episode, as many as it takes for all its images to be queries."""
    count, ways, shots = episodes.mask.shape
    order = labels.argsort(dim=1, stable=True)
    rows = torch.arange(count, device=labels.device).unsqueeze(1)
    by_class = episodes.query[rows, order].unflatten(1, (ways, -1))
    images, queries = torch.cat([episodes.support, by_class], 2), by_class.shape[2]
    turns = range(0, shots + queries, queries)
    images = torch.cat([images.roll(turn, 2) for turn in turns])
    return replace(
        episodes,
        support=images[:, :, :shots],
        mask=episodes.mask.repeat(len(turns), 1, 1),
        query=images[:, :, shots:].flatten(1, 2),
        coarse=episodes.coarse.repeat(len(turns), 1),
    ), labels.gather(1, order).repeat(len(turns), 1)
