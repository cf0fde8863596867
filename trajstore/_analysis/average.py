"""The weighted mean of several frames, as a frame."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from trajstore._analysis import pairing
from trajstore._analysis.tensor_diff import widen
from trajstore._base import dtypes, on_disk, text
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import ASSET, WEIGHT, FrameInfo, TensorSpec, new_info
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
    *,
    on_demand: bool = False,
) -> StoredFrame:
    """Return the weighted mean of the frames, as a frame with the model of `last`.

    Tensors that are not floats come from `rest` if it is given, and otherwise from `last`.
    """
    specs, is_large = [spec for spec in last.specs() if _is_averaged(spec)], last.is_large
    sums, spoiled, tolerance = {spec.name: _Sum(spec) for spec in specs}, _Spoiled(), 0.0
    for frame, share in zip(frames, shares.tolist(), strict=True):
        names = _names_in(frame, last)
        if share:
            own = [names[name] for name in sums]
            read: Iterable[Values] = map(frame.unread, own) if is_large else frame.read(own)
            for total, name, values in zip(sums.values(), own, read, strict=True):
                total.add(frame, name, values, share)
            _check_places(frame, last)
            tolerance = max(tolerance, frame.info.tolerance or 0)
    results = {name: sums.pop(name).result(spoiled) for name in list(sums)}
    if not on_demand:
        results = {name: (on_disk.whole(one), bound) for name, (one, bound) in results.items()}
    if rest is not None:
        names, others = _names_in(rest, last), (s for s in last.specs() if s.name not in results)
        alike = (
            s for s in others if rest.schema.tensors[rest.slot(names[s.name])].dtype == s.dtype
        )
        results |= {one.name: (rest[names[one.name]], 0.0) for one in list(alike)}
    if (shares < 0).any():  # which can take it beyond all of the frames
        tolerance *= float(np.abs(shares).sum())
        variances = {name: one for name, (one, _) in results.items() if VARIANCE.search(name)}
        if odd := [name for name, one in variances.items() if (on_disk.whole(one) < 0).any()]:
            text.warn(f"{title}: {label} has a negative variance in {text.listing(odd)}.")
    info = new_info(label, tolerance=tolerance or None)
    return in_place_of(last, title, info, results, notes)


def in_place_of(
    frame: StoredFrame,
    title: str,
    info: FrameInfo,
    values: Mapping[str, tuple[Values, float]],
    notes: Mapping[str, Any],
) -> StoredFrame:
    """Return a copy of `frame` in memory, with some of its weights replaced.

    `values` has each new weight with its error bound.
    """
    kept = frame.unread_snapshot().with_roles((WEIGHT, ASSET))
    arrays, bounds = list(kept.values), [0.0] * len(kept.arrays)
    for slot, spec in enumerate(kept.schema.tensors):
        if spec.alias_of is not None:
            arrays[slot], bounds[slot] = arrays[spec.alias_of], bounds[spec.alias_of]
        elif spec.role == WEIGHT and spec.name in values:
            arrays[slot], bounds[slot] = values[spec.name]
        else:
            arrays[slot] = on_disk.whole(arrays[slot])
    rest = {
        "bounds": bounds,
        "locations": frame.origin.locations,
        "bases": frame.reader.base_models(),
    }
    return memory.frame_of(title, info, kept.with_values(arrays), metadata=notes, **rest)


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


class _Spoiled:
    """Warns once of a frame that is not finite."""

    def __init__(self) -> None:
        self._has_warned = False

    def by(self, title: str, name: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            text.warn(
                f"{title} has NaN or infinity in {name!r}, and so has the average. Leave such "
                "frames out."
            )


class _Total:
    """The weighted sum of flat arrays. If all of them are equal, it keeps their bits."""

    def __init__(self, dtype: str) -> None:
        self._dtype = dtypes.resolve(dtype)
        self.spoiled_by: str | None = None
        self._sum: np.ndarray | None = None
        self.only: np.ndarray | None = None

    def add(self, title: str, flat: np.ndarray, share: float) -> None:
        if self._sum is None:
            wide = np.complex128 if self._dtype.kind == "c" else np.float64
            self._sum, self.only = np.zeros(flat.size, wide), flat
        elif self.only is not None and not np.array_equal(self.only.view("u1"), flat.view("u1")):
            self.only = None
        with np.errstate(all="ignore"):
            for at in range(0, flat.size, _PIECE):
                piece = widen(flat[at : at + _PIECE]) * share
                self._sum[at : at + _PIECE] += piece
                if not self.spoiled_by and not np.isfinite(piece).all():
                    self.spoiled_by = title

    def result(self, name: str, spoiled: _Spoiled) -> np.ndarray:
        if self.only is None and self.spoiled_by:
            spoiled.by(self.spoiled_by, name)
        found = self._sum if self.only is None else self.only
        assert found is not None
        with np.errstate(over="ignore"):
            return found.astype(self._dtype, copy=False)


class _Sum:
    """One tensor's mean. Arrays are added at once, and unread tensors when the mean is read."""

    def __init__(self, spec: TensorSpec) -> None:
        self._spec, self._bound, self._total = spec, 0.0, _Total(spec.dtype)
        self._unread: list[tuple[str, OnDisk, float]] = []

    def add(self, frame: StoredFrame, name: str, values: Values, share: float) -> None:
        self._bound += abs(share) * frame.reader.bound(frame.slot(name))
        if isinstance(values, OnDisk):
            self._unread.append((frame.title, values, share))
        else:
            self._total.add(frame.title, values.reshape(-1), share)

    def result(self, spoiled: _Spoiled) -> tuple[Values, float]:
        """Return the mean and its error bound."""
        spec, dtype = self._spec, dtypes.resolve(self._spec.dtype)
        if not self._unread:
            return self._total.result(spec.name, spoiled).reshape(spec.shape), self._bound
        kinds = {(one.digest, one.dtype) for _, one, _ in self._unread}
        if (first := self._unread[0][1]).digest is not None and kinds == {(first.digest, dtype)}:
            return first, self._bound

        def elements(start: int, stop: int) -> np.ndarray:
            total = _Total(spec.dtype)
            for title, values, share in self._unread:
                total.add(title, on_disk.elements_of(values)(start, stop), share)
            return total.result(spec.name, spoiled)

        return on_disk.of_elements(dtype, spec.shape, elements), self._bound
