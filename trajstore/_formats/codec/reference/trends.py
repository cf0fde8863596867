"""Which way each element moved in the step before, as codec 5 uses it and trend.h finds it."""

from typing import NamedTuple

import numpy as np

_MAGNITUDE = 0x7FFF
TREND_SHARE = 8  # a packed trend takes this many times less than its floats


class Trend(NamedTuple):
    has_moved: np.ndarray
    is_down: np.ndarray


def of_words(last: np.ndarray, before: np.ndarray) -> Trend:
    """Return the trend of an exact chunk, which is that of the magnitudes."""
    now, earlier = (one * one.dtype.type(2) for one in (last, before))  # without their signs
    return Trend(now != earlier, now < earlier)


def of_values(last: np.ndarray, before: np.ndarray, step: float) -> Trend:
    """Return the trend of a bounded chunk, from its bases as float32."""
    move = last - before
    return Trend(np.abs(move) > np.float32(step / 2), move < np.float32(-step / 4096))


def pack(last: np.ndarray, before: np.ndarray) -> np.ndarray:
    """Keep two bits for each float of two bytes. The arrays are flat bytes."""
    now, earlier = (one.view("u2") & _MAGNITUDE for one in (last, before))
    bits = np.stack([now < earlier, now > earlier], 1)
    return np.packbits(bits.reshape(-1), bitorder="little")


def unpack(trend: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Make up a frame before `last` that gives this trend."""
    bits = np.unpackbits(trend, count=last.size, bitorder="little")
    before: np.ndarray = last.view("u2") + bits[::2] - bits[1::2]
    return before.view(np.uint8)
