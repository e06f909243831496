"""Brings images of more than 8 bits, of floats or of many bands down to 8, on one scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsz.data.pixels.preprocessing import Levels, Preprocessing
from fsz.errors import InputError

_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_NO_DATA = (-9999, -32767, -32768)
_TAIL = 0.5
"""The percentage of an image's values at each end that may be hot or dead pixels."""
_MOST_VALUES = 1 << 16


class Span(NamedTuple):
    """The values of one deep image."""

    least: float
    low: float
    high: float
    most: float
    white: float
    """The least of the usual white points that holds them."""
    plain: bool
    """It is an ordinary picture in a wider type, such as a tensor of floats in 0..1."""


def to_8_bits(values: np.ndarray, how: Preprocessing, from_file: bool) -> tuple[np.ndarray, Span]:
    """`[H, W, C]` of any type to uint8 grey or RGB. What holds no data becomes black."""
    whole = values.dtype.kind in "iu"
    wide_type = values.dtype.itemsize > 2 or not whole
    values = _three_bands(values, how.bands)
    span = _span(values, whole, plain=wide_type and not from_file)
    black, white = min(0, span.least), span.white
    if isinstance(how.levels, tuple):
        # An array in 0..1 beside images that reach into the thousands is already scaled.
        already_scaled = span.plain and span.white == 1 and how.levels[1] > 255
        black, white = (black, white) if already_scaled else how.levels
    scaled = (values - black) * (255 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8), span


def _three_bands(values: np.ndarray, bands: tuple[int, ...]) -> np.ndarray:
    """As float32, with NaN for no data."""
    count = values.shape[2]
    if bands and count > 1:
        if max(bands) > count:
            raise InputError(f"it has {count} bands, and dataset.bands names band {max(bands)}")
        values = values[..., np.array(bands) - 1]
    with np.errstate(over="ignore"):
        values = values.astype(np.float32)
    values[np.isin(values, _NO_DATA) | ~(abs(values) < 1e30)] = np.nan
    if values.shape[2] == 2:
        return np.dstack([values, values.mean(2)])
    if values.shape[2] > 3:
        return np.dstack([group.mean(2) for group in np.array_split(values, 3, axis=2)])
    return values


def _span(values: np.ndarray, whole: bool, plain: bool) -> Span:
    known = values[~np.isnan(values)]
    if not known.size:
        raise InputError("it holds no numbers, only NaN")
    least, most = float(known.min()), float(known.max())
    sample = known[:: 1 + known.size // _MOST_VALUES]
    low, high = np.percentile(sample, (_TAIL, 100 - _TAIL), method="nearest").tolist()
    white = next((white for white in _WHITES[whole:] if most <= white * 1.001), most)
    return Span(least, low, high, most, white, plain and least > -1e-3 and white <= 255)


def shared_levels(spans: Sequence[Span]) -> Levels | None:
    """One scale for all the deep images of a dataset. None if they are all plain, and alike."""
    if all(span.plain for span in spans) and len({s.white for s in spans if s.most}) <= 1:
        return None
    least, lows, highs, most = np.array([span[:4] for span in spans]).T
    # One image in a hundred may be an outlier as a whole.
    black = float(np.quantile(lows, 0.01, method="lower"))
    white = float(np.quantile(highs, 0.99, method="higher"))
    margin = (white - black) / 4 or np.inf
    black = max(float(least.min()), black - margin)
    white = min(float(most.max()), white + margin)
    # Data that fills most of a usual range keeps that range, as its 8-bit copy would.
    for usual in _WHITES:
        if black >= 0 and white <= usual < 2 * (white - black):
            return 0.0, float(usual)
    return black, white if white > black else black + 1
