"""Coding with a bounded error: each element is a guess plus a whole number of steps.

The guess comes from the *decoded* earlier frames, so no error builds up along a chain. The encoder
decodes what it wrote, and stores exactly each element that would miss the bound.
"""

import math
import struct
from collections.abc import Iterable, Sequence

import numpy as np

from trajstore._base import dtypes
from trajstore._formats.codec.reference import lossless, prediction
from trajstore._formats.codec.reference.streams import Reader, StreamWriter

_EXACT = 3  # methods 0 to 2 are the number of bases that the guess uses
_HEAD = struct.Struct("<BBfd")
_WORK = {"float16": "f4", "bfloat16": "f4", "float32": "f4", "float64": "f8"}
_FRACTION_BITS = {"float16": 10, "bfloat16": 7, "float32": 23, "float64": 52}
# Biases and norms' scales weigh much in a model and little in a file.
SMALL = 1024
# Room for the rounding in our own check, and in that of whoever checks us.
_MARGIN = 1 - 1e-4
_BLOCK = 1 << 16


def is_eligible(dtype: str, data: np.ndarray) -> bool:
    return dtype in _WORK and data.size >= SMALL * dtypes.resolve(dtype).itemsize


def allowed_error(pieces: Iterable[np.ndarray], tolerance: float) -> float:
    """Return how far each element of a tensor may move, or 0 if it must stay exact."""
    count, squares, low, high = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for flat in pieces:
            count += flat.size
            for start in range(0, flat.size, _BLOCK):
                block = flat[start : start + _BLOCK].astype(np.float64)
                squares += float(np.einsum("i,i", block, block))
                if not low < 0 < high:
                    low, high = min(low, block.min()), max(high, block.max())
    return bound_for(tolerance * math.sqrt(squares / count), low, high)


def bound_for(error: float, low: float, high: float) -> float:
    bound = error * _MARGIN
    # A tensor of one sign may be a variance, a mask or a rate, which must not cross zero.
    return bound if low < 0 < high and 2.0**-60 < bound < 2.0**100 else 0.0


def encode(
    data: np.ndarray, dtype: str, bases: Sequence[np.ndarray], bound: float
) -> tuple[bytes, int]:
    """Encode a chunk within `bound`, and return it with the number of bases that it needs.

    `data` is overwritten with the values that a reader will decode.
    """
    stored = data.view(dtypes.resolve(dtype))
    short = stored.itemsize == 2
    # Rounding to a short float can double the error, but never more.
    coded = _quantize(stored, dtype, bases, bound, 2 * bound * _MARGIN) or (
        _quantize(stored, dtype, bases, bound, bound * _MARGIN) if short else None
    )
    if coded and bases and _repeats_negative_zeros(stored, bases[0]):
        rounded = _round_bits(stored, dtype, bases[0], bound)
        chunk, used = lossless.encode(rounded.view(np.uint8), dtype, bases[:1])
        if len(chunk) + 1 < len(coded[0]):
            coded = bytes((_EXACT,)) + chunk, used, rounded
    if coded is None or short or 2 * len(coded[0]) > data.size:
        exact, used = lossless.encode(data, dtype, bases)
        if coded is None or len(exact) < len(coded[0]):
            return bytes((_EXACT,)) + exact, used
    chunk, used, decoded = coded
    data[...] = decoded.view(np.uint8)
    return chunk, used


def _repeats_negative_zeros(stored: np.ndarray, base: np.ndarray) -> bool:
    """Return whether over 1% of elements are -0.0 both now and in the base, as after pruning.

    No sum gives -0.0, so `_quantize` would list them in every frame.
    """
    words = f"u{stored.itemsize}"
    now, before = stored.view(words)[::61], base.view(words)[::61]
    negative = now == 1 << (8 * stored.itemsize - 1)
    return bool(100 * np.count_nonzero(negative & (now == before)) > now.size)


def _round_bits(stored: np.ndarray, dtype: str, base: np.ndarray, bound: float) -> np.ndarray:
    """Round values, within the bound, to ones that are cheap to code losslessly.

    A zero that stays zero then costs nothing.

    Each one's bits differ from the base's by a multiple of the largest power of two that is safe.
    """
    words, work = np.dtype(f"u{stored.itemsize}"), np.dtype(_WORK[dtype])
    bits, before, values = stored.view(words), base.view(words), stored.astype(work)
    fraction_bits = _FRACTION_BITS[dtype]
    with np.errstate(all="ignore"):
        spare = math.frexp(bound)[1] + 1 + fraction_bits - np.frexp(values)[1]
        unit = words.type(1) << spare.clip(0, fraction_bits + 1).astype(words)
        rounded = before + ((bits - before + (unit >> 1)) & ~(unit - 1))
        for candidate in (rounded, before):
            error = np.abs(candidate.view(stored.dtype).astype(work) - values)
            bits = np.where((error <= work.type(bound)) & (values != 0), candidate, bits)
    return bits.view(stored.dtype)


def _quantize(
    stored: np.ndarray, dtype: str, bases: Sequence[np.ndarray], bound: float, step: float
) -> tuple[bytes, int, np.ndarray] | None:
    """Code values as whole steps from a guess. Return the chunk, bases used and decoded values.

    Return None if too many elements would have to be stored exactly, or one is too many steps away.
    """
    values, words = stored.astype(_WORK[dtype], copy=False), f"u{stored.itemsize}"
    wide = [base.view(stored.dtype).astype(values.dtype, copy=False) for base in bases]
    factor = prediction.fit_factor(values, *wide, exact=False) if len(wide) == 2 else 0.0
    used = 2 if factor else min(len(wide), 1)
    guess = _guess(wide[:used], factor, values)
    with np.errstate(all="ignore"):
        steps = values - guess
        # After a tensor has shrunk a thousandfold, its past is further from it than zero is.
        if used and np.abs(steps[::61]).sum() > np.abs(values[::61]).sum():
            used, factor, guess, steps = 0, 0.0, _guess([], 0.0, values), values.copy()
        step = float(values.dtype.type(step))
        steps /= values.dtype.type(step)
        np.rint(steps, out=steps)
        reach = max(steps.max(), -steps.min())
        if not reach < 2**23:
            return None
        counts = steps.astype("i1" if reach < 2**7 else "i2" if reach < 2**15 else "i4")
        decoded = _reconstruct(counts, step, guess, stored.dtype)
        error = np.abs(np.subtract(decoded, values, dtype=values.dtype), out=steps)
        missed = ~(error <= values.dtype.type(bound))
        # A pruned weight stays pruned, and keeps its sign.
        missed |= (values == 0) & (decoded.view(words) != stored.view(words))
    count = np.count_nonzero(missed)
    if 16 * np.count_nonzero(values[missed] if count else ()) > values.size:
        return None
    writer = StreamWriter(_HEAD.pack(used, counts.itemsize, factor, step))
    positions = writer.mask(missed)
    decoded.view(words)[positions] = stored.view(words)[positions]
    writer.planes(stored.view(words)[positions])
    counts[positions] = 0
    writer.residuals(counts.view(f"u{counts.itemsize}"))
    return writer.getvalue(), used, decoded


def decode(
    chunk: bytes | memoryview, dtype: str, bases: Sequence[np.ndarray], out: np.ndarray
) -> None:
    if chunk[:1] == bytes((_EXACT,)):
        lossless.decode(memoryview(chunk)[1:], dtype, bases, out)
        return
    source = Reader(chunk)
    used, width, factor, step = _HEAD.unpack(source.take(_HEAD.size))
    if dtype not in _WORK or used > len(bases) or width not in (1, 2, 4):
        raise ValueError(f"method {used}, width {width} is impossible for {dtype} here")
    stored = out.view(dtypes.resolve(dtype))
    positions = source.mask(stored.size)
    exact = np.empty(positions.size, f"u{stored.itemsize}")
    source.planes(exact)
    counts = np.empty(stored.size, f"u{width}")
    source.residuals(counts)
    wide = [base.view(stored.dtype).astype(_WORK[dtype], copy=False) for base in bases[:used]]
    guess = _guess(wide, factor, np.empty(stored.size, _WORK[dtype]))
    with np.errstate(all="ignore"):
        stored[...] = _reconstruct(counts.view(f"i{width}"), step, guess, stored.dtype)
    stored.view(exact.dtype)[positions] = exact


def _guess(bases: Sequence[np.ndarray], factor: float, like: np.ndarray) -> np.ndarray:
    """Predict values from the bases, with zero wherever the guess would be tiny or not finite.

    Machines differ in their arithmetic on such numbers.
    """
    if not bases:
        return np.zeros_like(like)
    guess = prediction.extrapolate(bases[0], bases[1], factor) if len(bases) == 2 else bases[0]
    if (odd := prediction.irregular(guess)) is not None:
        guess = guess.copy()
        guess[odd] = 0
    return guess


def _reconstruct(counts: np.ndarray, step: float, guess: np.ndarray, dtype: np.dtype) -> np.ndarray:
    values = counts.astype(guess.dtype)
    values *= guess.dtype.type(step)
    values += guess
    return values.astype(dtype, copy=False)
