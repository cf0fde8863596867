"""The map of change and the doctor's findings, both extended as a run grows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import compress

import numpy as np

from trajstore._analysis.change_map import ChangeMap
from trajstore._analysis.doctor.examiner import Examiner
from trajstore._analysis.stats import Rounding
from trajstore._analysis.stats_reader import NumericWeights, Reading, StatsReader, layer_of
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._history.history import History
from trajstore._viewer.answers import Answer, packed

_COLUMNS, _CELLS, _MOST_FINDINGS = 500, 1 << 19, 200


class RunSurvey:
    def __init__(self) -> None:
        self._stats, self._map = StatsReader(), ChangeMap()
        self._examiner: Examiner | None = None
        self._logs_read = 0, 0  # at so many frames, and blocks of logs
        self._rounding, self._is_rounded = Rounding(), False
        self._readings: Iterator[Reading] = iter(())  # shared, since two jobs may take turns
        self._weights: NumericWeights | None = None
        self._extremes: list[tuple[list[str], np.ndarray, np.ndarray]] = []
        self.tensors: dict[str, Answer] = {}

    def note_tensors(self, weights: NumericWeights, *, is_last: bool = False) -> None:
        for spec in weights.specs:
            if is_last or spec.name not in self.tensors:
                about = {"name": spec.name, "shape": spec.shape, "layer": layer_of(spec.name)}
                self.tensors[spec.name] = about

    def _note_extremes(self, reading: Reading) -> None:
        weights, first = reading.weights, reading.frames[0].index
        if weights is not self._weights:
            self.note_tensors(weights)
            self._weights, shape = weights, (3, len(weights.names))
            self._extremes.append((weights.names, np.full(shape, -np.inf), np.full(shape, first)))
        _, worst, places = self._extremes[-1]
        found = np.array([-reading.figure("min"), reading.figure("max"), reading.non_finite])
        found[np.isnan(found)] = -np.inf
        is_worse = found.max(1) > worst
        places[is_worse], worst[is_worse] = (
            first + found.argmax(1)[is_worse],
            found.max(1)[is_worse],
        )

    def _broken(self) -> list[str]:
        """List the tensors that have had a value which is not finite."""
        found = (compress(names, worst[2] > 0) for names, worst, _ in self._extremes)
        return list(dict.fromkeys(name for names in found for name in names))

    def extreme_frames(self, name: str) -> set[int]:
        """Return the frames with a tensor's minimum, maximum and most non-finite values."""
        own = [
            (w[:, n.index(name)], p[:, n.index(name)]) for n, w, p in self._extremes if name in n
        ]
        return {int(max(own, key=lambda one: one[0][i])[1][i]) for i in range(3) if own}

    def catch_up(self, history: History, infos: Sequence[FrameInfo]) -> Steps[None]:
        count = len(infos)
        examiner = self._examiner = self._examiner or Examiner(history)
        if self._logs_read != (now := (count, history.group.log_count())):
            self._logs_read = now
            examiner.read_logs(history)
        while self._map.count < count:
            if (reading := next(self._readings, None)) is None:
                left = range(self._map.count, count)
                frames = map(history.independent_reader().frame, left, infos[left.start :])
                self._readings = self._stats.read(frames)
                continue
            examiner.see(reading)
            self._is_rounded |= bool(self._rounding.mask(reading).any())
            self._map.add(reading)
            self._note_extremes(reading)
            yield self._map.count / count

    def answer(self, places: np.ndarray, low: float, high: float) -> Answer:
        """Return the findings, and the map for the frames placed from `low` to `high`."""
        first, last = np.searchsorted(places, [low, high]).tolist()
        some = range(max(0, first - 1), min(len(places), last + 1))
        layers = self._map.layers
        edges, table = self._map.binned(min(_COLUMNS, max(50, _CELLS // (len(layers) or 1))), some)
        return self.findings() | {
            "layers": layers,
            "starts": edges.tolist(),
            "rounded": self._is_rounded,
            "broken": self._broken(),
            "cells": packed(table),
            "tensors": len(self.tensors),
        }

    def findings(self) -> Answer:
        found = self._examiner.diagnosis() if self._examiner else ()
        return {
            "findings": [asdict(one) for one in found[:_MOST_FINDINGS]],
            "more": max(0, len(found) - _MOST_FINDINGS),
        }
