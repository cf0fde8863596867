"""Guessing a chunk of floats from its two previous values, to the same bits on every machine."""

import numpy as np

# Below this a guess could have passed through denormals, which TensorFlow's threads flush to zero.
_SMALLEST = {4: 2.0**-80, 8: 2.0**-900}
_SAMPLE = 4096


def fit_factor(
    values: np.ndarray, last: np.ndarray, before: np.ndarray, *, exact: bool = True
) -> float:
    """How much of the last step this step repeats (least squares on a sample); 0 if hardly any."""
    every = slice(None, None, values.size // _SAMPLE | 1)
    sample = values[every]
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
    """`last + factor * (last - before)` where that is an ordinary number, else `last`."""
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
    """Positions of the tiny, infinite and NaN values, or None if there are none."""
    words = f"u{values.itemsize}"
    low, high = np.array([_SMALLEST[values.itemsize], np.inf], values.dtype).view(words).tolist()
    # Doubling drops the sign; what is below `low` then wraps around to the top.
    magnitude = values.view(words) * np.dtype(words).type(2)
    magnitude -= magnitude.dtype.type(2 * low)
    limit = magnitude.dtype.type(2 * (high - low))
    return None if magnitude.max() < limit else (magnitude >= limit).nonzero()[0]
