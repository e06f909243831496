"""Runs a search's trials, here or on Ray, and stores each as soon as it has finished."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import ValidationError

from fsz import progress
from fsz.errors import FszError
from fsz.runtime import ranks
from fsz.runtime.cluster import Workers
from fsz.runtime.files import write_whole
from fsz.search.proposals import Choice, Proposals
from fsz.search.trials import Trial, Trials
from fsz.settings.request import RunOptions

_of_this_worker: dict[str, Trials] = {}
"""In a Ray worker: the running search's, by its token."""


class Search:
    def __init__(
        self, cells: Sequence[RunOptions], metric: str, folder: Path, workers: Workers
    ) -> None:
        self.cells, self.metric, self.folder, self.workers = cells, metric, folder, workers
        self.here, self.token = Trials(cells, metric, folder), uuid.uuid4().hex
        self.finished: dict[str, Trial] = ranks.from_first(self._stored)

    def run(self, proposals: Proposals, at_once: int) -> list[Trial]:
        """Rounds have `at_once` trials with or without Ray, so both try the same settings."""
        trials: list[Trial] = []
        with progress.track("Searching", proposals.count) as advance:
            while choices := proposals.next_ones(at_once):
                ended = {}
                for place, trial in self._round(choices):
                    ended[place] = trial
                    self._store(trial)
                    best = max(each.score or 0 for each in (*trials, *ended.values()))
                    advance(1, f"best {best:.2f}%")
                for place, choice in enumerate(choices):
                    proposals.tell(choice, ended[place].score)
                    trials.append(ended[place])
        return trials

    def _round(self, choices: list[Choice]) -> Iterator[tuple[int, Trial]]:
        if not self.workers.ray:
            for place, choice in enumerate(choices):
                yield place, self.here.score(choice, self.finished)
            return
        work = partial(_score, self.token, self.cells, self.metric, self.finished)
        for place, answer in self.workers.on_ray(work, choices):
            if isinstance(answer, FszError):
                raise answer
            yield place, answer

    def _stored(self) -> dict[str, Trial]:
        found = {}
        for path in self.folder.glob("*.json"):
            with suppress(OSError, ValidationError):  # a damaged one runs again
                found[path.stem] = Trial.model_validate_json(path.read_bytes())
        return found

    def _store(self, trial: Trial) -> None:
        """Not a failure, whose cause may have gone by the next start."""
        if trial.error or trial.key in self.finished:
            return
        self.finished[trial.key] = trial
        ranks.from_first(partial(self._write, trial))

    def _write(self, trial: Trial) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        write_whole(self.folder / f"{trial.key}.json", trial.model_dump_json(indent=1))


def _score(
    token: str, cells: Sequence[RunOptions], metric: str, finished: dict[str, Trial], choice: Choice
) -> Trial | FszError:
    try:
        if token not in _of_this_worker:
            _of_this_worker.clear()
            _of_this_worker[token] = Trials(cells, metric, logs=None)
        return _of_this_worker[token].score(choice, finished)
    except FszError as error:
        return error
