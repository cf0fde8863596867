"""Checks for faults that happen at one moment: a NaN, an explosion, a jump."""

import math
from collections import deque

import numpy as np

from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Move, Step
from trajstore._analysis.losses import is_loss, logged_loss
from trajstore._analysis.stats_reader import Breakage

# An update is a spike if it is this many times the largest of the last few.
_SPIKE, _SPIKE_AT_A_RESUME, _RECENT, _ENOUGH = 10, 5, 16, 3
_NOTICEABLE = 0.05


class NonFinite:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._breakage, self._weights_broken = Breakage(), False
        self._broken_losses: set[str] = set()

    def see(self, step: Step) -> None:
        broken = self._breakage.read(step.now)
        for row, is_broken in enumerate(np.any(broken, 1).tolist()):
            if is_broken and not self._weights_broken:
                self._report(step, row, broken[row])
            self._weights_broken = is_broken
            self._see_losses(step, row)

    def _see_losses(self, step: Step, row: int) -> None:
        frame = step.moves[row].frame
        for name, loss in frame.info.metrics.items():
            if math.isfinite(loss):
                self._broken_losses.discard(name)
            elif is_loss(name):
                if not (self._broken_losses or self._weights_broken):
                    message = f"{name!r} is {loss}, though the weights are finite."
                    self.findings.append(
                        finding("non-finite", frame, step.most_moved(row), message)
                    )
                self._broken_losses.add(name)

    def _report(self, step: Step, row: int, broken: np.ndarray) -> None:
        now, move, first = step.now, step.moves[row], int(np.argmax(broken > 0))
        masked = ", besides its mask" if broken[first] < now.non_finite[row, first] else ""
        message = (
            f"{broken[first]:,.0f} of its {now.weights.sizes[first]:,.0f} values are "
            f"NaN or infinite{masked}.{and_others(int(np.count_nonzero(broken)))}"
        )
        if move.previous is not None:
            message += f" The last frame without any is {move.previous.label!r}."
        self.findings.append(finding("non-finite", move.frame, now.weights.names[first], message))


class Leaps:
    """Finds updates that are far too large, and fits that start from unexpected weights."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent = np.empty((0, _RECENT))  # each tensor's updates; NaN where it had none
        self._quiet_for = _RECENT
        self._doublings = 0

    def see(self, step: Step) -> None:
        self._recent = step.carry(self._recent, math.nan)
        frame, previous = step.moves[0][:2]
        if step.starts_elsewhere and previous is not None:
            parent = frame.info.fields.parent
            source = "weights new to this history" if parent is None else f"frame {parent.label!r}"
            message = f"this fit starts from {source}, not from frame {previous.label!r}."
            self.findings.append(finding("jump", frame, step.most_moved(0), message))
            self._recent[:] = math.nan
        if not step.is_training:
            return
        steps = np.array([[move.steps or math.nan] for move in step.moves], np.float64)
        # Frames need not be evenly spaced. Assume a growth with the steps that lies between a
        # random walk's and a straight line's.
        times = self._times_the_recent(step, step.now.update / np.fmax(steps, 1) ** 0.75)
        limits = [[_SPIKE_AT_A_RESUME if move.is_resume else _SPIKE] for move in step.moves]
        # Healthy steps add up like a random walk, and none is half the size of the weights.
        huge = step.size > np.where(np.isnan(steps), 10, np.maximum(1, np.sqrt(steps) / 2))
        hits, before = (times > limits) | huge, step.total(step.now.norm_before)
        doubled = ((step.total(step.now.norm) > 2 * before) & (before > 0)).tolist()
        for row, is_hit in enumerate(np.any(hits, 1).tolist()):
            if not is_hit:
                self._doublings = self._doublings + 1 if doubled[row] else 0
                if is_hit := self._doublings > _ENOUGH:
                    hits[row] = step.size[row] == step.size[row].max()
            if is_hit and self._quiet_for >= _ENOUGH:
                self._report(step, row, hits[row], times[row])
            self._quiet_for = 0 if is_hit else self._quiet_for + 1

    def _times_the_recent(self, step: Step, pace: np.ndarray) -> np.ndarray:
        """Divide each update by the largest of the last few.

        The result is 0 if the update is small, or too few earlier ones are known.
        """
        paces = np.concatenate([self._recent, np.where(step.is_sound, pace, math.nan).T], 1)
        self._recent, times = paces[:, -_RECENT:], np.zeros(pace.shape)
        rows, columns = np.nonzero(step.size > _NOTICEABLE)
        recent = paces[columns[:, None], rows[:, None] + np.arange(_RECENT)]
        found = pace[rows, columns] / np.fmax.reduce(recent, 1)
        times[rows, columns] = np.where((recent > 0).sum(1) >= _ENOUGH, found, 0)
        return times

    def _report(self, step: Step, row: int, hit: np.ndarray, times: np.ndarray) -> None:
        move, worst = step.moves[row], int(np.argmax(np.where(hit, step.size[row], -1)))
        message = f"its update is {step.size[row, worst]:.3g} times the size of the weights"
        if 2 < times[worst] < 1e9:
            message += f", and {times[worst]:,.0f} times its recent largest"
        message += f".{and_others(int(hit.sum()))}"
        if move.is_resume:
            message += " A fit begins here: was the optimizer's state lost, or the rate raised?"
        else:
            message += " Is the learning rate too high, or a batch bad?"
        kind = "jump" if move.is_resume else "exploding"
        self.findings.append(finding(kind, move.frame, step.now.weights.names[worst], message))


class LossSpikes:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent: deque[float] = deque(maxlen=4 * _RECENT)
        self._first = math.nan
        self._spiking = False

    def see(self, step: Step) -> None:
        for row, move in enumerate(step.moves):
            self._see(step, row, move)

    def _see(self, step: Step, row: int, move: Move) -> None:
        if move.is_resume or step.starts_elsewhere:  # it may have another loss, or other data
            self._recent.clear()
        if not math.isfinite(loss := move.loss):
            return
        if not self._recent:
            self._first = loss
        low, high = min(self._recent, default=loss), max(self._recent, default=loss)
        # Late losses are tiny and noisy, so a spike must also undo much of the training.
        undoes = loss > self._first - abs(self._first) / 2
        leaps = len(self._recent) >= _ENOUGH and loss - high > max(abs(high), 2 * (high - low)) > 0
        # A loss that climbs steadily takes the recent ones along.
        runs_away = low > 0 and loss > _SPIKE * self._first >= high
        spike = (undoes and leaps) or runs_away
        if spike and not self._spiking:
            message = f"the loss is {loss:.4g}, and was from {low:.4g} to {high:.4g} before."
            if (logged := logged_loss(move.frame.info)) != loss:
                message += f" Keras's running mean shows only {logged:.4g}."
            self.findings.append(finding("loss spike", move.frame, step.most_moved(row), message))
        self._spiking = spike
        self._recent.append(loss)
