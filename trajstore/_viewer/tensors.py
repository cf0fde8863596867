"""Reading one tensor of two frames, a band of rows at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trajstore._analysis import pairing
from trajstore._analysis.tensor_diff import integer_delta, widen
from trajstore._base import dtypes, text
from trajstore._base.types import TensorSpec
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._viewer import layouts

# The bands kept for each side. One costs nothing to read again, and one delta in the next frame.
_KEPT_BYTES = 256 << 20


class ChosenFrame(NamedTuple):
    """The place of a frame that the page has chosen: its run and its position."""

    history: History
    position: int

    def open(self) -> StoredFrame:
        return self.history.independent_reader().frame(self.position)


class BandReader:
    """Reads bands of a tensor for one side of the page.

    Each band gets a decoder of its own, since a decoder remembers only one.
    """

    def __init__(self) -> None:
        self._of: tuple[History, str] | None = None
        self._readers: dict[int, History] = {}

    def read(self, place: ChosenFrame, spec: TensorSpec, start: int, stop: int) -> np.ndarray:
        if self._of != (place.history, spec.name):
            self._of, self._readers = (place.history, spec.name), {}
        reader = self._readers.pop(start, None)
        self._readers[start] = reader = (
            place.history.independent_reader() if reader is None else reader
        )
        if len(self._readers) * (stop - start) * dtypes.resolve(spec.dtype).itemsize > _KEPT_BYTES:
            del self._readers[next(iter(self._readers))]
        frame = reader.frame(place.position)
        return frame.reader.read_elements(frame.slot(spec.name), start, stop)


class Band(NamedTuple):
    top: int
    stored: dict[str, np.ndarray]  # flat; by side, "a" or "b"
    drawn: dict[str, np.ndarray]  # as real floats, and also "delta"


class Pair:
    """A tensor in the frames A and B. `notices` says why a side has nothing to show."""

    def __init__(
        self, a: ChosenFrame, b: ChosenFrame, name: str, readers: dict[str, BandReader]
    ) -> None:
        self._places, self._readers = {"a": a, "b": b}, readers
        old, new = a.open(), b.open()
        partners = {theirs.name: ours for ours, theirs in pairing.pair(old, new)}
        found = {
            "a": partners.get(name) if name in new else spec_of(old, name),
            "b": spec_of(new, name),
        }
        self.specs = {
            side: one for side, one in found.items() if one and dtypes.is_number(one.dtype)
        }
        self.notices = dict.fromkeys(found.keys() - self.specs, "This frame has no such tensor.")
        if len({one.shape for one in self.specs.values()}) > 1:
            self.notices["a"] = f"Here its shape is {text.shape(self.specs.pop('a').shape)}."
        if self.notices:
            self.notices["delta"] = "Nothing to compare."
        spec = self.specs.get("b") or self.specs.get("a")
        self.layout = layouts.of(name, spec.shape if spec else (0,))
        self.bounds = {
            side: frame.reader.bound(frame.slot(self.specs[side].name))
            for side, frame in (("a", old), ("b", new))
            if side in self.specs
        }

    def bands(self, window: layouts.Window) -> Iterator[Band]:
        for top, start, stop in self.layout.bands(window):
            stored = {
                side: self._readers[side].read(self._places[side], spec, start, stop)
                for side, spec in self.specs.items()
            }
            with np.errstate(all="ignore"):
                drawn = {side: _real(values) for side, values in stored.items()}
                if len(stored) == 2:
                    drawn["delta"] = _delta(stored["a"], stored["b"], drawn["a"], drawn["b"])
            yield Band(top, stored, drawn)


def spec_of(frame: StoredFrame, name: str) -> TensorSpec | None:
    return frame.schema.tensors[frame.slot(name)] if name in frame else None


def _real(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return np.abs(widen(values))
    is_short = values.dtype.itemsize <= 2 or values.dtype == np.float32
    return values.astype(np.float32 if is_short else np.float64, copy=False)


def _delta(a: np.ndarray, b: np.ndarray, real_a: np.ndarray, real_b: np.ndarray) -> np.ndarray:
    """Return b - a. An unchanged infinity, as in a mask, gives 0, but a NaN stays visible."""
    if a.dtype == b.dtype and a.dtype.kind in "iu":
        return integer_delta(a, b)
    is_complex = "c" in (a.dtype.kind, b.dtype.kind)
    if not is_complex and np.isfinite(delta := real_b - real_a).all():
        return delta
    a, b = widen(a), widen(b)
    return np.where(a == b, 0, np.abs(b - a) if is_complex else b - a)
