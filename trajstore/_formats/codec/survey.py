"""What must be known of whole tensors before their chunks can be coded."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from trajstore._base import dtypes, moments, threads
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


def survey_in_pieces(dtype: str, pieces: Iterator[np.ndarray], tolerance: float) -> Survey:
    """Survey one tensor that comes as flat arrays. Its first piece decides the codec."""
    first, digest = next(pieces), xxhash.xxh3_64()
    codec, allowed = survey([dtype], [first.view(np.uint8)], np.zeros(1)).codecs[0], 0.0

    def digested() -> Iterator[np.ndarray]:
        for piece in itertools.chain([first], pieces):
            digest.update(piece.view(np.uint8).data)
            yield piece

    if tolerance and bounded.is_eligible(dtype, first.view(np.uint8)):
        allowed = bounded.allowed_error(digested(), tolerance)
    else:
        collections.deque(digested(), 0)
    if allowed:
        codec = MODELLED if native.kernel else BOUNDED
    return Survey(np.array([digest.intdigest()], "u8"), np.array([codec]), np.array([allowed]))


def measure(dtype: str, values: np.ndarray) -> moments.Piece:
    """Return the statistics of a flat array of numbers."""
    if native.kernel and (kind := kind_of(dtype)) is not None and values.size:
        count, *figures = _in_kernel([(kind, values.view(np.uint8), True)])["moments"][0].tolist()
        if count:
            return int(count), moments.Moments(*figures)._replace(update=moments.UNKNOWN)
    pieces = moments.pieces(values, None)
    return sum(count for count, _ in pieces), moments.merge(pieces)


def _in_kernel(asked: list[tuple[int, np.ndarray, bool]]) -> np.ndarray:
    assert native.kernel
    return np.frombuffer(native.kernel.survey(asked, threads.thread_count()), _SURVEY)


def _by_numpy(dtype: str, data: np.ndarray, tolerance: float) -> float:
    return bounded.allowed_error([data.view(dtypes.resolve(dtype))], float(tolerance))


def digests(arrays: Sequence[np.ndarray]) -> list[int]:
    if not native.kernel:
        return [checksum(data) for data in arrays]
    return _in_kernel([(E4, data, False) for data in arrays])["digest"].tolist() if arrays else []
