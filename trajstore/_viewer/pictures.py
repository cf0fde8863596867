"""A tensor as something to draw: a window of its values, and its histogram over time."""

import base64
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._analysis import selection
from trajstore._analysis.selection import Span
from trajstore._analysis.tensor_diff import real_values
from trajstore._base.progress import Steps
from trajstore._base.types import TensorSpec
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame

# About one chunk, which may stand on a whole chain of deltas.
WINDOW = 1 << 17
_WRAP = 64
_BINS = 60
_FRAMES = 100
_SAMPLE = 1 << 14
_SPANS = 4


def spec_of(frame: StoredFrame, name: str) -> TensorSpec | None:
    return frame.schema.tensors[frame.slot(name)] if name in frame else None


def window(frame: StoredFrame, name: str, first_row: int, most: int) -> dict[str, Any]:
    """Some rows of the tensor as a matrix, whose columns are its last axis; a vector is wrapped."""
    answer: dict[str, Any] = {"index": frame.index}
    if (spec := spec_of(frame, name)) is None:
        return answer
    size = math.prod(spec.shape)
    fits = len(spec.shape) > 1 and 0 < spec.shape[-1] <= most // 4
    width = spec.shape[-1] if fits else max(1, min(size, max(_WRAP, math.isqrt(min(size, most)))))
    total = -(-size // width)
    rows = min(total, most // width)
    first = max(0, min(first_row, total - rows))
    span = Span(name, first * width, min(size, (first + rows) * width))
    values, limit = real_values(frame.title, name, span.read(frame)), np.finfo(np.float32).max
    short = np.where(np.isinf(values), values, values.clip(-limit, limit)).astype("<f4")
    place = {"width": width, "rows": rows, "first": first, "total": total, "shape": spec.shape}
    return answer | place | {"values": base64.b64encode(short.data).decode()}


def histogram(history: History, positions: Sequence[int], name: str) -> Steps[dict[str, Any]]:
    """Of a sample of the frames, and of a sample of a large tensor's values."""
    picked = selection.spread(history, positions, _FRAMES)
    specs = [spec_of(frame, name) for frame in history.frames(picked)]
    parts = [_some_spans(spec) if spec else [] for spec in specs]
    samples: list[list[np.ndarray]] = [[] for _ in picked]
    # A span at a time, so that each frame's chunks stand on the ones just decoded.
    for turn in range(turns := max(map(len, parts), default=0)):
        for i, frame in enumerate(history.frames(picked)):
            if turn < len(parts[i]):
                values = real_values(frame.title, name, parts[i][turn].read(frame))
                if values.size > (most := _SAMPLE // len(parts[i])):
                    values = values[np.random.default_rng(turn).integers(0, values.size, most)]
                samples[i].append(values[np.isfinite(values)])
                yield (turn + i / len(picked)) / turns
    joined = [np.concatenate([np.empty(0), *one]).clip(-1e300, 1e300) for one in samples]
    most_values = max((one.size for one in joined), default=0)
    bins = min(_BINS, max(8, round(1.5 * math.sqrt(most_values))))
    edges = _edges([one for one in joined if one.size], bins)
    shares = [
        np.histogram(one.clip(edges[0], edges[-1]), edges)[0] / (one.size or math.nan)
        for one in joined
    ]
    sampled = any(spec and math.prod(spec.shape) > _SAMPLE for spec in specs)
    table = np.round(np.array(shares).reshape(len(picked), bins).T, 5).tolist()
    return {"frames": picked, "edges": edges.tolist(), "shares": table, "sampled": sampled}


def _some_spans(spec: TensorSpec) -> list[Span]:
    spans = selection.spans(spec, WINDOW)
    return [spans[i] for i in selection.evenly(len(spans), _SPANS)]


def _edges(samples: list[np.ndarray], bins: int) -> np.ndarray:
    """A frame that blew up must not squeeze all others into one bin; it fills the outer ones."""
    ranges = np.array([np.quantile(one, (0.001, 0.999)) for one in samples] or [np.zeros(2)])
    low, high = ranges[:, 0].min(), ranges[:, 1].max()
    usual_low, usual_high = np.median(ranges, 0)
    if room := 2 * (usual_high - usual_low):
        low, high = max(low, usual_low - room), min(high, usual_high + room)
    margin = 0 if high - low > 1e-9 * abs(high) else abs(high) / 2 or 0.5
    return np.linspace(low - margin, high + margin, bins + 1)
