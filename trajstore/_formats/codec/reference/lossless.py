"""Exact coding: the bits of each element minus the bits of a guess, as byte planes."""

import functools
import struct
from collections.abc import Sequence

import numpy as np

from trajstore._base import dtypes
from trajstore._formats.codec.reference import prediction
from trajstore._formats.codec.reference.streams import Reader, StreamWriter

_PLAIN, _ROTATED, _FROM_ONE, _FROM_TWO = range(4)
_FACTOR = struct.Struct("<f")
_PREDICTED = {"float32": "f4", "complex64": "f4", "float64": "f8", "complex128": "f8"}
# Their eight exponent bits straddle two bytes until the sign is rotated out of the way.
_ROTATE = ("float32", "complex64", "bfloat16")
# A delta above this share of the raw size may be worse than none.
_POOR = 0.8


def encode(data: np.ndarray, dtype: str, bases: Sequence[np.ndarray]) -> tuple[bytes, int]:
    """Code one chunk against `bases` (newest first). Return it, and how many bases it needs."""
    words = data.view(_word(dtype))
    if not bases:
        return _encode_alone(words, dtype), 0
    factor = 0.0
    if len(bases) == 2 and dtype in _PREDICTED:
        values, last, before = (part.view(_PREDICTED[dtype]) for part in (data, *bases))
        factor = prediction.fit_factor(values, last, before)
    if factor:
        guess = prediction.extrapolate(last, before, factor).view(words.dtype)
        out = StreamWriter(bytes((_FROM_TWO,)), _FACTOR.pack(factor))
        out.residuals(np.subtract(words, guess, out=guess))
    else:
        out = StreamWriter(bytes((_FROM_ONE,)))
        out.residuals(words - bases[0].view(words.dtype))
    delta = out.getvalue()
    if len(delta) > _POOR * data.size and len(alone := _encode_alone(words, dtype)) <= len(delta):
        return alone, 0
    return delta, 2 if factor else 1


def _encode_alone(words: np.ndarray, dtype: str) -> bytes:
    rotate = dtype in _ROTATE
    out = StreamWriter(bytes((_ROTATED if rotate else _PLAIN,)))
    out.planes(_rotate_left(words, 1) if rotate else words)
    return out.getvalue()


def decode(
    chunk: bytes | memoryview, dtype: str, bases: Sequence[np.ndarray], out: np.ndarray
) -> None:
    source = Reader(chunk)
    words = out.view(_word(dtype))
    method = source.byte()
    if method in (_PLAIN, _ROTATED):
        source.planes(words)
        if method == _ROTATED:
            words[...] = _rotate_left(words, 8 * words.itemsize - 1)
        return
    if method == _FROM_ONE and bases:
        guess = bases[0]
    elif method == _FROM_TWO and len(bases) == 2 and dtype in _PREDICTED:
        (factor,) = _FACTOR.unpack(source.take(_FACTOR.size))
        last, before = (base.view(_PREDICTED[dtype]) for base in bases)
        guess = prediction.extrapolate(last, before, factor)
    else:
        raise ValueError(f"method {method} is impossible for {dtype} with {len(bases)} bases")
    source.residuals(words, guess.view(words.dtype))


@functools.cache
def _word(dtype: str) -> np.dtype:
    if not dtypes.is_number(dtype):
        return np.dtype("u1")
    return np.dtype(f"u{dtypes.resolve(dtype).itemsize // (2 if 'complex' in dtype else 1)}")


def _rotate_left(words: np.ndarray, bits: int) -> np.ndarray:
    rotated = words << words.dtype.type(bits)
    rotated |= words >> words.dtype.type(8 * words.itemsize - bits)
    return rotated
