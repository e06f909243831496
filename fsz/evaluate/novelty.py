"""How unlike the support set an image is."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsz.model.model import Model
from fsz.model.operations import squared_distances

_LEAST = 1e-12
_LEAST_DISTANCE = 1e-6
"""Below it, float32 cannot tell a distance from none."""
_WEIGHT_OF_DISTANCE = 0.25
_STEEPNESS = 4
"""So that the distance alone decides the order only near its limit and beyond."""
_USUAL_SPREAD_OF_FAR, _USUAL_SPREAD_OF_DOUBT, _THEIR_WEIGHT = 0.25, 0.2, 3
"""Standard deviations, and the number of images that they count as."""
_SHARE_OF_USUAL_DISTANCE = 0.75


class Signs(NamedTuple):
    """For each image."""

    distance: Tensor
    """Squared, to the nearest support image."""
    familiarity: Tensor
    """The head's."""


class Strangeness(NamedTuple):
    """For each image."""

    novelty: Tensor
    far: Tensor
    """Whether it is unknown by its distance alone, and so of another kind than all classes."""

    def where(self, kept: Tensor) -> Self:
        return type(self)(self.novelty[kept], self.far[kept])


@dataclass(frozen=True)
class Limits:
    """Beyond either, an image is unknown."""

    far: float
    """For the log of its distance, which gives away images of other kinds."""
    doubtful: float
    """For that mixed with the head's familiarity, which also finds similar classes."""

    @classmethod
    def of_known(cls, signs: Signs, kept: float, shots: Tensor) -> Self:
        """From held-out images. They seem the stranger, the smaller the share `kept` in a fold.

        Photos of one sitting lie closer together than new ones will, so an image is not far until
        its nearest shot is nearly as far off as the positions `shots` are from each other.
        """
        far, doubtful = _measures(signs)
        own = _beyond(far, _USUAL_SPREAD_OF_FAR, 2.3 * kept)
        between_any_two = 2 * shots.var(0).sum()
        others = float(_log(_SHARE_OF_USUAL_DISTANCE * between_any_two))
        return cls(max(own, others), _beyond(doubtful, _USUAL_SPREAD_OF_DOUBT, 3.0 * kept))

    @classmethod
    def of_strangers(cls, signs: Signs) -> Self:
        """From images whose class was held out. An unknown one is stranger than most of them."""
        far, doubtful = _measures(signs)
        return cls(
            _beyond(far, _USUAL_SPREAD_OF_FAR, 1.1), _beyond(doubtful, _USUAL_SPREAD_OF_DOUBT, 2.0)
        )

    def novelty(self, signs: Signs) -> Tensor:
        """Higher is stranger, and above 1 is unknown."""
        far, doubtful = _measures(signs)
        return 1 + F.elu(torch.maximum(_STEEPNESS * (far - self.far), doubtful - self.doubtful))

    def strangeness(self, signs: Signs) -> Strangeness:
        return Strangeness(self.novelty(signs), _log(signs.distance) > self.far)


def is_unknown(novelty: Tensor) -> Tensor:
    return novelty > 1


def _measures(signs: Signs) -> tuple[Tensor, Tensor]:
    far = _log(signs.distance)
    return far, _WEIGHT_OF_DISTANCE * far - signs.familiarity


def _log(distances: Tensor) -> Tensor:
    return distances.clamp_min(_LEAST_DISTANCE).log()


def _beyond(values: Tensor, usual_spread: float, reach: float) -> float:
    """So many standard deviations above their mean."""
    squares = (values - values.mean()).square().sum() + _THEIR_WEIGHT * usual_spread**2
    return float(values.mean() + reach * (squares / (len(values) - 1 + _THEIR_WEIGHT)).sqrt())


def positions(model: Model, features: Tensor) -> Tensor:
    """Each vector's direction and the log of its length, which suit features of any scale."""
    vectors = model.backbone.pool(features) if features.ndim == 4 else features
    lengths = vectors.square().sum(1, keepdim=True).clamp_min(_LEAST).sqrt()
    return torch.cat([vectors / lengths, lengths.log()], 1)


def distances(queries: Tensor, shots: Tensor) -> Tensor:
    """Squared, between positions: `[Q, N]`."""
    return squared_distances(queries[None], shots[None])[0]
