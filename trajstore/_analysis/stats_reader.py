"""Reading each frame's figures: from what its writer recorded, or else from its values."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trajstore._analysis.tensor_diff import widen
from trajstore._base import dtypes, moments, on_disk
from trajstore._base.moments import UNKNOWN, Measures, Moments
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT, Schema
from trajstore._history.stored import StoredFrame

_MEAN, _STD, _MIN, _MAX, _ZEROS, _NON_FINITE, _UPDATE = range(len(Moments._fields))
# The most frames, and tensors in all, that are handled together in each call of NumPy.
_FRAMES_AT_ONCE, _TENSORS_AT_ONCE = 128, 1 << 16


def layer_of(name: str) -> str:
    return re.sub(r"(?<=.)[./][^./]*$", "", name)


class NumericWeights:
    """The numeric weights of a schema. All frames of that schema share one instance."""

    def __init__(self, schema: Schema, names: Collection[str] | None) -> None:
        self.schema = schema
        chosen = {
            slot: spec
            for slot, spec in enumerate(schema.tensors)
            if spec.role == WEIGHT and dtypes.is_number(spec.dtype)
            if names is None or spec.name in names
        }
        self.slots, self.specs = np.array(list(chosen), np.intp), list(chosen.values())
        self.names = [spec.name for spec in self.specs]
        self.sizes = np.array(
            [math.prod(spec.shape) * (1 + spec.dtype.startswith("complex")) for spec in self.specs],
            np.float64,
        )
        self.floats = np.array([dtypes.is_float(spec.dtype) for spec in self.specs], bool)
        layers = [layer_of(name) for name in self.names]
        numbers = {layer: number for number, layer in enumerate(dict.fromkeys(layers))}
        self.layers = list(numbers)
        self.layer_numbers = np.array([numbers[layer] for layer in layers], np.intp)
        self._order = np.argsort(self.layer_numbers, kind="stable")
        self._starts = np.searchsorted(self.layer_numbers[self._order], np.arange(len(numbers)))

    def places_in(self, other: "NumericWeights") -> np.ndarray:
        """Return each tensor's index in `other`, or -1 if none has its name and shape."""
        if other is self:
            return np.arange(len(self.specs))
        theirs = {(s.name, s.shape, n): i for i, (s, n) in enumerate(other._sized())}
        return np.array([theirs.get((s.name, s.shape, n), -1) for s, n in self._sized()], np.intp)

    def _sized(self) -> zip:
        return zip(self.specs, self.sizes, strict=True)

    def by_layer(self, values: np.ndarray) -> np.ndarray:
        """Reduce the last axis from tensors to layers: by norm, or for a mask by `any`."""
        way = np.logical_or if values.dtype == bool else np.hypot
        return way.reduceat(values[..., self._order], self._starts, -1)


class _Digests(NamedTuple):
    read: np.ndarray
    given: np.ndarray


class _Last(NamedTuple):
    frame: StoredFrame
    weights: NumericWeights
    rows: np.ndarray
    norm: np.ndarray
    digests: _Digests
    stored: Measures | None


@dataclass(frozen=True)
class Reading:
    """The figures of some frames. Arrays have a row for each frame and a column for each weight.

    A frame whose tensors differ from the previous frame's gets a reading of its own.
    """

    frames: list[StoredFrame]
    weights: NumericWeights
    places: np.ndarray  # each tensor's column in the frame before
    rows: np.ndarray  # `Moments`, along a third axis
    norm: np.ndarray
    norm_before: np.ndarray
    moved: np.ndarray  # whether other values were appended, even if a tolerance hides that
    given: np.ndarray  # the digests of those values

    def part(self, start: int, stop: int) -> "Reading":
        whole = self.rows, self.norm, self.norm_before, self.moved, self.given
        arrays = (one[start:stop] for one in whole)
        return Reading(self.frames[start:stop], self.weights, self.places, *arrays)

    @property
    def update(self) -> np.ndarray:
        return self.rows[..., _UPDATE]

    @property
    def non_finite(self) -> np.ndarray:
        return self.rows[..., _NON_FINITE]

    @property
    def update_ratio(self) -> np.ndarray:
        return ratio(self.update, self.norm_before)

    def figure(self, name: str) -> np.ndarray:
        if name == "zeros":
            return ratio(self.rows[..., _ZEROS], self.weights.sizes)
        if name in Moments._fields:
            return self.rows[..., Moments._fields.index(name)]
        found: np.ndarray = getattr(self, name)
        return found


class Breakage:
    """Counts non-finite elements, except infinities that a tensor began with, as a mask does."""

    def __init__(self) -> None:
        self._masked = np.empty(0)

    def read(self, now: Reading) -> np.ndarray:
        self._masked = masked = carried(self._masked, now.places, 0)
        for i in np.flatnonzero((now.places < 0) & (now.non_finite[0] > 0)):
            masked[i] = np.isinf(widen(now.frames[0][now.weights.names[i]])).sum()
        return np.maximum(now.non_finite - masked, 0)


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Return `part / whole`, or 0 where `part` is 0 even if `whole` is too."""
    with np.errstate(all="ignore"):
        return np.where(part == 0, 0.0, part / whole)


def carried(values: np.ndarray, places: np.ndarray, missing: float = math.nan) -> np.ndarray:
    """Return `values[places]`, with `missing` where a place is -1."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), missing, values.dtype)])[places]


def _of_values(frame: StoredFrame, weights: NumericWeights) -> _Digests:
    """Digest whole tensors, to compare frames that were sharded in different ways."""
    found = np.array(list(map(frame.reader.digest, weights.slots.tolist())), np.uint64)
    return _Digests(found, found)


def _norms(weights: NumericWeights, rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        finite = weights.sizes - rows[..., _NON_FINITE]
        norm = np.sqrt(finite) * np.hypot(rows[..., _MEAN], rows[..., _STD])
    return np.where(weights.sizes == 0, 0.0, norm)


def _measure_in_pieces(values: OnDisk, before: OnDisk | None) -> Moments:
    if not values.size:
        return moments.measure(values.read(), before.read() if before else None)
    pairs = on_disk.in_step(before or values, values)
    return moments.merge(
        piece for old, new in pairs for piece in moments.pieces(new, old if before else None)
    )


class StatsReader:
    def __init__(self, names: Collection[str] | None = None) -> None:
        self._names = names
        self._last: _Last | None = None

    def read(self, frames: Iterable[StoredFrame]) -> Iterator[Reading]:
        """Yield the frames' figures, with updates measured from the frame read before."""
        waiting: list[tuple[StoredFrame, Measures]] = []
        for frame in frames:
            stored, last = frame.reader.measures(), self._last
            before = waiting[-1][1] if waiting else last and last.stored
            if (
                last
                and stored
                and before
                and (stored.since, stored.layout) == (before.frame, before.layout)
                and frame.schema == last.weights.schema
            ):
                waiting.append((frame, stored))
                count = len(waiting)
                if count == _FRAMES_AT_ONCE or count * len(stored.rows) >= _TENSORS_AT_ONCE:
                    yield from self._read_together(waiting)
                    waiting = []
            else:
                yield from self._read_together(waiting)
                waiting = []
                yield self._read_alone(frame, stored)
        yield from self._read_together(waiting)

    def _read_together(self, waiting: list[tuple[StoredFrame, Measures]]) -> Iterator[Reading]:
        """Yield one reading for frames whose recorded updates each start from the one before."""
        if not (waiting and (last := self._last)):
            return
        frames, weights = [frame for frame, _ in waiting], last.weights

        def stacked(first: np.ndarray, field: str) -> np.ndarray:
            others = np.array([getattr(one, field) for _, one in waiting])[:, weights.slots]
            return np.concatenate([first[None], others])

        read, given = stacked(last.digests.read, "digests"), stacked(last.digests.given, "given")
        same, columns = read[1:] == read[:-1], np.arange(len(weights.slots))
        changed_in = np.where(same, 0, np.arange(1, len(read))[:, None])
        rows = stacked(last.rows, "rows")[np.maximum.accumulate(changed_in), columns]
        rows[same, _UPDATE] = 0
        if (rows[..., [_ZEROS, _UPDATE]] == UNKNOWN).any():
            yield from (self._read_alone(*one) for one in waiting)
            return
        norm, digests = _norms(weights, rows), _Digests(read[-1], given[-1])
        self._last = _Last(frames[-1], weights, rows[-1], norm[-1], digests, waiting[-1][1])
        before = np.concatenate([last.norm[None], norm[:-1]])
        yield Reading(
            frames, weights, columns, rows, norm, before, given[1:] != given[:-1], given[1:]
        )

    def _read_alone(self, frame: StoredFrame, stored: Measures | None) -> Reading:
        contents, last = frame.reader, self._last
        if last and (
            last.weights.schema is contents.schema or last.weights.schema == contents.schema
        ):
            weights = last.weights
        else:
            weights = NumericWeights(contents.schema, self._names)
        count = len(weights.slots)
        if stored:
            rows = stored.rows[weights.slots]
            digests = _Digests(stored.digests[weights.slots], stored.given[weights.slots])
        else:
            rows, slots = np.full((count, len(Moments._fields)), UNKNOWN), weights.slots.tolist()
            digests = _Digests(
                np.array([contents.digest(slot) for slot in slots], np.uint64),
                np.array([contents.given_digest(slot) for slot in slots], np.uint64),
            )
        places = np.full(count, -1)
        moved = np.zeros(count, bool)
        norm_before = np.full(count, np.nan)
        if last:
            places = weights.places_in(last.weights)
            norm_before = carried(last.norm, places)
            now, before = digests, last.digests
            if (stored and stored.layout) != (last.stored and last.stored.layout):
                now, before = _of_values(frame, weights), _of_values(last.frame, last.weights)
            moved = (places >= 0) & (carried(before.given, places, 0) != now.given)
            same = (places >= 0) & (carried(before.read, places, 0) == now.read)
            if not (stored and last.stored and stored.since == last.stored.frame):
                rows[:, _UPDATE] = UNKNOWN
            rows[same] = last.rows[places[same]]
            rows[same, _UPDATE] = 0
        rows[places < 0, _UPDATE] = np.nan
        self._complete(frame, weights, rows, stored)
        norm = _norms(weights, rows)
        self._last = _Last(frame, weights, rows, norm, digests, stored)
        arrays = (one[None] for one in (rows, norm, norm_before, moved, digests.given))
        return Reading([frame], weights, places, *arrays)

    def _complete(
        self, frame: StoredFrame, weights: NumericWeights, rows: np.ndarray, stored: Measures | None
    ) -> None:
        for i in np.flatnonzero(rows[:, _ZEROS] == UNKNOWN):
            if stored and (row := stored.inherited(int(weights.slots[i]))) is not None:
                rows[i, :_UPDATE] = row[:_UPDATE]
        lacking = np.flatnonzero((rows[:, _ZEROS] == UNKNOWN) | (rows[:, _UPDATE] == UNKNOWN))
        if not lacking.size:
            return
        if frame.is_large:
            for i in lacking:
                known, name = rows[i, _UPDATE], weights.names[i]
                past = self._last.frame.unread(name) if self._last and known == UNKNOWN else None
                measured = _measure_in_pieces(frame.unread(name), past)
                rows[i] = measured if known == UNKNOWN else measured._replace(update=known)
            return
        # The older first: those are the values that the decoder still has.
        changed = [weights.names[i] for i in lacking if rows[i, _UPDATE] == UNKNOWN]
        before = self._last.frame.read(changed) if self._last else []
        old = dict(zip(changed, before, strict=True))
        for i, values in zip(lacking, frame.read([weights.names[i] for i in lacking]), strict=True):
            measured = moments.measure(values, old.pop(weights.names[i], None))
            known = rows[i, _UPDATE]
            rows[i] = measured if known == UNKNOWN else measured._replace(update=known)
