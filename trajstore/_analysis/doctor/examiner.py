"""Running every check on each frame, in a way that can continue as a run grows."""

import copy
from array import array
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from trajstore._analysis.doctor import faults, mixups, spikes, trends
from trajstore._analysis.doctor.between import Between
from trajstore._analysis.doctor.findings import Diagnosis, Finding
from trajstore._analysis.doctor.step import Roles, Step, is_swap, move_to, roles_of
from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import Reading
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame


class _Check(Protocol):
    @property
    def findings(self) -> list[Finding]: ...

    def see(self, step: Step) -> None: ...


class Examiner:
    def __init__(self, history: History) -> None:
        self._title = history.title
        self._own_losses, self._losses = OwnLosses(history), array("d")
        self._between = Between()
        self._of_logs = faults.NonFinite(self._between), spikes.LossSpikes(self._between)
        self._checks: list[_Check] = [
            self._of_logs[0],
            faults.Leaps(),
            self._of_logs[1],
            trends.FrozenMoves(),
            trends.Repeats(),
            trends.Stalls(),
            mixups.Mixups(),
        ]
        self._previous: StoredFrame | None = None
        self._roles: Roles | None = None
        self._roles_from: Any = None

    def read_logs(self, history: History) -> None:
        """Take in the losses that were logged between frames, for the frames still to be seen."""
        self._between.read(history, are_means=self._own_losses.are_means)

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
        if (last := self._previous) is not None:
            for check in self._of_logs if self._between.after_the_last.get(last.info.id) else ():
                # On a copy, since these moments come again before a live run's next frame.
                twin = copy.deepcopy(check, {id(self._between): self._between})
                twin.see_logged(last, self._between.after_the_last[last.info.id], is_after=True)
                found += twin.findings[len(check.findings) :]
        found.sort(key=lambda one: one.index)
        return Diagnosis(self._title, found, np.array(self._losses))


def examine(history: History, readings: Iterable[Reading]) -> Diagnosis:
    examiner = Examiner(history)
    examiner.read_logs(history)
    for reading in readings:
        examiner.see(reading)
    return examiner.diagnosis()
