"""Reading codec 5 with NumPy, to the same bits as the kernel. Only the kernel writes it."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._formats.codec.kinds import BF16, CHUNK_BYTES, E5, F16, F32, F64, ITEM_SIZES, SPARSE
from trajstore._formats.codec.reference import planes, prediction, sparse, trends

_BOUNDED, _STORED, _WITH_TREND = 4, 8, 16  # in the first byte, beside the number of bases
_LISTED = 2**31 + 2
_FLOATS = {F16: "float16", BF16: "bfloat16", F32: "float32", F64: "float64"}
_FRACTION_BITS = (3, 2, 10, 7, 23, 52)


def decode_chunk(kind: int, chunk: bytes, out: np.ndarray, *bases: np.ndarray) -> None:
    """Decode a chunk into `out`, or raise ValueError if it is malformed. Arrays are flat bytes."""
    if not 0 < out.size <= CHUNK_BYTES or out.size % ITEM_SIZES[kind]:
        raise ValueError("its size is impossible")
    (first,), data = _take(memoryview(chunk), 1)
    if first == _STORED:
        out.data[:] = _take(data, out.size)[0]
        return
    words = f"u{ITEM_SIZES[kind]}"
    every = [base.view(words) for base in bases]
    if first == SPARSE and bases and kind != F64:
        sparse.decode(data, every[0], out.view(words), _FRACTION_BITS[kind])
        return
    used, is_bounded, has_trend = first & 3, first & _BOUNDED, first & _WITH_TREND
    at_hand = min(len(bases), 2 if is_bounded or kind >= F32 else 1)
    is_unknown = first - has_trend >= _STORED or (is_bounded and kind <= E5)
    if is_unknown or used > at_hand or (has_trend and (not used or len(bases) < 2 or kind == F64)):
        raise ValueError("its method is impossible here")
    factor = 0.0
    if used == 2:
        field, data = _take(data, 4)
        (factor,) = struct.unpack("<f", field)
    decode = _decode_bounded if is_bounded else _decode_exact
    with np.errstate(all="ignore"):
        decode(kind, data, out.view(words), every[:used], factor, every if has_trend else ())


def _take(data: memoryview, count: int) -> tuple[memoryview, memoryview]:
    if len(data) < count:
        raise ValueError(planes.TOO_SHORT)
    return data[:count], data[count:]


def _decode_exact(
    kind: int,
    data: memoryview,
    out: np.ndarray,
    bases: Sequence[np.ndarray],
    factor: float,
    two: Sequence[np.ndarray],
) -> None:
    """`two` has both bases if the chunk uses their trend."""
    # A short type is worked on as the high end of 32 bits.
    wide: Any = np.uint64 if kind == F64 else np.uint32
    padding, sign = wide(max(32 - 8 * out.itemsize, 0)), ~(~wide(0) >> wide(1))
    if bases:
        guess = bases[0]
        if len(bases) == 2:
            last, before = (base.view(dtypes.resolve(_FLOATS[kind])) for base in bases)
            guess = prediction.extrapolate(last, before, factor).view(wide)
        guess = guess.astype(wide) << padding
        exponents = ((guess & ~sign) >> padding >> wide(_FRACTION_BITS[kind])).astype(np.int64)
        exponents = np.where(guess & ~sign, 2 * exponents, planes.ZERO_GUESS)
    else:
        field, data = _take(data, 4)
        reference = wide(int.from_bytes(field, "little") % 2**31 << (32 if kind == F64 else 0))
        guess, exponents = np.full(out.size, reference), np.zeros(out.size, np.int64)
    changes, data = planes.read(data, exponents, trends.of_words(*two) if two else None)
    if kind == F64:
        low = planes.read(data, exponents)[0].view(np.int32).astype(np.uint64)
        changes = (changes.astype(np.uint64) << np.uint64(32)) + low
    words = guess + changes
    if not bases:
        rest = words & ~sign
        words = np.where((rest == 0) | (rest == reference), words ^ reference, words)
    out[:] = words >> padding


def _decode_bounded(
    kind: int,
    data: memoryview,
    out: np.ndarray,
    bases: Sequence[np.ndarray],
    factor: float,
    two: Sequence[np.ndarray],
) -> None:
    fields, data = _take(data, 8)
    step, count = struct.unpack("<fI", fields)
    if not 2.0**-64 <= step <= 2.0**104:
        raise ValueError("its step is impossible")
    listed, data = _take(data, count * out.itemsize)
    work: Any = np.float64 if kind == F64 else np.float32
    guess, exponents = np.zeros(out.size, work), np.zeros(out.size, np.int64)
    if bases:
        last, *before = (base.view(dtypes.resolve(_FLOATS[kind])).astype(work) for base in bases)
        guess = prediction.extrapolate(last, before[0], factor) if before else last.copy()
        if (odd := prediction.irregular(guess)) is not None:
            guess[odd] = 0
        is_zero = bases[0] * out.dtype.type(2) == 0
        guess[is_zero], exponents[is_zero] = last[is_zero], planes.ZERO_GUESS
    floats = [base.view(dtypes.resolve(_FLOATS[kind])).astype(work) for base in two]
    changes = planes.read(
        data, exponents, trends.of_values(floats[0], floats[1], step) if two else None
    )[0]
    values = np.where(changes, changes.view(np.int32).astype(work) * work(step) + guess, guess)
    out[:] = values.astype(dtypes.resolve(_FLOATS[kind])).view(out.dtype)
    is_marked = changes + np.uint32(2**30) >= 2**31
    out[is_marked] = changes[is_marked].astype(out.dtype) << out.dtype.type(8 * out.itemsize - 1)
    if np.count_nonzero(changes == _LISTED) != count:
        raise ValueError(planes.UNFINISHED)
    out[changes == _LISTED] = np.frombuffer(listed, out.dtype)
