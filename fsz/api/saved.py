"""A classifier on disk: a checkpoint, and beside it the features of what it was shown.

Both are safetensors files with a JSON header, so loading runs no code. Adding images rewrites only
the second.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from fsz import progress
from fsz.data.features import Rescaling
from fsz.data.pixels.preprocessing import Preprocessing
from fsz.data.taxonomy import reconciled, with_ancestors
from fsz.errors import InputError, listed
from fsz.evaluate.calibration import Calibration
from fsz.evaluate.taught import Shown, Taught
from fsz.model.checkpoint import Checkpoint
from fsz.model.model import Model
from fsz.results.result import FORMAT_VERSION
from fsz.results.store import MODEL, RESULT, SUPPORT, holds_a_classifier, require_known_format
from fsz.runtime.files import digest, write_error
from fsz.runtime.provenance import dependencies
from fsz.runtime.tensors import (
    DamagedFileError,
    below,
    checksum_of,
    load_cached,
    load_tensors,
    prefixed,
    stated_checksum,
    stream_tensors,
)
from fsz.settings.records import Options

Label = bool | int | float | str


class Inputs(BaseModel):
    """How a classifier reads images."""

    preprocessing: Preprocessing | Rescaling
    options: Options
    """Those of `--set dataset.OPTION` that apply to any image."""
    grey: bool
    """The support set has no colours."""


class _Header(BaseModel):
    format_version: int = FORMAT_VERSION
    model_checksum: str
    inputs: Inputs
    labels: list[Label]
    parents: list[str | None]
    above: dict[str, tuple[str, ...]] = {}
    """The ancestors of each parent that has some."""
    paths: list[str]
    texts: list[tuple[Label, str]]
    phrases: list[str]
    """What each row of the tensor `shown/names` says."""
    prompts: list[str]
    calibration: Calibration
    prepared_by: str
    """The code and the options that gave the head's weights and the calibration."""


def require_place(directory: str | Path) -> Path:
    """Refuses at once a directory in which saving would fail, or replace what fsz did not save."""
    place = Path(directory).expanduser()
    if (place / RESULT).exists():
        raise InputError(f"'{directory}' holds a run. Choose another --out.")
    files = [place / name for name in (MODEL, SUPPORT)]
    if foreign := [file.name for file in files if file.exists() and not stated_checksum(file)]:
        raise InputError(
            f"'{directory}' has a {listed(foreign)} that fsz did not write, or that is damaged. "
            "Choose another --out, or remove that."
        )
    try:
        place.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{write_error(place, error)} Choose another --out.") from None
    return place


def require_savable(model: Model) -> None:
    if not model.judges_alone:
        reason = "is transductive" if model.transductive else "adapts its backbone to the photos"
        raise InputError(
            f"{model.method} {reason}, so it has no classifier to save or to calibrate. Choose "
            f"another --method, or use `fsz predict --method {model.method} --support DIR`."
        )


def save(taught: Taught, inputs: Inputs, directory: str | Path) -> None:
    require_savable(taught.model)
    shown, task = taught.shown, taught.support.task
    if strange := [label for label in taught.labels if not isinstance(label, Label)]:
        raise InputError(f"Only labels of text or numbers can be saved, and not {strange[0]!r}.")
    place, contents = require_place(directory), taught.checkpoint.up_to_date().contents()
    usual = reconciled(shown.parents)
    header = _Header(
        model_checksum=checksum_of(*contents),
        inputs=inputs,
        labels=shown.labels,
        parents=[usual[parent].coarse for parent in shown.parents],
        above=taught.taxonomy.above,
        paths=shown.paths,
        texts=list(taught.texts.items()),
        phrases=list(taught.names),
        prompts=list(taught.model.head.name_prompts),
        calibration=taught.calibration,
        prepared_by=_preparation(taught.model),
    )
    tensors = {
        "features": shown.inputs,
        "contents": torch.from_numpy(shown.contents.view(np.int64)),
        "photos": torch.from_numpy(shown.photos.view(np.int64)),
        "names": torch.stack(list(taught.names.values())) if taught.names else torch.zeros(0),
    }
    if stated_checksum(place / MODEL) != header.model_checksum or not load_cached(place / MODEL):
        stream_tensors(place / MODEL, *contents)
    weights = task.weights if task else {}
    stream_tensors(
        place / SUPPORT, prefixed(shown=tensors, head=weights), header.model_dump(mode="json")
    )


def require_saved(directory: str | Path) -> Path:
    if not holds_a_classifier(directory):
        is_run = (Path(directory).expanduser() / RESULT).exists()
        advice = "It is a run: pass it as --checkpoint." if is_run else "Make one with `fsz fit`."
        raise InputError(f"There is no saved classifier in '{directory}'. {advice}")
    return Path(directory).expanduser()


def load(place: Path, checkpoint: Checkpoint, device: torch.device) -> tuple[Taught, Inputs]:
    tensors, header = _read(place / SUPPORT)
    if header.model_checksum != stated_checksum(place / MODEL):
        raise InputError(
            f"The two files in '{place}' are of different models. Run `fsz fit` again."
        )
    stored, model = below(tensors, "shown"), checkpoint.model
    same_backbone = model.settings.stored().backbone == checkpoint.history.settings.backbone
    if not same_backbone or stored["features"].shape[1:] != model.feature_shape:
        raise InputError(
            "These options need other features than the saved ones. Leave them out, or run `fsz "
            "fit` on the photos."
        )
    shown = Shown(
        inputs=stored["features"].to(device),
        labels=header.labels,
        parents=with_ancestors(header.parents, header.above),
        paths=header.paths,
        contents=stored["contents"].numpy().view(np.uint64),
        photos=stored["photos"].numpy().view(np.uint64),
    )
    names = dict(zip(header.phrases, stored["names"].to(device), strict=True))
    if header.prompts != list(model.head.name_prompts):
        names = {}
    if header.prepared_by != _preparation(model):
        progress.say(
            "Other code or options saved this classifier, so it is fitted "
            f"again to the saved features. `fsz fit --model {place}` would keep that."
        )
        return Taught(checkpoint, shown, dict(header.texts), names), header.inputs
    weights = {name: weight.to(device) for name, weight in below(tensors, "head").items()}
    taught = Taught(checkpoint, shown, dict(header.texts), names, weights)
    taught.calibration = header.calibration
    return taught, header.inputs


def _read(path: Path) -> tuple[dict[str, Tensor], _Header]:
    try:
        tensors, header = load_tensors(path)
        require_known_format(isinstance(header, dict) and header.get("format_version"), path)
        return tensors, _Header(**header)
    except DamagedFileError as error:
        raise InputError(f"{error} Restore it, or run `fsz fit` again.") from None
    except ValidationError:
        raise InputError(f"'{path}' is no saved classifier. Make one with `fsz fit`.") from None


def _preparation(model: Model) -> str:
    """Without libraries' versions, which differ between the machines that share a classifier."""
    parts: dict[str, Any] = model.settings.parts()
    del parts["backbone"]
    classes = (part.target for part in parts.values() if isinstance(part.target, type))
    code = sorted({file for target in classes for file in dependencies(target)[0].values()})
    return digest(code, {key: part.model_dump(mode="json") for key, part in parts.items()})
