"""Things that happen at one moment: a NaN, a blow-up, a jump."""

import math
from collections import deque

import numpy as np

from trajstore._analysis.change import widen
from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Step

# An update is a spike if it is this many times the largest of the last few.
_SPIKE, _SPIKE_AT_A_RESUME, _RECENT, _ENOUGH = 10, 5, 16, 3
_NOTICEABLE = 0.05


class NonFinite:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._weights_broken = self._loss_broken = False

    def see(self, step: Step) -> None:
        now = step.now
        more = now.non_finite > step.non_finite_before
        for i in np.flatnonzero((now.places < 0) & (now.non_finite > 0)):
            # Infinities that are there from the start are a mask.
            with np.errstate(all="ignore"):
                more[i] = np.isnan(widen(step.frame[now.roster.names[i]])).any()
        if more.any() and not self._weights_broken:
            first = int(np.argmax(more))
            message = (
                f"{now.non_finite[first]:,.0f} of its {now.roster.sizes[first]:,.0f} values are "
                f"NaN or infinite.{and_others(int(more.sum()))}"
            )
            if step.previous is not None:
                message += f" The last frame without any is {step.previous.label!r}."
            self.findings.append(
                finding("non-finite", step.frame, now.roster.names[first], message)
            )
        self._weights_broken = bool(more.any() or (self._weights_broken and now.non_finite.any()))
        loss = step.frame._entry.metrics.get("loss")
        if loss is not None:
            if not (math.isfinite(loss) or self._loss_broken or self._weights_broken):
                message = f"the loss is {loss}, though the weights are still finite."
                self.findings.append(finding("non-finite", step.frame, step.most_moved, message))
            self._loss_broken = not math.isfinite(loss)


class Leaps:
    """Updates that are far too large, and weights that are not the last frame's."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent = np.empty((0, _RECENT))  # each tensor's updates; NaN where it had none
        self._quiet_for = _RECENT

    def see(self, step: Step) -> None:
        now = step.now
        self._recent = recent = step.carry(self._recent, math.nan)
        if step.starts_elsewhere and step.previous is not None:
            parent = step.frame.parent
            source = "weights new to this history" if parent is None else f"frame {parent!r}"
            message = f"this fit starts from {source}, not from frame {step.previous.label!r}."
            self.findings.append(finding("jump", step.frame, step.most_moved, message))
            recent[:] = math.nan
        if not step.is_training:
            return
        # Between a random walk and a straight line: frames need not be evenly spaced.
        pace = now.update / (step.count or 1) ** 0.75
        known = (recent > 0).sum(1) >= _ENOUGH
        with np.errstate(all="ignore"):
            times = np.where(known & (step.size > _NOTICEABLE), pace / np.fmax.reduce(recent, 1), 0)
        spiking = times > (_SPIKE_AT_A_RESUME if step.is_resume else _SPIKE)
        # Healthy steps add up like a random walk, and none is half the size of the weights.
        huge = step.size > (10 if step.count is None else max(1, math.sqrt(step.count) / 2))
        if (hit := spiking | huge).any():
            if self._quiet_for >= _ENOUGH:
                self._report(step, hit, times)
            self._quiet_for = 0
        else:
            self._quiet_for += 1
        recent[:, :-1] = recent[:, 1:]
        recent[:, -1] = np.where(step.is_sound, pace, math.nan)

    def _report(self, step: Step, hit: np.ndarray, times: np.ndarray) -> None:
        worst = int(np.argmax(np.where(hit, step.size, -1)))
        message = f"its update is {step.size[worst]:.3g} times the size of the weights"
        if 2 < times[worst] < 1e9:
            message += f", and {times[worst]:,.0f} times its recent largest"
        message += f".{and_others(int(hit.sum()))}"
        if step.is_resume:
            message += " A fit begins here: was the optimizer's state lost, or the rate raised?"
        else:
            message += " Is the learning rate too high, or a batch bad?"
        kind = "jump" if step.is_resume else "exploding"
        self.findings.append(finding(kind, step.frame, step.now.roster.names[worst], message))


class LossSpikes:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent: deque[float] = deque(maxlen=4 * _RECENT)
        self._first = math.nan
        self._spiking = False

    def see(self, step: Step) -> None:
        if step.is_resume or step.starts_elsewhere:  # it may have another loss, or other data
            self._recent.clear()
        if not math.isfinite(loss := step.loss):
            return
        if not self._recent:
            self._first = loss
        spike = False
        if len(self._recent) >= _ENOUGH:
            low, high = min(self._recent), max(self._recent)
            # Late batches are noisy around almost nothing: it must undo much of the training too.
            undoes = loss > self._first - abs(self._first) / 2
            spike = undoes and loss - high > max(abs(high), 2 * (high - low)) > 0
        if spike and not self._spiking:
            message = f"the loss is {loss:.4g}, and was at most {high:.4g} in recent frames."
            if (logged := step.frame._entry.metrics["loss"]) != loss:
                message += f" Keras's running mean shows only {logged:.4g}."
            self.findings.append(finding("loss spike", step.frame, step.most_moved, message))
        self._spiking = spike
        self._recent.append(loss)
