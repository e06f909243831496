"""Which settings a search tries. They follow from the space and the earlier scores alone.

So a search that is started again proposes the same, and finds its finished trials stored.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from fsz.settings.space import Range, Space, Values

Choice = dict[str, Any]
"""A value for each searched option."""
_DIGITS = 3
_MOST_REPEATS = 200


class Proposals:
    def __init__(self, space: Space, trials: int, defaults: Choice | None) -> None:
        """A space of at most `trials` settings is tried whole. Otherwise `defaults` go first."""
        self.space = space
        self.distributions = {key: _distribution(values) for key, values in space.items()}
        size = math.prod(map(_size, space.values()))
        self.count = int(min(trials, size))
        self.waiting: Iterator[Choice] = iter([defaults] if defaults else [])
        if size <= trials:
            every = itertools.product(*map(_all_of, space.values()))
            self.waiting = (dict(zip(space, values, strict=True)) for values in every)
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.study = optuna.create_study(direction="maximize")
        self.sampler = optuna.samplers.TPESampler(seed=0)
        self.chance = optuna.samplers.RandomSampler(seed=0)
        self.proposed: set[str] = set()

    def next_ones(self, most: int) -> list[Choice]:
        """None that came before, and none at all once the search is over."""
        found: list[Choice] = []
        while len(found) < most and len(self.proposed) < self.count and (choice := self._new()):
            self.proposed.add(repr(choice))
            found.append(choice)
        return found

    def tell(self, choice: Choice, score: float | None) -> None:
        """A failure counts as the worst score, so that the search moves away from it."""
        places = {key: _place(self.space[key], value) for key, value in choice.items()}
        self.study.add_trial(
            optuna.trial.create_trial(
                params=places, distributions=self.distributions, value=score or 0.0
            )
        )

    def _new(self) -> Choice | None:
        if choice := next(self.waiting, None):
            return choice
        for attempt in range(_MOST_REPEATS):
            self.study.sampler = self.chance if attempt else self.sampler
            trial = self.study.ask(self.distributions)
            self.study.tell(trial, state=optuna.trial.TrialState.FAIL)  # `tell` adds it, rounded
            choice = {key: _value(values, trial.params[key]) for key, values in self.space.items()}
            if repr(choice) not in self.proposed:
                return choice
        return None


def _distribution(values: Values) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(range(len(values)))  # Optuna takes no lists as values
    if values.whole:
        return IntDistribution(int(values.low), int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _value(values: Values, drawn: Any) -> Any:
    """A number is rounded, so that the winner's row is as one would type it."""
    if not isinstance(values, Range):
        return values[drawn]
    if values.whole:
        return drawn
    size = drawn if values.log else values.high - values.low
    rounded = round(drawn, _DIGITS - 1 - math.floor(math.log10(size)))
    return float(min(max(rounded, values.low), values.high))


def _place(values: Values, value: Any) -> Any:
    return value if isinstance(values, Range) else list(map(repr, values)).index(repr(value))


def _size(values: Values) -> float:
    if not isinstance(values, Range):
        return len(values)
    return values.high - values.low + 1 if values.whole else math.inf


def _all_of(values: Values) -> list[Any] | range:
    return range(int(values.low), int(values.high) + 1) if isinstance(values, Range) else values
