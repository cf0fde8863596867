"""Checks for faults that happen at one moment: a NaN, an explosion, a jump."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trajstore._analysis.doctor.between import Between, when
from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Step
from trajstore._analysis.losses import is_loss
from trajstore._analysis.stats_reader import Breakage
from trajstore._history.logs import Logged
from trajstore._history.stored import StoredFrame

# An update is a spike if it is this many times the largest of the last few.
_SPIKE, _SPIKE_AT_A_RESUME, _RECENT, _ENOUGH = 10, 5, 16, 3
_NOTICEABLE = 0.05


class NonFinite:
    def __init__(self, between: Between) -> None:
        self._between = between
        self.findings: list[Finding] = []
        self._breakage, self._weights_broken = Breakage(), False
        self._broken_losses: set[str] = set()
        self._known, self._steady_for = np.empty(0, bool), 0

    def see(self, step: Step) -> None:
        broken, known = self._breakage.read(step.now), step.carry(self._known, False)
        for row, is_broken in enumerate(np.any(broken, 1).tolist()):
            is_new = (broken[row] > 0) & ~known
            # What breaks soon after a fault has only caught it from there.
            if is_new.any() and (not self._weights_broken or self._steady_for >= _ENOUGH):
                self._report(step, row, broken[row] * is_new)
            self._steady_for = 0 if is_new.any() else self._steady_for + 1
            known = self._known = broken[row] > 0
            self._weights_broken = is_broken
            frame = step.moves[row].frame
            self.see_logged(frame, self._between.before.get(frame.info.id, []), is_after=False)
            self._see_losses(frame, frame.info.metrics, ", though the weights are finite")

    def see_logged(self, frame: StoredFrame, moments: Sequence[Logged], *, is_after: bool) -> None:
        for one in moments:
            self._see_losses(frame, one.metrics, when(one, is_after=is_after))

    def _see_losses(self, frame: StoredFrame, metrics: Mapping[str, float], more: str) -> None:
        for name, loss in metrics.items():
            if math.isfinite(loss):
                self._broken_losses.discard(name)
            elif is_loss(name):
                if not (self._broken_losses or self._weights_broken):
                    message = f"{name!r} is {loss}{more}."
                    self.findings.append(finding("non-finite", frame, None, message))
                self._broken_losses.add(name)

    def _report(self, step: Step, row: int, broken: np.ndarray) -> None:
        now, move, first = step.now, step.moves[row], int(np.argmax(broken > 0))
        masked = ", besides its mask" if broken[first] < now.non_finite[row, first] else ""
        tensor: str | None = now.weights.names[first]
        counts = f"{broken[first]:,.0f} of its {now.weights.sizes[first]:,.0f} values"
        message = f"{counts} are NaN or infinite{masked}.{and_others(int((broken > 0).sum()))}"
        if (layers := np.count_nonzero(now.weights.by_layer(broken > 0))) > 1:
            message = (
                f"{np.count_nonzero(broken):,} tensors in {layers:,} layers have NaN or infinite "
                f"values, such as {tensor!r}. Where that began cannot be told from these frames."
            )
            tensor = None
        if move.previous is not None and not self._weights_broken:
            message += f" The last frame without any is {move.previous.label!r}."
        self.findings.append(finding("non-finite", move.frame, tensor, message))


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
            self.findings.append(finding("jump", frame, None, message))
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
