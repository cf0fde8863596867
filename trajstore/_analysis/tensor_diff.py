"""How one tensor differs between two frames."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from trajstore._base import dtypes, on_disk
from trajstore._base.on_disk import OnDisk, Values
from trajstore.errors import UsageError

_BLOCK = 1 << 16


class TensorDiff:
    """How one tensor differs between two frames.

    The figures are computed in float64. An element that is NaN on both sides has not changed. For a
    tensor of text, all figures but `changed` are NaN.

    Args:
        a: The array before.
        b: The array after, of the same shape.

    Attributes:
        shape: The shape of both arrays.
        l2: The norm of `b - a`.
        relative: `l2` divided by the norm of `a`.
        max_abs: The largest change of any one element.
        cosine: The cosine of the angle between `a` and `b`.
        changed: The fraction of elements that differ.
        rank: In an `effective` diff of a layer that PEFT's LoRA has adapted, how many directions
            carry 99% of the squared change of its update; otherwise None.

    Example:
        kernel = run.diff(0, -1)["dense/kernel"]
        print(kernel.relative, kernel.delta)
    """

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        self._describe(a, b)
        self._compare()

    def _describe(self, a: Values, b: Values) -> None:
        self._sides: Callable[[], tuple[Values, Values]] = partial(_both, a, b)
        self._types = a.dtype, b.dtype
        self.shape: tuple[int, ...] = a.shape
        self.rank: int | None = None
        self.l2 = self.relative = self.max_abs = self.cosine = self._norm = math.nan
        self._numeric = all(one.kind not in "OSUT" for one in self._types)
        self.changed: float = 0.0

    def _compare(self) -> None:
        if self._numeric:
            with np.errstate(all="ignore"):
                differing = self._measure()
        else:
            differing = int(np.count_nonzero(self.delta))
        self.changed = differing / (math.prod(self.shape) or 1)

    def _measure(self) -> int:
        scales = self._scales()
        sums, largest, differing = np.zeros(4), np.float64(0), 0
        for delta, a, b in self._wide_blocks():
            differing += int(np.count_nonzero(delta))
            largest = np.maximum(largest, np.abs(delta).max())
            if (masked := ~np.isfinite(a) & (delta == 0)).any():  # it would swallow the norms
                a, b = np.where(masked, 0, a), np.where(masked, 0, b)
            if (scales != 1).any():
                delta, a, b = delta / scales[0], a / scales[1], b / scales[2]
            sums += [np.vdot(x, y).real for x, y in ((delta, delta), (a, a), (b, b), (a, b))]
        change, norm_a, norm_b = np.sqrt(sums[:3])
        self.l2, self._norm = float(change * scales[0]), float(norm_a * scales[1])
        self.max_abs = float(largest)
        self.relative = float(change / norm_a * (scales[0] / scales[1])) if differing else 0.0
        self.cosine = float(np.clip(sums[3] / norm_a / norm_b, -1, 1)) if differing else 1.0
        return differing

    def _scales(self) -> np.ndarray:
        """Return a scale for each of b - a, a and b, so that their squares fit in float64."""
        tops = np.zeros(3)
        if any(one.name in ("float64", "complex128") for one in self._types):
            for three in self._wide_blocks():
                tops = np.maximum(tops, [np.abs(x[np.isfinite(x)]).max(initial=0) for x in three])
        ordinary = (tops == 0) | ((tops > 1e-100) & (tops < 1e100))
        return np.where(ordinary, 1.0, tops.clip(1e-300, 1e308))

    def _wide_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield b - a, a and b a block at a time, as float64 or complex128."""
        for raw_a, raw_b in _blocks(*self._sides()):
            a, b = widen(raw_a), widen(raw_b)
            yield integer_delta(raw_a, raw_b) if self._integers else _float_delta(a, b), a, b

    @property
    def _integers(self) -> bool:
        return self._types[0] == self._types[1] and self._types[0].kind in "iub"

    @property
    def delta(self) -> np.ndarray:
        """The array `b - a`; for text, whether each element differs.

        Floats shorter than 32 bits give float32. Integers give int64, or float64 if that would
        overflow.
        """
        a, b = (on_disk.whole(side).reshape(-1) for side in self._sides())
        with np.errstate(all="ignore"):
            if not self._numeric:
                delta = a.astype(object) != b.astype(object)
            elif self._integers:
                fits = self.max_abs < 2.0**63
                delta = b.astype(np.int64) - a.astype(np.int64) if fits else integer_delta(a, b)
            else:
                kinds = (x.dtype if x.dtype.itemsize > 2 else np.float32 for x in (a, b))
                common = np.result_type(np.float32, *kinds)
                delta = _float_delta(a.astype(common, copy=False), b.astype(common, copy=False))
        return delta.reshape(self.shape)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_sides": partial(_both, *map(on_disk.whole, self._sides()))}

    def __repr__(self) -> str:
        names = ("l2", "relative", "max_abs", "cosine", "changed")
        return f"TensorDiff({', '.join(f'{name}={getattr(self, name):.4g}' for name in names)})"


def _both(a: Values, b: Values) -> tuple[Values, Values]:
    return a, b


def of_unread(
    a: OnDisk, b: OnDisk, again: Callable[[], tuple[Values, Values]], norm: float | None
) -> TensorDiff:
    """Compare two tensors a piece at a time, and keep neither. `again` gives them for `delta`.

    Equal tensors whose `norm` is known are not even read.
    """
    found = TensorDiff.__new__(TensorDiff)
    found._describe(a, b)
    if norm is not None and a.digest is not None and (a.digest, a.dtype) == (b.digest, b.dtype):
        found.l2 = found.relative = found.max_abs = 0.0
        found.cosine, found._norm = 1.0, norm
    else:
        found._compare()
    found._sides = again
    return found


def widen(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64, copy=False)


def real_values(title: str, name: str, values: np.ndarray) -> np.ndarray:
    """Return a tensor as flat float64 for drawing. Complex numbers give their magnitudes."""
    if not dtypes.is_number(dtypes.name_of(values)):
        raise UsageError(f"{title}: {name!r} is text. Choose a tensor of numbers.")
    with np.errstate(all="ignore"):
        wide = widen(values.reshape(-1))
    return np.abs(wide) if wide.dtype.kind == "c" else wide


def _blocks(a: Values, b: Values) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for old, new in on_disk.in_step(a, b):
        for at in range(0, old.size, _BLOCK):
            yield old[at : at + _BLOCK], new[at : at + _BLOCK]


def _float_delta(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    delta = b - a
    if (odd := np.isnan(delta)).any():
        delta[odd & ((a == b) | (np.isnan(a) & np.isnan(b)))] = 0
    return delta


def integer_delta(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return b - a as floats, subtracting first so that 2**60 + 1 differs from 2**60."""
    distance = np.maximum(a, b).astype(np.uint64) - np.minimum(a, b).astype(np.uint64)
    return np.where(b < a, -1.0, 1.0) * distance
