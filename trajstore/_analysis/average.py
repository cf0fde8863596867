"""The weighted mean of several frames, as a frame."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Set
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._analysis import pairing
from trajstore._analysis.tensor_diff import widen
from trajstore._base import dtypes, text
from trajstore._base.types import ASSET, WEIGHT, FrameInfo, Snapshot, TensorSpec, new_info
from trajstore._frameworks.torch.torch_values import SPARSE_VALUES
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError

VARIANCE = re.compile(r"(variance|[_./]var)$")
_PIECE = 1 << 16
_CHOOSE = " Average frames of one architecture, such as run[-10:] or run.fits[-1]."


def average(
    title: str,
    frames: Iterable[StoredFrame],
    shares: np.ndarray,
    last: StoredFrame,
    label: str,
    notes: dict[str, Any],
    rest: StoredFrame | None = None,
) -> StoredFrame:
    """Return the weighted mean of the frames, as a frame with the model of `last`.

    Tensors that are not floats come from `rest` if it is given, and otherwise from `last`.
    """
    sums = {spec.name: _Sum(spec) for spec in last.specs() if _is_averaged(spec)}
    tolerance = 0.0
    for frame, share in zip(frames, shares.tolist(), strict=True):
        names = _names_in(frame, last)
        if share:
            for total, values in zip(
                sums.values(), frame.read([names[n] for n in sums]), strict=True
            ):
                total.add(frame, names[total.spec.name], values, share)
            _check_places(frame, last)
            tolerance = max(tolerance, frame.info.tolerance or 0)
    if spoiled := [one for one in sums.values() if one.spoiled_by and len(one.digests) > 1]:
        text.warn(
            f"{spoiled[0].spoiled_by} has NaN or infinity in {spoiled[0].spec.name!r}, and so has "
            "the average. Leave such frames out."
        )
    results = {name: sums.pop(name).result() for name in list(sums)}
    if rest is not None:
        names, others = _names_in(rest, last), (s for s in last.specs() if s.name not in results)
        alike = (
            s for s in others if rest.schema.tensors[rest.slot(names[s.name])].dtype == s.dtype
        )
        results |= {one.name: (rest[names[one.name]], 0.0) for one in list(alike)}
    if (shares < 0).any():  # which can take it beyond all of the frames
        tolerance *= float(np.abs(shares).sum())
        if odd := [n for n, (one, _) in results.items() if VARIANCE.search(n) and (one < 0).any()]:
            text.warn(f"{title}: {label} has a negative variance in {text.listing(odd)}.")
    return in_place_of(last, title, new_info(label, tolerance=tolerance or None), results, notes)


def in_place_of(
    frame: StoredFrame,
    title: str,
    info: FrameInfo,
    values: Mapping[str, tuple[np.ndarray, float]],
    notes: Mapping[str, Any],
) -> StoredFrame:
    """Return a copy of `frame` in memory, with some of its weights replaced.

    `values` has each new weight with its error bound.
    """
    kept = frame.snapshot().with_roles((WEIGHT, ASSET))
    arrays, bounds = list(kept.arrays), [0.0] * len(kept.arrays)
    for slot, spec in enumerate(kept.schema.tensors):
        if spec.alias_of is not None:
            arrays[slot], bounds[slot] = arrays[spec.alias_of], bounds[spec.alias_of]
        elif spec.role == WEIGHT and spec.name in values:
            arrays[slot], bounds[slot] = values[spec.name]
    snapshot: Snapshot = replace(kept, arrays=tuple(arrays))
    return memory.frame_of(
        title, info, snapshot, metadata=notes, bounds=bounds, locations=frame.origin.locations
    )


def shares_of(title: str, count: int, decay: Any, weights: Any) -> np.ndarray:
    if decay is not None and weights is not None:
        raise UsageError(f"{title}: pass either `decay` or `weights`, not both.")
    if decay is not None and not (is_real(decay) and 0 <= decay <= 1):
        raise UsageError(
            f"{title}: `decay` is each frame's weight over the next one's, from 0 to 1, such as "
            f"0.9; found {decay!r}."
        )
    if weights is None:
        shares = (1.0 if decay is None else float(decay)) ** np.arange(count)[::-1]
    else:
        shares = _numbers(title, count, weights)
    return shares / math.fsum(shares)


def _numbers(title: str, count: int, weights: Any) -> np.ndarray:
    try:
        is_in_order = not isinstance(weights, str | bytes | Mapping | Set)
        found = np.array([float(one) for one in weights] if is_in_order else [])
    except (TypeError, ValueError):
        found = np.empty(0)
    if len(found) != count or not np.isfinite(found).all():
        raise UsageError(
            f"{title}: expected `weights` to list {text.plural(count, 'finite number')}, one for "
            f"each frame; found {weights!r:.200}."
        )
    if not math.fsum(found) > 1e-12 * np.abs(found).sum():
        raise UsageError(
            f"{title}: `weights` are divided by their sum, which must be above 0; "
            f"found {weights!r:.200}."
        )
    return found


def is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _check_places(frame: StoredFrame, last: StoredFrame) -> None:
    """Refuse sparse tensors whose indices differ, as their values cannot be averaged."""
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
    """Map each tensor's name in `last` to its name in `frame`, and raise if any is missing."""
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
        self._only: np.ndarray | None = None  # its values, as long as all frames have the same
        self.spoiled_by: str | None = None
        wide = np.complex128 if spec.dtype.startswith("complex") else np.float64
        self._total = np.zeros(math.prod(spec.shape), wide)

    def add(self, frame: StoredFrame, name: str, values: np.ndarray, share: float) -> None:
        contents, slot, flat = frame.reader, frame.slot(name), values.reshape(-1)
        if len(self.digests) < 2:
            self.digests.add(contents.digest(slot))
            self._only = values if len(self.digests) < 2 else None
        self.bound += abs(share) * contents.bound(slot)
        with np.errstate(all="ignore"):
            for at in range(0, flat.size, _PIECE):
                piece = widen(flat[at : at + _PIECE]) * share
                self._total[at : at + _PIECE] += piece
                if not self.spoiled_by and not np.isfinite(piece).all():
                    self.spoiled_by = frame.title

    def result(self) -> tuple[np.ndarray, float]:
        """Return the sum and its error bound. A tensor that never changed keeps its bits."""
        found = self._total.reshape(self.spec.shape) if self._only is None else self._only
        with np.errstate(over="ignore"):
            return found.astype(dtypes.resolve(self.spec.dtype), copy=False), self.bound
