"""Finding a loss that leaps, by the measure of the run's own noise."""

import math
import statistics
from collections import deque
from collections.abc import Sequence

from trajstore._analysis.doctor.between import Between, when
from trajstore._analysis.doctor.findings import Finding, finding
from trajstore._analysis.doctor.step import Step
from trajstore._analysis.losses import logged_loss
from trajstore._history.logs import Logged
from trajstore._history.stored import StoredFrame

_RECENT, _FOR_A_LEVEL, _FOR_THE_NOISE, _ENOUGH = 64, 5, 8, 3  # losses
_LONGEST_SPIKE = 16  # after so many losses, it is the run's new level
# A rise must be so many times the usual step between losses, and the largest recent rise.
_TIMES_THE_NOISE, _TIMES_THE_RISES = 10, 3
# And so much of the loss, and of what training has gained: late losses are tiny and noisy.
_OF_THE_LOSS, _OF_THE_GAIN = 0.25, 0.1
_RUNS_AWAY = 10


class LossSpikes:
    def __init__(self, between: Between) -> None:
        self.findings: list[Finding] = []
        self._between = between
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._rises: deque[float] = deque(maxlen=_RECENT)
        self._steps: deque[float] = deque(maxlen=_RECENT)
        self._spike: list[float] = []
        self._first = math.nan

    def see(self, step: Step) -> None:
        for move in step.moves:
            if move.is_resume or step.starts_elsewhere:  # it may have another loss, or other data
                for known in (self._recent, self._rises, self._steps, self._spike):
                    known.clear()
            moments = self._between.before.get(move.frame.info.id, [])
            self.see_logged(move.frame, moments, is_after=False)
            if not (moments and moments[-1].has_values):
                self._see(move.frame, move.loss, "")

    def see_logged(self, frame: StoredFrame, moments: Sequence[Logged], *, is_after: bool) -> None:
        for one in moments:
            self._see(frame, logged_loss(one), when(one, is_after=is_after))

    def _see(self, frame: StoredFrame, loss: float, moment: str) -> None:
        if not math.isfinite(loss):
            return
        if not self._recent:
            self._first = loss
        if not self._is_spike(loss):
            self._spike.clear()
            self._take(loss)
            return
        if not self._spike:
            self._report(frame, loss, moment)
        # A spike is kept out of the measure of noise, or it would hide the next one.
        self._spike.append(loss)
        if len(self._spike) >= _LONGEST_SPIKE:
            for one in self._spike[:-1]:
                self._take(one)
            del self._spike[:-1]

    def _level(self) -> float:
        count = min(_FOR_A_LEVEL, len(self._recent))
        return statistics.median(self._recent[-back] for back in range(1, count + 1))

    def _take(self, loss: float) -> None:
        if self._recent:
            self._rises.append(loss - self._level())
            self._steps.append(abs(loss - self._recent[-1]))
        self._recent.append(loss)

    def _is_spike(self, loss: float) -> bool:
        if not self._recent or loss <= (level := self._level()):
            return False
        rise, first = loss - level, self._first
        if (
            len(self._rises) >= _FOR_THE_NOISE
            and rise > max(_OF_THE_LOSS * abs(level), _OF_THE_GAIN * (first - level))
            and rise > _TIMES_THE_RISES * max(self._rises)
            and rise > _TIMES_THE_NOISE * statistics.median(self._steps)
        ):
            return True
        # With too few losses to know the noise, it must leap far, and undo much of the training.
        low, high = min(self._recent), max(self._recent)
        leaps = len(self._recent) >= _ENOUGH and loss - high > max(abs(high), 2 * (high - low)) > 0
        # A loss that climbs steadily takes the recent ones along.
        runs_away = low > 0 and loss > _RUNS_AWAY * first >= high
        return (leaps and loss > first - abs(first) / 2) or runs_away

    def _report(self, frame: StoredFrame, loss: float, moment: str) -> None:
        last = list(self._recent)[-_LONGEST_SPIKE:]
        message = f"the loss is {loss:.4g}{moment}, "
        message += f"and was from {min(last):.4g} to {max(last):.4g} before."
        if not moment and (logged := logged_loss(frame.info)) != loss:
            message += f" Keras's running mean shows only {logged:.4g}."
        self.findings.append(finding("loss spike", frame, None, message))
