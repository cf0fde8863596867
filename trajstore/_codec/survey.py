"""What must be known of whole tensors before their chunks can be coded."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base import dtypes, threads
from trajstore._base.types import checksum
from trajstore._codec import native
from trajstore._codec.kinds import BOUNDED, E4, LOSSLESS, MODELLED, kind_of
from trajstore._codec.reference import bounded

_SURVEY = struct.Struct("<QQ5d16x")


class Survey(NamedTuple):
    digest: int
    codec: int  # the one that suits it
    allowed: float  # how far each element may move


def survey(tensors: Sequence[tuple[str, np.ndarray, float]]) -> list[Survey]:
    """Each is a dtype, flat bytes, and a tolerance or 0."""
    if not native.kernel:
        return [_by_numpy(*one) for one in tensors]
    asked = [
        (kind_of(dtype) or E4, data, bool(tolerance) and bounded.is_eligible(dtype, data))
        for dtype, data, tolerance in tensors
    ]
    rows = _SURVEY.iter_unpack(native.kernel.survey(asked, threads.thread_count()))
    found = []
    for (dtype, data, tolerance), (_, _, is_eligible), row in zip(
        tensors, asked, rows, strict=True
    ):
        digest, is_repetitive, count, mean, std, low, high = row
        allowed = 0.0
        if count:
            allowed = bounded.bound_for(tolerance * math.hypot(mean, std), low, high)
        elif is_eligible:
            allowed = _by_numpy(dtype, data, tolerance).allowed
        # Codec 5 stores low bits plainly, even where only a few patterns of them occur.
        suits = allowed or (kind_of(dtype) is not None and not is_repetitive)
        found.append(Survey(digest, MODELLED if suits else LOSSLESS, allowed))
    return found


def _by_numpy(dtype: str, data: np.ndarray, tolerance: float) -> Survey:
    allowed = 0.0
    if tolerance and bounded.is_eligible(dtype, data):
        allowed = bounded.allowed_error(data.view(dtypes.resolve(dtype)), tolerance)
    return Survey(checksum(data), BOUNDED if allowed else LOSSLESS, allowed)


def digests(arrays: Sequence[np.ndarray]) -> list[int]:
    if not native.kernel:
        return [checksum(data) for data in arrays]
    rows = native.kernel.survey([(E4, data, False) for data in arrays], threads.thread_count())
    return [row[0] for row in _SURVEY.iter_unpack(rows)]
