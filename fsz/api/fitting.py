"""`fsz fit`: read the photos, teach a classifier, save it, and assess it."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fsz import progress as bars
from fsz.api import saved
from fsz.api.classifier import Classifier
from fsz.api.teaching import Teacher
from fsz.api.trial import figures_on, without_known_photos
from fsz.data.assembly import TEST_PART
from fsz.data.examples import Examples
from fsz.errors import InputError, unknown
from fsz.evaluate.assessing import Answers, percent
from fsz.results.assessment import Assessment, Suspect
from fsz.results.statistics import wilson_interval
from fsz.runtime.outputs import Output
from fsz.settings.request import MODEL_OPTIONS


def fit(
    support: Any = None,
    out: str | Path | None = None,
    *,
    test: Any = None,
    model: str | Path | None = None,
    remove: Sequence[Any] = (),
    html: str | Path | None = None,
    overwrite: bool = False,
    progress: bool = False,
    **options: Any,
) -> Assessment:
    """Fit a classifier to `support`, and save it in `out`. `options` are those of `fsz fit`.

    `support` and `test` are anything that serves as a dataset. With a saved `model`, `support` adds
    to it, `remove` takes classes and photos from it, and it is saved where it was unless `out` is
    given. The result has the figures, and the `classifier`.
    """
    _refuse_contradictions(support, model, remove, options)
    only_tests = test is not None and support is None and not (remove or options.get("classes"))
    if out is None and not only_tests:
        out = model
    page = Output(html, [".html"], overwrite) if html else None
    if out is not None:
        saved.require_place(out)
    clock = _Clock()
    with bars.showing(progress):
        classifier = Classifier.load(model, **options) if model else Classifier(**options)
        if remove:
            classifier.remove(*remove)
        teacher, examples = _read(classifier, support, added=bool(model))
        saved.require_savable(teacher.checkpoint.model)
        earlier = classifier.taught_ if model else None
        if tested := _test_photos(teacher, support, examples, test):
            tested = without_known_photos(tested, teacher.checkpoint, examples, earlier)
        clock.lap("start")
        if examples or options.get("classes"):
            classifier.learn(teacher, examples, earlier=earlier)
        classifier.refuse_queries(2)
        found = _from_the_support(classifier)
        clock.lap("fit")
        if out is not None:
            classifier.save(out)
            found.model = classifier.directory_
            clock.lap("save")
        if tested:
            found = _with_test(found, classifier, tested)
            clock.lap("test")
        found.seconds = clock.laps
        if page:
            from fsz.report.fit_page import fit_page  # only a page needs Jinja

            page.write(fit_page(found, examples))
    return found


class _Clock:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        self.last = time.perf_counter()

    def lap(self, name: str) -> None:
        now = time.perf_counter()
        self.laps[name], self.last = now - self.last, now


def _refuse_contradictions(
    support: Any, model: Any, remove: Sequence[Any], options: dict[str, Any]
) -> None:
    if strange := options.keys() - set(MODEL_OPTIONS):
        raise unknown("option", min(strange), MODEL_OPTIONS)
    if support is None and not model:
        raise InputError("Name the photos to learn from, as in `fsz fit photos --out model`.")
    if remove and not model:
        raise InputError("--remove takes from a saved classifier. Name that with --model.")
    if isinstance(remove, str | Path):
        raise InputError("`remove` is a list of classes and photos. Put that one in a list.")
    if model and options.get("checkpoint"):
        raise InputError("--model and --checkpoint each name a model. Keep one.")


def _read(classifier: Classifier, support: Any, added: bool) -> tuple[Teacher, Examples | None]:
    if not added:
        return Teacher.first(classifier.options(), support, None, None)
    if support is None:
        return classifier.teacher_, None
    return classifier.teacher_.further(support, None, None)


def _test_photos(
    teacher: Teacher, support: Any, examples: Examples | None, test: Any
) -> Examples | None:
    """They are read before anything is embedded, so that a fault in them shows at once."""
    if test is None and examples and TEST_PART in examples.reading.left_out:
        del examples.reading.left_out[TEST_PART]
        test = support
    return None if test is None else teacher.further(test, None, None, "test")[1]


def _from_the_support(classifier: Classifier) -> Assessment:
    taught = classifier.taught_
    model, shown, held = taught.model, taught.shown, taught.held_out
    found = Assessment(
        method=model.method,
        backbone=model.settings.backbone.name,
        classes=len(taught.classes),
        photos=len(shown),
        class_names=model.uses_names,
        notes=classifier.notes_,
        left_out=classifier.left_out_,
        classifier=classifier,
    )
    if held is None:
        return found
    logits, ways = held.logits * taught.calibration.scale, taught.support.ways[held.rows]
    answers = Answers.of(logits, ways, taught.taxonomy)
    found.estimate = estimate = percent(answers.right) or 0.0
    found.estimate_photos = len(np.unique(shown.photos[held.rows]))
    found.estimate_ci95 = wilson_interval(estimate, found.estimate_photos)
    names = list(map(str, taught.classes))
    found.suspects = [
        Suspect(
            path=shown.paths[held.rows[place]],
            label=names[answers.true[place]],
            predicted=names[answers.predicted[place]],
            probability=answers.probability[place],
        )
        for place in answers.suspects()
    ]
    return _with_details(found, answers, "support")


def _with_test(found: Assessment, classifier: Classifier, tested: Examples) -> Assessment:
    answers, figures = figures_on(classifier, tested)
    reading = tested.reading
    notes = [f"Test: {remark}" for remark in reading.remarks()]
    for note in notes:
        bars.say(note)
    left_out = {f"test: {reason}": names for reason, names in reading.left_out.items()}
    changes = figures | {"notes": found.notes + notes, "left_out": found.left_out | left_out}
    found = found.model_copy(update=changes)
    return _with_details(found, answers, "test") if len(answers.true) else found


def _with_details(found: Assessment, answers: Answers, source: str) -> Assessment:
    taught = found.classifier.taught_
    names = list(map(str, taught.classes))
    details = {
        "details_from": source,
        "per_class": answers.per_class(names, taught.support.ways),
        "confusions": answers.confusions(names),
        "coverage": answers.coverage(),
        "levels": answers.levels(taught.taxonomy),
        "fallbacks": answers.fallbacks(taught.taxonomy),
    }
    return found.model_copy(update=details)
