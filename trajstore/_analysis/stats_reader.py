"""Each frame's figures in turn: those that its writer noted, and the rest from its values."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trajstore._base import dtypes, moments
from trajstore._base.moments import UNKNOWN, Measures, Moments
from trajstore._base.types import WEIGHT, Schema
from trajstore._history.stored import StoredFrame

_MEAN, _STD, _MIN, _MAX, _ZEROS, _NON_FINITE, _UPDATE = range(len(Moments._fields))


def layer_of(name: str) -> str:
    return re.sub(r"(?<=.)[./][^./]*$", "", name)


class NumericWeights:
    """The numeric weights of a schema. Frames of one schema share one."""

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

    def places_in(self, other: "NumericWeights") -> np.ndarray:
        """Where each tensor stands there; -1 if it has no like."""
        if other is self:
            return np.arange(len(self.specs))
        theirs = {(s.name, s.shape, n): i for i, (s, n) in enumerate(other._sized())}
        return np.array([theirs.get((s.name, s.shape, n), -1) for s, n in self._sized()], np.intp)

    def _sized(self) -> zip:
        return zip(self.specs, self.sizes, strict=True)

    def by_layer(self, norms: np.ndarray) -> np.ndarray:
        """The norm over each layer's tensors."""
        total = np.zeros(len(self.layers))
        np.hypot.at(total, self.layer_numbers, norms.astype(np.float64, copy=False))
        return total


class _Digests(NamedTuple):
    read: np.ndarray
    given: np.ndarray


@dataclass(frozen=True)
class Reading:
    """Each array has an item for each of the `weights`."""

    frame: StoredFrame
    weights: NumericWeights
    rows: np.ndarray  # `Moments`
    norm: np.ndarray
    norm_before: np.ndarray
    places: np.ndarray  # in the reading before
    moved: np.ndarray  # whether other values were appended, even if a tolerance hides that
    digests: _Digests
    stored: Measures | None

    @property
    def update(self) -> np.ndarray:
        return self.rows[:, _UPDATE]

    @property
    def non_finite(self) -> np.ndarray:
        return self.rows[:, _NON_FINITE]

    @property
    def update_ratio(self) -> np.ndarray:
        return ratio(self.update, self.norm_before)

    def figure(self, name: str) -> np.ndarray:
        if name == "zeros":
            return ratio(self.rows[:, _ZEROS], self.weights.sizes)
        if name in Moments._fields:
            return self.rows[:, Moments._fields.index(name)]
        found: np.ndarray = getattr(self, name)
        return found


def ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """No change of nothing is 0."""
    with np.errstate(all="ignore"):
        return np.where(part == 0, 0.0, part / whole)


def carried(values: np.ndarray, places: np.ndarray, missing: float = math.nan) -> np.ndarray:
    """`values[places]`, with `missing` where a place is -1."""
    return np.concatenate([values, np.full((1, *values.shape[1:]), missing, values.dtype)])[places]


def _of_values(frame: StoredFrame, weights: NumericWeights) -> _Digests:
    """For two frames that were cut up differently, as by another number of ranks."""
    found = np.array(list(map(frame.reader.digest, weights.slots.tolist())), np.uint64)
    return _Digests(found, found)


class StatsReader:
    def __init__(self, names: Collection[str] | None = None) -> None:
        self._names = names
        self._last: Reading | None = None

    def read(self, frame: StoredFrame) -> Reading:
        """Updates are measured from the frame that was read before."""
        contents, last = frame.reader, self._last
        if last and (
            last.weights.schema is contents.schema or last.weights.schema == contents.schema
        ):
            weights = last.weights
        else:
            weights = NumericWeights(contents.schema, self._names)
        stored, count = contents.measures(), len(weights.slots)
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
        with np.errstate(all="ignore"):
            finite = weights.sizes - rows[:, _NON_FINITE]
            norm = np.sqrt(finite) * np.hypot(rows[:, _MEAN], rows[:, _STD])
        norm[weights.sizes == 0] = 0
        self._last = Reading(
            frame, weights, rows, norm, norm_before, places, moved, digests, stored
        )
        return self._last

    def _complete(
        self, frame: StoredFrame, weights: NumericWeights, rows: np.ndarray, stored: Measures | None
    ) -> None:
        for i in np.flatnonzero(rows[:, _ZEROS] == UNKNOWN):
            if stored and (row := stored.inherited(int(weights.slots[i]))) is not None:
                rows[i, :_UPDATE] = row[:_UPDATE]
        lacking = np.flatnonzero((rows[:, _ZEROS] == UNKNOWN) | (rows[:, _UPDATE] == UNKNOWN))
        if not lacking.size:
            return
        # The older first: those are the values that the decoder still has.
        changed = [weights.names[i] for i in lacking if rows[i, _UPDATE] == UNKNOWN]
        before = self._last.frame.read(changed) if self._last else []
        old = dict(zip(changed, before, strict=True))
        for i, values in zip(lacking, frame.read([weights.names[i] for i in lacking]), strict=True):
            measured = moments.measure(values, old.pop(weights.names[i], None))
            known = rows[i, _UPDATE]
            rows[i] = measured if known == UNKNOWN else measured._replace(update=known)
