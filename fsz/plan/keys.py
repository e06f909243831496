"""What identifies a plan's training data, its model and its tasks."""

import os
from typing import Any

import torch

from fsz.data.protocol import Division, Tasks
from fsz.model.identity import parts_digest, settings_digest
from fsz.model.model import Model
from fsz.runtime import ranks
from fsz.runtime.files import digest
from fsz.settings.records import PartSettings


def data_key_of(
    model: Model, division: Division, protocol: PartSettings, device: torch.device
) -> str:
    dataset = division.train.dataset
    return digest(
        [(part.digest, part.taxonomy.parents) for part in (division.train, division.val)],
        dataset.preprocessing,
        dataset.augmentation,
        dataset.texts if model.uses_names else None,
        parts_digest([protocol]) or _unique(),
        ranks.size(),
        device.type,
    )


def recipe_key_of(model: Model, data_key: str, steps_code: str) -> str:
    return digest(settings_digest(model.settings) or _unique(), data_key, steps_code)


def tasks_key_of(model: Model, tasks: Tasks, protocol: PartSettings, seed: int) -> str:
    dataset = tasks.query.dataset
    shape: dict[str, Any] = {"ways": tasks.ways, "shots": tasks.shots, "queries": tasks.queries}
    images = (
        dataset.name,
        dataset.digest,
        dataset.preprocessing,
        dataset.reading.remarks(),
        dataset.texts if model.uses_names else None,
        tasks.support.digest,
        tasks.query.digest,
    )
    return digest(images, parts_digest([protocol]) or _unique(), shape, tasks.count, seed)


def _unique() -> str:
    """For a part that cannot be identified, so that nothing of it is taken for stored."""
    return os.urandom(16).hex()
