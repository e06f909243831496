"""A support set as a table of examples, whose size follows their number."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from fsz.model.limits import require_table

_NUMBERS_PER_PART = 1 << 20


@dataclass(frozen=True)
class Shots:
    """N counts any padding too, whose rows may hold any numbers.

    Sums over many shots go a part at a time, so they take a function of the part.
    """

    features: Tensor  # [E, N, D]
    ways: Tensor  # [E, N]
    real: Tensor  # [E, N, 1], 0 for padding and 1 otherwise
    classes: int

    @classmethod
    def of_padded(cls, support: Tensor, mask: Tensor) -> Self:
        episodes, classes, shots = mask.shape
        real = mask.flatten(1).unsqueeze(2).to(support.dtype)
        ways = torch.arange(classes * shots, device=mask.device) // max(1, shots)
        return cls(support.flatten(1, 2) * real, ways.expand(episodes, -1), real, classes)

    def __len__(self) -> int:
        return self.ways.shape[1]

    def __getitem__(self, rows: slice) -> Self:
        features, ways, real = (each[:, rows] for each in (self.features, self.ways, self.real))
        return replace(self, features=features, ways=ways, real=real)

    @cached_property
    def labels(self) -> Tensor:
        """One-hot, `[E, N, W]`. Many shots of many classes are refused."""
        require_table(len(self), self.classes)
        return (
            self.ways.unsqueeze(2) == torch.arange(self.classes, device=self.ways.device)
        ) * self.real

    @cached_property
    def counts(self) -> Tensor:
        """Each class's shots, `[E, W, 1]`."""
        return self.class_sums(lambda part: part.real)

    def parts(self) -> Iterator[Self]:
        size = max(1, _NUMBERS_PER_PART // self.features.shape[2])
        return (self[start : start + size] for start in range(0, max(1, len(self)), size))

    def total(self, of: Callable[[Self], Tensor]) -> Tensor:
        """The sum of what `of` gives for each part."""
        parts = map(of, self.parts())
        return sum(parts, next(parts))

    def class_sums(self, of: Callable[[Self], Tensor] = lambda part: part.features) -> Tensor:
        """`of` gives `[E, N, K]`, and this `[E, W, K]`."""
        sums = None
        for part in self.parts():
            values = of(part) * part.real
            places = part.ways.unsqueeze(2).expand_as(values)
            if sums is None:
                zeros = values.new_zeros(len(values), self.classes, values.shape[2])
                sums = zeros.scatter_add(1, places, values)
            else:
                sums.scatter_add_(1, places, values)
        assert sums is not None
        return sums

    def class_means(self, of: Callable[[Self], Tensor] = lambda part: part.features) -> Tensor:
        return self.class_sums(of) / self.counts

    def own(self, by_class: Tensor) -> Tensor:
        """For each shot its class's row: `[E, W, K]` to `[E, N, K]`."""
        return by_class.gather(1, self.ways.unsqueeze(2).expand(-1, -1, by_class.shape[2]))

    def mean(self, of: Callable[[Self], Tensor] = lambda part: part.features) -> Tensor:
        """Over all real shots, `[E, 1, K]`."""
        return self.total(lambda part: part.real.mT @ of(part)) / self.real.sum(1, keepdim=True)

    def spread(self) -> Tensor:
        """The mean squared distance from their mean, `[E, 1, 1]`, or 1 if they are all alike."""
        centre = self.mean()
        spread = self.mean(lambda part: (part.features - centre).square().sum(2, keepdim=True))
        return spread.where(spread > 0, 1)

    def first(self, each: int, most: int) -> Self:
        """At most `most` rows, filled with the first `each` shots of the first classes."""
        padding = self.real.squeeze(2) == 0
        keys, order = (self.ways + self.classes * padding).sort(dim=1, stable=True)
        counts = self.counts.squeeze(2).long()
        starts = (counts.cumsum(1) - counts).gather(1, keys % self.classes)
        ranks = torch.arange(len(self), device=keys.device) - starts
        wanted = (keys < self.classes) & (ranks < each)
        places = (~wanted).to(torch.uint8).argsort(dim=1, stable=True)[:, :most]
        rows, real = order.gather(1, places), wanted.gather(1, places).unsqueeze(2)
        features = self.features.take_along_dim(rows.unsqueeze(2), 1) * real
        ways = self.ways.gather(1, rows) * real.squeeze(2)
        return type(self)(features, ways, real.to(features.dtype), min(self.classes, most))
