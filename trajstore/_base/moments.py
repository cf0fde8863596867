"""A tensor's summary figures, taken piece by piece so that each piece is still in the cache."""

import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# In place of `zeros` where a tensor was not measured, and of `update` where it had no past.
UNKNOWN = -1.0
_PIECE, _ROW = 1 << 16, 1 << 13
_ONES = np.ones(_PIECE)


class Moments(NamedTuple):
    """The summary statistics of one tensor.

    The mean, std, min and max are of its finite elements. A complex number counts as two reals.
    """

    mean: float = math.nan
    std: float = math.nan
    min: float = math.nan
    max: float = math.nan
    zeros: float = UNKNOWN  # how many
    non_finite: float = 0.0
    update: float = UNKNOWN  # the norm of its change since the frame before


@dataclass(frozen=True)
class Measures:
    """The statistics and digests that a writer noted of one frame, with a row for each tensor."""

    rows: np.ndarray  # `Moments`; an unchanged tensor has none of its own
    digests: np.ndarray  # of the values as they are read
    given: np.ndarray  # of the values as they were appended
    frame: Hashable
    since: Hashable  # the `frame` that the updates were measured from
    inherited: Callable[[int], np.ndarray | None]  # an unchanged tensor's row
    layout: Hashable = None  # of the pieces that the digests are of, if tensors were cut up


Piece = tuple[int, Moments]  # with its number of finite elements


def measure(values: np.ndarray, before: np.ndarray | None = None) -> Moments:
    return merge(pieces(values, before))


def pieces(values: np.ndarray, before: np.ndarray | None) -> list[Piece]:
    new, old = real_parts(values), None if before is None else real_parts(before)
    with np.errstate(all="ignore"):
        return [
            _piece(new[at : at + _PIECE], None if old is None else old[at : at + _PIECE])
            for at in range(0, new.size or 1, _PIECE)
        ]


def distance(a: np.ndarray, b: np.ndarray) -> float:
    a, b = real_parts(a), real_parts(b)
    with np.errstate(all="ignore"):
        parts = (
            _change(a[at : at + _PIECE].astype(np.float64), b[at : at + _PIECE])
            for at in range(0, a.size, _PIECE)
        )
        return math.hypot(*parts)


def norm(values: np.ndarray) -> float:
    flat = real_parts(values)
    with np.errstate(all="ignore"):
        parts = (flat[at : at + _PIECE].astype(np.float64) for at in range(0, flat.size, _PIECE))
        return math.hypot(*map(_norm, parts))


def real_parts(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    return flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat


def _piece(values: np.ndarray, before: np.ndarray | None) -> Piece:
    wide = values.astype(np.float64)
    update = UNKNOWN if before is None else _change(wide, before)
    # NumPy compares float32 fastest as it is, and has no quick way with shorter floats.
    plain = values if values.dtype == np.float32 else wide
    low, high = (float(plain.min()), float(plain.max())) if wide.size else (math.nan, math.nan)
    if not (math.isfinite(low) and math.isfinite(high)):
        plain = wide = wide[np.isfinite(wide)]
        if not wide.size:
            return 0, Moments(zeros=0, non_finite=values.size, update=update)
        low, high = float(wide.min()), float(wide.max())
    zeros = int(np.count_nonzero(plain == 0)) if low <= 0 <= high else 0
    # Sums of the largest float64 values overflow.
    scale = 1.0 if max(-low, high) < 1e300 else max(-low, high)
    if scale != 1:
        wide /= scale
    root = math.sqrt(wide.size)
    mean, rms = _dot(wide, _ONES[: wide.size]) / wide.size, _norm(wide) / root
    if abs(mean) < rms / 2:
        std = rms * math.sqrt(1 - (mean / rms) ** 2)
    else:  # the short way would cancel
        std = _norm(wide - mean) / root
    odd = values.size - wide.size
    return wide.size, Moments(mean * scale, std * scale, low, high, zeros, odd, update)


def _change(wide: np.ndarray, other: np.ndarray) -> float:
    delta = other.astype(np.float64)
    delta -= wide
    if math.isnan(norm := _norm(delta)):  # but a NaN or an infinity that stays is no change
        old = other.astype(np.float64)
        delta[(wide == old) | (np.isnan(wide) & np.isnan(old))] = 0
        return _norm(delta)
    return norm


def _dot(a: np.ndarray, b: np.ndarray) -> float:
    """Return the dot product, summed in rows too short for BLAS to start threads.

    Those threads would compete with training.
    """
    if a.size <= _ROW:
        return float(a.dot(b))
    whole = a.size - a.size % _ROW
    rows = a[:whole].reshape(-1, 1, _ROW) @ b[:whole].reshape(-1, _ROW, 1)
    return float(rows.sum() + a[whole:].dot(b[whole:]))


def _norm(wide: np.ndarray) -> float:
    squares = _dot(wide, wide)
    if 1e-280 < squares < math.inf or not wide.size:
        return math.sqrt(squares)
    top = float(np.abs(wide).max())
    return _norm(wide / top) * top if 0 < top < math.inf else top


def merge_rows(counts: np.ndarray, rows: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Merge the pieces of many tensors at once. Each tensor's start at one of `firsts`."""
    mean, std, low, high, zeros, odd, update = rows.T
    lengths, add = np.diff(firsts, append=len(rows)), np.add.reduceat
    with np.errstate(all="ignore"):
        shares = counts / np.repeat(add(counts, firsts), lengths)
        means = add(shares * mean, firsts)
        spreads = np.sqrt(shares) * np.hypot(std, mean - np.repeat(means, lengths))
        stds, updates = (np.hypot.reduceat(one, firsts) for one in (spreads, update))
    updates[np.minimum.reduceat(update, firsts) < 0] = UNKNOWN
    ends = np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)
    merged = np.column_stack([means, stds, *ends, add(zeros, firsts), add(odd, firsts), updates])
    # A piece without a finite element has no figures to add, and an update may be NaN.
    for i in np.flatnonzero(np.isnan(merged).any(1)).tolist():
        own = slice(firsts[i], firsts[i] + lengths[i])
        merged[i] = merge(
            zip(counts[own].tolist(), map(Moments._make, rows[own].tolist()), strict=True)
        )
    return merged


def merge(parts: Iterable[Piece]) -> Moments:
    every = list(parts)
    if len(every) == 1:
        return every[0][1]
    updates = [one.update for _, one in every]
    counted = Moments(
        zeros=sum(one.zeros for _, one in every),
        non_finite=sum(one.non_finite for _, one in every),
        update=UNKNOWN if UNKNOWN in updates else math.hypot(*updates),
    )
    if not (total := sum(count for count, _ in every)):
        return counted
    shares = [(count / total, one) for count, one in every if count]
    mean = math.fsum(share * one.mean for share, one in shares)
    spreads = (math.sqrt(share) * math.hypot(one.std, one.mean - mean) for share, one in shares)
    return counted._replace(
        mean=mean,
        std=math.hypot(*spreads),
        min=min(one.min for _, one in shares),
        max=max(one.max for _, one in shares),
    )
