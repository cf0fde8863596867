"""What must be known of whole tensors before their chunks can be coded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base import dtypes, threads
from trajstore._base.types import checksum
from trajstore._formats.codec import native
from trajstore._formats.codec.kinds import BOUNDED, E4, LOSSLESS, MODELLED, kind_of
from trajstore._formats.codec.reference import bounded

# As in module.c.
_SURVEY = np.dtype([("digest", "<u8"), ("is_repetitive", "<u8"), ("moments", "<f8", 8)])


class Survey(NamedTuple):
    """The survey's results, as arrays with one element for each tensor."""

    digests: np.ndarray
    codecs: np.ndarray  # the one that suits it
    allowed: np.ndarray  # how far each element may move


def survey(names: Sequence[str], data: Sequence[np.ndarray], tolerances: np.ndarray) -> Survey:
    """Work out each tensor's digest, the codec that suits it, and its allowed error.

    The arguments give each tensor's dtype name, its flat bytes, and its tolerance or 0.
    """
    allowed, is_tolerant = np.zeros(len(data)), [False] * len(data)
    tolerant = [
        i for i in tolerances.nonzero()[0].tolist() if bounded.is_eligible(names[i], data[i])
    ]
    if not native.kernel:
        for i in tolerant:
            allowed[i] = _by_numpy(names[i], data[i], tolerances[i])
        return Survey(np.array(digests(data), "u8"), np.where(allowed, BOUNDED, LOSSLESS), allowed)
    for i in tolerant:
        is_tolerant[i] = True
    kinds = list(map(kind_of, names))
    rows = _in_kernel(list(zip([kind or E4 for kind in kinds], data, is_tolerant, strict=True)))
    for i, (count, mean, std, low, high, *_) in zip(
        tolerant, rows["moments"][tolerant].tolist(), strict=True
    ):
        if count:
            allowed[i] = bounded.bound_for(tolerances[i] * math.hypot(mean, std), low, high)
        else:
            allowed[i] = _by_numpy(names[i], data[i], tolerances[i])
    # Codec 5 stores low bits plainly, even where only a few patterns of them occur.
    suits = np.array([kind is not None for kind in kinds], bool) & (rows["is_repetitive"] == 0)
    return Survey(rows["digest"], np.where(suits | (allowed > 0), MODELLED, LOSSLESS), allowed)


def _in_kernel(asked: list[tuple[int, np.ndarray, bool]]) -> np.ndarray:
    assert native.kernel
    return np.frombuffer(native.kernel.survey(asked, threads.thread_count()), _SURVEY)


def _by_numpy(dtype: str, data: np.ndarray, tolerance: float) -> float:
    return bounded.allowed_error(data.view(dtypes.resolve(dtype)), float(tolerance))


def digests(arrays: Sequence[np.ndarray]) -> list[int]:
    if not native.kernel:
        return [checksum(data) for data in arrays]
    return _in_kernel([(E4, data, False) for data in arrays])["digest"].tolist() if arrays else []
