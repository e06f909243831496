"""A fitted classifier on labelled test photos."""

import copy
from dataclasses import replace
from itertools import chain, compress
from typing import Any

import numpy as np
import torch

from fsz.api.predictor import Predictor
from fsz.data.examples import Examples
from fsz.data.photos import versions_among
from fsz.data.reading.names import looks
from fsz.data.store import ImageStore
from fsz.errors import InputError, listed
from fsz.evaluate.assessing import Answers, percent
from fsz.evaluate.bank import bank_for
from fsz.evaluate.novelty import is_unknown
from fsz.evaluate.taught import Taught
from fsz.model.checkpoint import Checkpoint
from fsz.results.statistics import wilson_interval

_PHOTOS_PER_BLOCK = 2048


def without_known_photos(
    tested: Examples, checkpoint: Checkpoint, support: Examples | None, earlier: Taught | None
) -> Examples:
    """A copy or another version of a photo that it learnt from would be answered from memory."""
    sets = [each for each in (support, earlier and earlier.shown) if each]
    seen = np.concatenate([checkpoint.train_images, *(each.contents for each in sets)])
    known = np.isin(tested.contents, seen) | np.isin(tested.photos, seen)
    if support and isinstance(tested.store, ImageStore):
        both = (support, tested)
        pictures = chain.from_iterable(each.pictures() for each in both)
        labels = [str(label) for each in both for label in each.labels]
        for first, second in versions_among(pictures, labels):
            if first < len(support.rows) <= second:
                known[second - len(support.rows)] = True
    if known.all():
        raise InputError("Every test photo is one that the classifier learns from. Test on others.")
    reading = copy.deepcopy(tested.reading)
    reading.leave_out("photos that the classifier learnt from", list(compress(tested.paths, known)))
    labels, parents = list(compress(tested.labels, ~known)), list(compress(tested.parents, ~known))
    return replace(
        tested, rows=tested.rows[~known], labels=labels, parents=parents, reading=reading
    )


def figures_on(classifier: Predictor, tested: Examples) -> tuple[Answers, dict[str, Any]]:
    """The answers for the classes that it knows, and the test's fields of an `Assessment`."""
    ways = _ways_of(tested.labels, classifier.classes_.tolist())
    known = ways >= 0
    if others := sorted({str(label) for label in compress(tested.labels, ~known)}):
        tested.reading.notes.append(
            f"The classifier lacks these classes, which count in no accuracy: {listed(others, 4)}."
        )
    model, device = classifier.model_, classifier.device_
    bank = bank_for(model, tested.store, tested.rows, device, cached=tested.on_disk)
    bank.fetch(np.arange(len(ways)))
    parts, strange = [], np.zeros(len(ways), bool)
    for start in range(0, len(ways), size := min(_PHOTOS_PER_BLOCK, classifier.block_size)):
        block = np.arange(start, min(len(ways), start + size))
        features, scored = bank.gather(block), block[known[block]]
        kept = torch.from_numpy(known[block])
        if strangeness := classifier.strangeness_of(features):
            strange[block] = is_unknown(strangeness.novelty).numpy()
            strangeness = strangeness.where(kept)
        logits = classifier.logits_of(features)[kept]
        parts.append(Answers.of(logits, ways[scored], classifier.taught_.taxonomy, strangeness))
    answers = Answers.joined(parts)
    figures: dict[str, Any] = {"test_photos": len(answers.true), "other_photos": int(sum(~known))}
    if (accuracy := percent(answers.right)) is not None:
        figures["accuracy"], figures["calibration_error"] = accuracy, answers.calibration_error
        figures["ci95"] = wilson_interval(accuracy, len(np.unique(tested.photos[known])))
    if classifier.taught_.calibration.limits:
        figures["called_unknown"] = percent(strange[known])
        figures["others_called_unknown"] = percent(strange[~known])
    return answers, figures


def _ways_of(labels: list[Any], classes: list[Any]) -> np.ndarray:
    """By the name, or else by one that differs only in letter case or spacing. -1 for others."""
    exact = {str(name): way for way, name in enumerate(classes)}
    alike = {looks(name): way for name, way in exact.items()}
    names = map(str, labels)
    return np.array([exact.get(name, alike.get(looks(name), -1)) for name in names], np.int64)
