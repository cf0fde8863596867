"""The weighted mean of several frames, as a frame."""

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trajstore._analysis import pairing
from trajstore._analysis.tensor_diff import widen
from trajstore._base import dtypes, text
from trajstore._base import progress as progress_bar
from trajstore._base.torch_values import SPARSE_VALUES
from trajstore._base.types import ASSET, WEIGHT, Snapshot, TensorSpec, new_info
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

_PIECE = 1 << 16
_CHOOSE = " Average frames of one architecture, such as run[-10:] or run.fits[-1]."


def average(
    title: str,
    frames: Iterable[StoredFrame],
    count: int,
    last: StoredFrame,
    decay: float | None,
    shown: bool,
) -> StoredFrame:
    """Only floats are averaged; the rest, and the model, are the `last` frame's."""
    shares = _shares(title, count, decay)
    sums = {spec.name: _Sum(spec) for spec in last.specs() if _is_averaged(spec)}
    tolerance, first = 0.0, last
    for i, frame in enumerate(progress_bar.if_slow(frames, count, "average", shown)):
        first, names = first if i else frame, _names_in(frame, last)
        for total, values in zip(sums.values(), frame.read([names[n] for n in sums]), strict=True):
            total.add(frame, names[total.spec.name], values, shares[i])
        _check_places(frame, last)
        tolerance = max(tolerance, frame.info.tolerance or 0)
    if spoiled := [one for one in sums.values() if one.spoiled_by and len(one.digests) > 1]:
        text.warn(
            f"{spoiled[0].spoiled_by} has NaN or infinity in {spoiled[0].spec.name!r}, and so has "
            "the average. Leave such frames out."
        )
    kept = last.snapshot().with_roles((WEIGHT, ASSET))
    arrays, bounds = list(kept.arrays), [0.0] * len(kept.arrays)
    for slot, spec in enumerate(kept.schema.tensors):
        if spec.alias_of is not None:
            arrays[slot], bounds[slot] = arrays[spec.alias_of], bounds[spec.alias_of]
        elif spec.role == WEIGHT and spec.name in sums:
            total = sums.pop(spec.name)
            arrays[slot], bounds[slot] = total.result(arrays[slot]), total.bound
    averaged: Snapshot = replace(kept, arrays=tuple(arrays))
    notes = {"averaged": count, "first": first.label, "last": last.label, "decay": decay}
    info = new_info(f"average of {first.label} to {last.label}", tolerance=tolerance or None)
    return memory.frame_of(title, info, averaged, metadata=notes, bounds=bounds)


def _shares(title: str, count: int, decay: float | None) -> np.ndarray:
    real = isinstance(decay, int | float | np.floating) and not isinstance(decay, bool)
    if decay is not None and not (real and 0 <= decay <= 1):
        raise UsageError(
            f"{title}: `decay` is each frame's weight over the next one's, from 0 to 1, such as "
            f"0.9; found {decay!r}."
        )
    shares = (1.0 if decay is None else float(decay)) ** np.arange(count)[::-1]
    return shares / math.fsum(shares)


def _check_places(frame: StoredFrame, last: StoredFrame) -> None:
    """A sparse tensor's values mean nothing without its indices."""
    owners = {name.rpartition("/")[0] for name in last if name.endswith(f"/{SPARSE_VALUES}")}
    for name in last if owners else ():
        if name.rpartition("/")[0] in owners and name.endswith("indices"):
            ours, theirs = (one.reader.digest(one.slot(name)) for one in (frame, last))
            if ours != theirs:
                raise UsageError(
                    f"{frame.title}: {name!r} differs from frame {last.label!r}'s, so that sparse "
                    "tensor cannot be averaged. Store it dense."
                )


def _is_averaged(spec: TensorSpec) -> bool:
    return spec.alias_of is None and dtypes.is_float(spec.dtype)


def _names_in(frame: StoredFrame, last: StoredFrame) -> dict[str, str]:
    """What `frame` calls each of the last one's tensors."""
    pairs = pairing.pair(last, frame)
    for ours, theirs in pairs:
        if ours.shape != theirs.shape or dtypes.is_float(ours.dtype) != dtypes.is_float(
            theirs.dtype
        ):
            raise UsageError(
                f"{frame.title}: expected {theirs.name!r} to be {ours.dtype} {ours.shape}, as in "
                f"frame {last.label!r}; found {theirs.dtype} {theirs.shape}.{_CHOOSE}"
            )
    names = {ours.name: theirs.name for ours, theirs in pairs}
    if odd := [*(last.keys() - names.keys()), *(frame.keys() - {*names.values()})]:
        raise UsageError(
            f"{frame.title} and frame {last.label!r} do not both have "
            f"{text.listing(sorted(odd))}.{_CHOOSE}"
        )
    return names


class _Sum:
    def __init__(self, spec: TensorSpec) -> None:
        self.spec, self.bound = spec, 0.0
        self.digests: set[int] = set()  # two are enough to tell that it changed
        self.spoiled_by: str | None = None
        wide = np.complex128 if spec.dtype.startswith("complex") else np.float64
        self._total = np.zeros(math.prod(spec.shape), wide)

    def add(self, frame: StoredFrame, name: str, values: np.ndarray, share: float) -> None:
        contents, slot, flat = frame.reader, frame.slot(name), values.reshape(-1)
        if len(self.digests) < 2:
            self.digests.add(contents.digest(slot))
        self.bound += share * contents.bound(slot)
        with np.errstate(all="ignore"):
            for at in range(0, flat.size if share else 0, _PIECE):
                piece = widen(flat[at : at + _PIECE]) * share
                self._total[at : at + _PIECE] += piece
                if not self.spoiled_by and not np.isfinite(piece).all():
                    self.spoiled_by = frame.title

    def result(self, last: np.ndarray) -> np.ndarray:
        """A tensor that never changed keeps its very bits."""
        if len(self.digests) < 2:
            return last
        return self._total.astype(last.dtype).reshape(last.shape)
