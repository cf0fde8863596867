"""Guessing a chunk of floats from its two previous values, to the same bits on every machine."""

from typing import Any

import numpy as np

# Below this a guess could have passed through denormals, which TensorFlow's threads flush to zero.
_SMALLEST = {4: 2.0**-80, 8: 2.0**-900}
_SAMPLE = 2048


def fit_factor(
    values: np.ndarray, last: np.ndarray, before: np.ndarray, *, exact: bool = True
) -> float:
    """Return how much of the last step this step repeats, or 0 if hardly any.

    The factor is fitted by least squares on a sample.
    """
    every = slice(None, None, values.size // _SAMPLE | 1)
    sample = values[every].copy()
    # Floats widened from a shorter type have empty low bits, which a guess would fill with noise.
    if exact and 2 * np.count_nonzero(
        sample.view(f"u{values.itemsize}").astype(np.uint8)
    ) < np.count_nonzero(sample):
        return 0.0
    with np.errstate(all="ignore"):
        middle = last[every].astype(np.float64)
        step, last_step = sample - middle, middle - before[every]
        if not np.isfinite(agreement := step @ last_step):
            finite = np.isfinite(step * last_step)
            step, last_step = step[finite], last_step[finite]
            agreement = step @ last_step
        factor = float(np.float32(agreement / (last_step @ last_step)))
    return factor if 1 / 16 <= abs(factor) <= 4 else 0.0


def extrapolate(last: np.ndarray, before: np.ndarray, factor: float) -> np.ndarray:
    """Return `last + factor * (last - before)` where that is an ordinary number, else `last`."""
    with np.errstate(all="ignore"):
        guess = last - before
        guess *= last.dtype.type(factor)
        guess += last
    odd = irregular(guess)
    if odd is not None:
        words = f"u{last.itemsize}"
        guess.view(words)[odd] = last.view(words)[odd]
    return guess


def irregular(values: np.ndarray) -> np.ndarray | None:
    """Return the positions of the tiny, infinite and NaN values, or None if there are none."""
    words, two, low, limit = _LIMITS[values.itemsize]
    # Doubling drops the sign; what is below `low` then wraps around to the top.
    magnitude = values.view(words) * two
    magnitude -= low
    return None if np.maximum.reduce(magnitude) < limit else (magnitude >= limit).nonzero()[0]


def _limits(width: int) -> tuple[Any, ...]:
    words = np.dtype(f"u{width}")
    low, high = np.array([_SMALLEST[width], np.inf], f"f{width}").view(words).tolist()
    return words, *map(words.type, (2, 2 * low, 2 * (high - low)))


_LIMITS = {width: _limits(width) for width in _SMALLEST}
