"""One tensor over time: its histogram, or a scalar's value."""

import math
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._analysis.selection import Span
from trajstore._analysis.stats_reader import StatsReader
from trajstore._analysis.tensor_diff import real_values
from trajstore._base import dtypes
from trajstore._base.progress import Steps
from trajstore._base.types import TensorSpec
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._viewer.answers import Answer, exact, marked
from trajstore._viewer.tensors import spec_of

_BINS, _FRAMES, _SAMPLE, _SPANS = 60, 100, 1 << 14, 4
_LEAP = 5  # times the largest earlier move of a range from frame to frame
_SPAN = 1 << 17  # about one chunk, which may stand on a whole chain of deltas


def scalar(history: History, count: int, name: str) -> Steps[Answer]:
    values: list[float | str | None] = [None] * count
    texts: list[str | None] = [None] * count
    for frame in history.frames(range(count)):
        if (spec := _numeric(frame, name)) and math.prod(spec.shape) == 1:
            own = frame[name].reshape(1)
            values[frame.index] = marked(float(real_values(frame.title, name, own)[0]))
            texts[frame.index] = exact(own[0])
        yield frame.index / count
    return {"values": values, "texts": texts}


def histogram(history: History, count: int, name: str, needed: set[int]) -> Steps[Answer]:
    """Return a tensor's histograms in a sample of the frames.

    A large tensor's values are sampled too, but the `ranges` are of all its values.
    """
    picked = sorted({*selection.spread(history, range(count), _FRAMES), *needed})
    specs = [_numeric(frame, name) for frame in history.frames(picked)]
    parts = [_some_spans(spec) if spec else [] for spec in specs]
    samples: list[list[np.ndarray]] = [[] for _ in picked]
    # A span at a time, so that each frame's chunks stand on the ones just decoded.
    for turn in range(turns := max(map(len, parts), default=0)):
        for i, frame in enumerate(history.frames(picked)):
            if turn < len(parts[i]):
                values = parts[i][turn].read(frame)
                if values.size > (most := _SAMPLE // len(parts[i])):
                    values = values[np.random.default_rng(turn).integers(0, values.size, most)]
                values = real_values(frame.title, name, values)
                samples[i].append(values[np.isfinite(values)])
                yield (turn + i / len(picked)) / turns
    ranges = []
    for frame, spec in zip(history.frames(picked), specs, strict=True):
        ranges.append(_range(frame, name) if spec else None)
        yield 1.0
    joined = [np.concatenate([np.empty(0), *one]).clip(-1e300, 1e300) for one in samples]
    most_values = max((one.size for one in joined), default=0)
    bins = min(_BINS, max(8, round(1.5 * math.sqrt(most_values))))
    edges = _edges(
        [_most_of(*one) for one in zip(joined, ranges, strict=True) if one[0].size], bins
    )
    shares = [
        np.array([(one < edges[0]).sum(), *np.histogram(one, edges)[0], (one > edges[-1]).sum()])
        / (one.size or math.nan)
        for one in joined
    ]
    return {
        "frames": picked,
        "edges": edges.tolist(),
        "shares": np.round(shares, 6).tolist(),  # below the edges, between them, and above
        "ranges": ranges,
        "sampled": any(spec and math.prod(spec.shape) > _SAMPLE for spec in specs),
    }


def _numeric(frame: StoredFrame, name: str) -> TensorSpec | None:
    spec = spec_of(frame, name)
    return spec if spec and dtypes.is_number(spec.dtype) else None


def _range(frame: StoredFrame, name: str) -> Answer:
    (reading,) = StatsReader([name]).read([frame])
    low, high, odd = (float(reading.figure(one)[0, 0]) for one in ("min", "max", "non_finite"))
    if reading.weights.specs[0].dtype.startswith("complex"):  # those are of the parts
        low = high = math.nan
    return {"min": low, "max": high, "odd": odd}


def _some_spans(spec: TensorSpec) -> list[Span]:
    spans = selection.spans(spec, _SPAN)
    return [spans[i] for i in selection.evenly(len(spans), _SPANS)]


def _edges(each: list[np.ndarray], bins: int) -> np.ndarray:
    """Return bin edges that a frame which blew up cannot stretch far beyond the other frames."""
    ranges = np.array(each or [np.zeros(2)])
    low, high = ranges[:, 0].min(), ranges[:, 1].max()
    usual_low, usual_high = np.median(ranges, 0)
    if room := 2 * (usual_high - usual_low):
        # A steady drift is no outlier: only a frame that is far from the one before is.
        leaps = np.abs(np.diff(ranges, axis=0)).max(1, initial=0)
        before = np.maximum.accumulate(np.append(leaps.min(initial=np.inf), leaps))[:-1]
        sudden = np.flatnonzero(leaps > np.maximum(room, _LEAP * before))
        start = ranges[: sudden[0] + 1] if sudden.size else ranges
        reach = (start[:, 0].min(), start[:, 1].max()) if len(start) > 2 else (high, low)
        low = max(low, min(usual_low - room, reach[0]))
        high = min(high, max(usual_high + room, reach[1]))
    margin = 0 if high - low > 1e-9 * abs(high) else abs(high) / 2 or 0.5
    return np.linspace(low - margin, high + margin, bins + 1)


def _most_of(values: np.ndarray, whole: Any) -> np.ndarray:
    """Return the range of the values, without outliers that lie far from the rest."""
    skipped = values.size // 1000
    low, high = np.partition(values, (skipped, -1 - skipped))[[skipped, -1 - skipped]]
    room = (high - low) / 2
    least, most = np.fmin(values.min(), whole["min"]), np.fmax(values.max(), whole["max"])
    return np.array([max(least, low - room), min(most, high + room)])
