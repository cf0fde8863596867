"""The slow answers, each in steps short enough to let a slider through between them."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from trajstore._analysis import metrics, pairing, pca, selection
from trajstore._analysis.change_map import ChangeMap
from trajstore._analysis.doctor.examiner import Examiner
from trajstore._analysis.stats_reader import NumericWeights, StatsReader, layer_of
from trajstore._analysis.tensor_diff import TensorDiff
from trajstore._base import dtypes
from trajstore._base.progress import Steps
from trajstore._history.history import History

Answer = dict[str, Any]
_COLUMNS = 500
_MOST_FINDINGS = 200
# How many values the path may decode; beyond that it is estimated from a part of the weights.
_PATH_VALUES = 1 << 28
_PATH_FRAMES = pca.LANDMARKS


class Survey:
    """The map of change and the doctor's findings. Takes up where it stopped, as a run grows."""

    def __init__(self, history: History) -> None:
        self._history, self._done = history, 0
        self._stats, self._map, self._examiner = StatsReader(), ChangeMap(), Examiner(history.title)
        self._weights: NumericWeights | None = None
        self.tensors: dict[str, Answer] = {}

    def note_tensors(self, weights: NumericWeights) -> None:
        for spec in () if weights is self._weights else weights.specs:
            about = {"name": spec.name, "shape": spec.shape, "layer": layer_of(spec.name)}
            self.tensors.setdefault(spec.name, about)
        self._weights = weights

    def catch_up(self, places: np.ndarray) -> Steps[Answer]:
        for frame in self._history.frames(range(self._done, len(places))):
            reading = self._stats.read(frame)
            self._examiner.see(reading)
            self._map.add(reading)
            self.note_tensors(reading.weights)
            self._done += 1
            yield self._done / len(places)
        edges, table = self._map.binned(_COLUMNS)
        with np.errstate(all="ignore"):
            levels = np.round(np.log10(table.astype(np.float64)), 3)
        found = self._examiner.diagnosis()
        return {
            "layers": self._map.layers,
            "starts": edges.tolist(),
            "borders": metrics.borders(places)[edges].tolist() if len(places) else [],
            "levels": levels.tolist(),
            "marks": np.select([table == 0, np.isinf(table)], [0, 1], np.nan).tolist(),
            "findings": [asdict(one) for one in found[:_MOST_FINDINGS]],
            "more": max(0, len(found) - _MOST_FINDINGS),
        }


def path(history: History, positions: Sequence[int]) -> Steps[Answer]:
    picked = selection.spread(history, positions, _PATH_FRAMES)
    picked = picked[_since_last_change(history, picked) :]
    spans = yield from pca.moving_spans(history, picked, None)
    decoded = _frames_decoded(history, picked)
    whole = sum(span.size for span in spans)
    count = math.ceil(len(spans) * min(1, _PATH_VALUES / (whole * decoded or 1)))
    some = [spans[i] for i in selection.evenly(len(spans), max(count, 2))]
    found = yield from pca.project(history, picked, 2, some, block_values=2 * pca.SPAN)
    return {
        "frames": picked,
        "coordinates": found.coordinates.T.tolist(),
        "explained": found.explained.tolist(),
        "share": sum(span.size for span in some) / whole if whole else 1,
    }


def _since_last_change(history: History, picked: list[int]) -> int:
    """Where the last architecture begins."""
    shapes = [
        {(s.name, s.shape, s.dtype) for s in frame.specs()} for frame in history.frames(picked)
    ]
    return max((i + 1 for i, one in enumerate(shapes) if one != shapes[-1]), default=0)


def _frames_decoded(history: History, picked: list[int]) -> int:
    chains = (frame.reader.since_keyframe() + 1 for frame in history.frames(picked))
    return sum(map(min, chains, np.diff(picked, prepend=-(2**62)).tolist()))


def difference(history: History, a: int, b: int) -> Steps[Answer]:
    """`Diff`'s figures, but never more than a span of each frame at a time."""
    old, new = history.independent_reader().frame(a), history.independent_reader().frame(b)
    pairs = [
        (ours, theirs)
        for ours, theirs in pairing.pair(old, new)
        if ours.shape == theirs.shape and all(dtypes.is_number(s.dtype) for s in (ours, theirs))
    ]
    rows, done, whole = [], 0, sum(math.prod(spec.shape) for spec, _ in pairs)
    for spec, other in pairs:
        l2 = norm = changed = 0.0
        largest, size = np.float64(0), math.prod(spec.shape)
        digests = {side.reader.digest(side.slot(spec.name)) for side in (old, new)}
        same = len(digests) == 1 and spec.dtype == other.dtype
        for span in () if same else selection.spans(spec, pca.SPAN):
            part = TensorDiff(span.read(old), span.read(new))
            l2, norm = math.hypot(l2, part.l2), math.hypot(norm, part._norm)
            largest, changed = np.maximum(largest, part.max_abs), changed + part.changed * span.size
            yield (done + span.stop) / whole
        done += size
        figures = (l2, l2 and (l2 / norm if norm else l2 * math.inf), float(largest))
        rows.append([spec.name, *(f"{x:.3g}" for x in figures), f"{changed / (size or 1):.1%}"])
    return {"rows": rows, "unmatched": sorted({*old, *new} - {spec.name for spec, _ in pairs})}
