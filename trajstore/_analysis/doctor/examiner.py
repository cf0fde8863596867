"""Shows each frame to every check. It can go on as a run grows."""

from array import array
from collections.abc import Iterable
from typing import Any, Protocol

import numpy as np

from trajstore._analysis.doctor import faults, trends
from trajstore._analysis.doctor.findings import Diagnosis, Finding
from trajstore._analysis.doctor.step import Roles, Step, roles_of
from trajstore._analysis.losses import OwnLosses
from trajstore._analysis.stats_reader import Reading


class _Check(Protocol):
    @property
    def findings(self) -> list[Finding]: ...

    def see(self, step: Step) -> None: ...


class Examiner:
    def __init__(self, title: str) -> None:
        self._title = title
        self._checks: list[_Check] = [
            faults.NonFinite(),
            faults.Leaps(),
            faults.LossSpikes(),
            trends.FrozenMoves(),
            trends.Repeats(),
            trends.Stalls(),
        ]
        self._own_losses, self._losses = OwnLosses(), array("d")
        self._step: Step | None = None
        self._roles_from: Any = None

    def see(self, reading: Reading) -> None:
        self._losses.append(self._own_losses.read(reading.frame.info))
        with np.errstate(all="ignore"):
            self._step = Step(self._step, reading, self._roles(reading), self._losses[-1])
            for check in self._checks:
                check.see(self._step)

    def _roles(self, reading: Reading) -> Roles:
        frozen = [(part.key, part.frozen) for part in reading.frame.reader.models()]
        if self._step and self._roles_from == (reading.weights, frozen):
            return self._step.roles
        self._roles_from = (reading.weights, frozen)
        return roles_of(reading.weights, frozen)

    def diagnosis(self) -> Diagnosis:
        found = [one for check in self._checks for one in check.findings]
        found.sort(key=lambda one: one.index)
        return Diagnosis(self._title, found, np.array(self._losses))


def examine(title: str, readings: Iterable[Reading]) -> Diagnosis:
    examiner = Examiner(title)
    for reading in readings:
        examiner.see(reading)
    return examiner.diagnosis()
