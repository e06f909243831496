"""Scores one choice of values on validation data. No test image is embedded or asked."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from pydantic import BaseModel, Field

from fsz.data.protocol import ImpossibleTaskError
from fsz.errors import FszError, InputError
from fsz.evaluate.evaluation import evaluate
from fsz.evaluate.evaluator import Evaluator
from fsz.evaluate.kept_banks import KeptBanks
from fsz.plan.leaks import refuse_what_chose
from fsz.plan.plan import Plan
from fsz.plan.planning import make_plan
from fsz.plan.shared import Shared
from fsz.plugins.registry import Registry
from fsz.results.result import Tuned
from fsz.runtime.files import digest
from fsz.search.choices import with_choice
from fsz.search.proposals import Choice
from fsz.settings.request import RunOptions
from fsz.settings.tables import nested
from fsz.train.rehearsal import require_memory
from fsz.train.tracking import Tracking, tracker_classes
from fsz.train.training import steps_code, train


class Trial(BaseModel):
    key: str
    """Of the data, the options and the code, as a run's is."""
    settings: dict[str, Any]
    score: float | None = None
    """In percent: the mean over the search's datasets and shapes. None if it failed."""
    error: str | None = None
    data: Tuned | None = Field(default=None, exclude=True)
    """What it was scored on."""


class Trials:
    """Keeps the data, frozen backbones and features from one trial to the next."""

    def __init__(self, cells: Sequence[RunOptions], metric: str, logs: Path | None) -> None:
        """`cells` test the winner. Trackers write below `logs`."""
        self.cells, self.metric, self.logs = cells, metric, logs
        self.registry = Registry(cells[0].plugins or ())
        self.trackers = tracker_classes(cells[0].track, self.registry)
        self.shared, self.banks = Shared(), KeptBanks()
        self.validation: list[RunOptions] = []

    def score(self, choice: Choice, finished: Mapping[str, Trial]) -> Trial:
        """Raises only what would stop every trial."""
        if not self.validation:
            self.validation = self._validation_cells(choice)
        self.banks.next_trial()
        key = ""
        try:
            plans = [self._plan(with_choice(cell, choice)) for cell in self.validation]
            key = digest([plan.run_key for plan in plans], self.metric)
            if key in finished:
                score = finished[key].score
            else:
                score = fmean(self._figure(plan, key) for plan in plans)
        except Exception as error:  # a value may break a plugin, and the other values go on
            cause = str(error) if isinstance(error, FszError) else repr(error)
            return Trial(key=key, settings=choice, error=cause)
        return Trial(key=key, settings=choice, score=score, data=_data_of(plans))

    def _plan(self, options: RunOptions) -> Plan:
        return make_plan(options, self.registry, self.shared, steps_code())

    def _validation_cells(self, choice: Choice) -> list[RunOptions]:
        """Planning the winner's test first refuses one that would fail after all the trials."""
        tests = [self._plan(with_choice(cell, choice)) for cell in self.cells]
        found: dict[str, tuple[RunOptions, Plan]] = {}
        for cell, test in zip(self.cells, tests, strict=True):
            if self.metric != "accuracy" and not test.tasks.has_unknowns:
                raise InputError(f"--metric {self.metric} needs an open-set --protocol.")
            options = _on_validation_data(cell, test)
            try:
                plan = self._plan(with_choice(options, choice))
            except ImpossibleTaskError as error:
                raise InputError(
                    f"A search chooses on validation data, and never on the test's. {error.args[0]}"
                    " Give it more validation classes, with a column `split` in --classes, or ask "
                    "for smaller tasks."
                ) from None
            found.setdefault(plan.run_key, (options, plan))
        data = _data_of([plan for _, plan in found.values()])
        for test in tests:
            refuse_what_chose(data, test)
        return [options for options, _ in found.values()]

    def _figure(self, plan: Plan, key: str) -> float:
        require_memory(plan)
        with tempfile.TemporaryDirectory() as nowhere:
            folder = self.logs / f"{key[:8]}-{plan.run_key[:4]}" if self.logs else Path(nowhere)
            with Tracking(self.trackers, plan, folder) as tracking:
                checkpoint = train(plan, tracking.report, self.banks)
                evaluator = Evaluator(checkpoint.model, plan.device, self.banks)
                tracking.result = result = evaluate(plan, checkpoint, evaluator)
        return getattr(result, self.metric)


def _data_of(plans: list[Plan]) -> Tuned:
    def of_one(plan: Plan) -> Tuned:
        dataset, by_classes = plan.dataset, plan.protocol.holds_out == "classes"
        classes = {dataset.origin: plan.division.test.upright_names} if by_classes else {}
        return Tuned(tried=1, datasets={dataset.name: dataset.digest}, classes=classes)

    return Tuned.joined(list(map(of_one, plans)))


def _on_validation_data(cell: RunOptions, test: Plan) -> RunOptions:
    """Of the dataset that trains, and with no more ways than it has classes."""
    options = replace(cell, split="val")
    if cell.crosses_domains:
        reading = {"dataset": test.model.settings.train_dataset, "train_dataset": {}}
        options = replace(
            options.without_source(),
            dataset=cell.train_dataset,
            dataset_name=cell.train_dataset_name,
            classes=cell.train_classes,
            set=nested(cell.set or {}) | reading,
        )
    classes = len(test.division.val.classes)
    plain_episodes = test.protocol.holds_out == "classes" and not test.tasks.title
    if plain_episodes and 2 <= classes < test.tasks.ways:
        return replace(options, ways=classes)
    return options
