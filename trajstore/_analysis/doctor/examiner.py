"""Running every check on each frame, in a way that can continue as a run grows."""

from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from trajstore._analysis.doctor import faults, spikes, trends
from trajstore._analysis.doctor.findings import Diagnosis, Finding
from trajstore._analysis.doctor.step import Roles, Step, is_swap, move_to, roles_of
from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import Reading
from trajstore._history import logs
from trajstore._history.history import History
from trajstore._history.logs import Logged
from trajstore._history.stored import StoredFrame


class _Check(Protocol):
    @property
    def findings(self) -> list[Finding]: ...

    def see(self, step: Step) -> None: ...


class Examiner:
    def __init__(self, history: History) -> None:
        self._title = history.title
        self._own_losses, self._losses = OwnLosses(history), array("d")
        self._before: dict[str, list[Logged]] = {}  # by a frame's id: the moments since the last
        self._checks: list[_Check] = [
            faults.NonFinite(),
            faults.Leaps(),
            spikes.LossSpikes(self._before),
            trends.FrozenMoves(),
            trends.Repeats(),
            trends.Stalls(),
        ]
        self._previous: StoredFrame | None = None
        self._roles: Roles | None = None
        self._roles_from: Any = None

    def read_logs(self, history: History) -> None:
        """Take in the losses that were logged between frames, for the frames still to be seen."""
        waiting: list[Logged] = []
        for one in logs.of_group(history.group) if history.group.log_count() else ():
            if one.info is None or not one.has_values:
                waiting.append(one)
                continue
            # Between Keras's batches they are running means, and no match for a frame's own loss.
            if not (self._own_losses.are_means and one.info.fields.samples):
                self._before[one.info.id] = [other for other in waiting if other.fit == one.fit]
            waiting = []

    def see(self, reading: Reading) -> None:
        sources = [(reading.weights, frame.reader.frozen()) for frame in reading.frames]
        cuts = {0, len(sources)}
        for row, (old, new) in enumerate(pairwise([self._roles_from, *sources])):
            if old != new or is_swap(reading.frames[row]):
                cuts |= {row, row + 1}
        for start, stop in pairwise(sorted(cuts)):
            self._see(reading.part(start, stop), sources[start])

    def _see(self, now: Reading, roles_from: Any) -> None:
        before, moves = self._roles, []
        roles = before if before and roles_from == self._roles_from else roles_of(*roles_from)
        self._roles, self._roles_from = roles, roles_from
        for frame in now.frames:
            self._losses.append(self._own_losses.read(frame.info))
            moves.append(move_to(frame, self._previous, self._losses[-1]))
            self._previous = frame
        with np.errstate(all="ignore"):
            step = Step(now, roles, before, moves)
            for check in self._checks:
                check.see(step)

    def diagnosis(self) -> Diagnosis:
        found = [one for check in self._checks for one in check.findings]
        found.sort(key=lambda one: one.index)
        return Diagnosis(self._title, found, np.array(self._losses))


def examine(history: History, readings: Iterable[Reading]) -> Diagnosis:
    examiner = Examiner(history)
    examiner.read_logs(history)
    for reading in readings:
        examiner.see(reading)
    return examiner.diagnosis()
