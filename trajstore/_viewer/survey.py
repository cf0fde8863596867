"""The map of change and the doctor's findings. It takes up where it stopped, as a run grows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np

from trajstore._analysis import metrics
from trajstore._analysis.change_map import ChangeMap
from trajstore._analysis.doctor.examiner import Examiner
from trajstore._analysis.stats_reader import NumericWeights, Reading, StatsReader, layer_of
from trajstore._base.progress import Steps
from trajstore._base.types import FrameInfo
from trajstore._history.history import History
from trajstore._viewer.answers import Answer, packed

_COLUMNS, _CELLS, _MOST_FINDINGS = 500, 1 << 19, 200


class Survey:
    def __init__(self) -> None:
        self._stats, self._map, self._examiner = StatsReader(), ChangeMap(), Examiner("")
        self._readings: Iterator[Reading] = iter(())  # shared, since two jobs may take turns
        self._weights: NumericWeights | None = None
        self.tensors: dict[str, Answer] = {}

    def note_tensors(self, weights: NumericWeights) -> None:
        for spec in () if weights is self._weights else weights.specs:
            about = {"name": spec.name, "shape": spec.shape, "layer": layer_of(spec.name)}
            self.tensors.setdefault(spec.name, about)
        self._weights = weights

    def catch_up(
        self,
        history: History,
        infos: Sequence[FrameInfo],
        places: np.ndarray,
        low: float,
        high: float,
    ) -> Steps[Answer]:
        """The map covers the frames whose places are from `low` to `high`."""
        while self._map.count < len(places):
            if (reading := next(self._readings, None)) is None:
                left = range(self._map.count, len(places))
                frames = map(history.independent_reader().frame, left, infos[left.start :])
                self._readings = self._stats.read(frames)
                continue
            self._examiner.see(reading)
            self._map.add(reading)
            self.note_tensors(reading.weights)
            yield self._map.count / len(places)
        first, last = np.searchsorted(places, [low, high]).tolist()
        some = range(max(0, first - 1), min(len(places), last + 1))
        layers, found = self._map.layers, self._examiner.diagnosis()
        edges, table = self._map.binned(min(_COLUMNS, max(50, _CELLS // (len(layers) or 1))), some)
        return {
            "layers": layers,
            "starts": edges.tolist(),
            "borders": metrics.borders(places)[edges].tolist() if len(places) else [],
            "cells": packed(table),
            "tensors": len(self.tensors),
            "findings": [asdict(one) for one in found[:_MOST_FINDINGS]],
            "more": max(0, len(found) - _MOST_FINDINGS),
        }
