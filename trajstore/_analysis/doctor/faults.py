"""Things that happen at one moment: a NaN, a blow-up, a jump."""

import math
from collections import deque

import numpy as np

from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Step
from trajstore._analysis.losses import is_loss, logged_loss
from trajstore._analysis.tensor_diff import widen

# An update is a spike if it is this many times the largest of the last few.
_SPIKE, _SPIKE_AT_A_RESUME, _RECENT, _ENOUGH = 10, 5, 16, 3
_NOTICEABLE = 0.05


class NonFinite:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._masked = np.empty(0)  # how many infinities each tensor had from its start
        self._weights_broken = False
        self._broken_losses: set[str] = set()

    def see(self, step: Step) -> None:
        now = step.now
        self._masked = masked = step.carry(self._masked, 0)
        for i in np.flatnonzero((now.places < 0) & (now.non_finite > 0)):
            masked[i] = np.isinf(widen(step.frame[now.weights.names[i]])).sum()
        broken = now.non_finite > masked
        if broken.any() and not self._weights_broken:
            self._report(step, broken)
        self._weights_broken = bool(broken.any())
        for name, loss in step.frame.info.metrics.items():
            if math.isfinite(loss):
                self._broken_losses.discard(name)
            elif is_loss(name):
                if not (self._broken_losses or self._weights_broken):
                    message = f"{name!r} is {loss}, though the weights are finite."
                    self.findings.append(
                        finding("non-finite", step.frame, step.most_moved, message)
                    )
                self._broken_losses.add(name)

    def _report(self, step: Step, broken: np.ndarray) -> None:
        now, first = step.now, int(np.argmax(broken))
        message = (
            f"{now.non_finite[first]:,.0f} of its {now.weights.sizes[first]:,.0f} values are "
            f"NaN or infinite.{and_others(int(broken.sum()))}"
        )
        if step.previous is not None:
            message += f" The last frame without any is {step.previous.label!r}."
        self.findings.append(finding("non-finite", step.frame, now.weights.names[first], message))


class Leaps:
    """Updates that are far too large, and weights that are not the last frame's."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._recent = np.empty((0, _RECENT))  # each tensor's updates; NaN where it had none
        self._quiet_for = _RECENT
        self._doublings = 0

    def see(self, step: Step) -> None:
        now = step.now
        self._recent = recent = step.carry(self._recent, math.nan)
        if step.starts_elsewhere and step.previous is not None:
            parent = step.frame.info.fields.parent
            source = "weights new to this history" if parent is None else f"frame {parent.label!r}"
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
        if not (hit := spiking | huge).any() and self._keeps_growing(step):
            hit = step.size == step.size.max()
        if hit.any():
            if self._quiet_for >= _ENOUGH:
                self._report(step, hit, times)
            self._quiet_for = 0
        else:
            self._quiet_for += 1
        recent[:, :-1] = recent[:, 1:]
        recent[:, -1] = np.where(step.is_sound, pace, math.nan)

    def _keeps_growing(self, step: Step) -> bool:
        """Whether the weights' norm has at least doubled in each of the last few frames."""
        usable = step.is_sound & step.roles.learned
        now, before = (math.hypot(*x[usable]) for x in (step.now.norm, step.now.norm_before))
        self._doublings = self._doublings + 1 if now > 2 * before > 0 else 0
        return self._doublings > _ENOUGH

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
        self.findings.append(finding(kind, step.frame, step.now.weights.names[worst], message))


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
        low, high = min(self._recent, default=loss), max(self._recent, default=loss)
        # Late batches are noisy around almost nothing: it must undo much of the training too.
        undoes = loss > self._first - abs(self._first) / 2
        leaps = len(self._recent) >= _ENOUGH and loss - high > max(abs(high), 2 * (high - low)) > 0
        # A loss that climbs steadily takes the recent ones along.
        runs_away = low > 0 and loss > _SPIKE * self._first >= high
        spike = (undoes and leaps) or runs_away
        if spike and not self._spiking:
            message = f"the loss is {loss:.4g}, and was from {low:.4g} to {high:.4g} before."
            if (logged := logged_loss(step.frame.info)) != loss:
                message += f" Keras's running mean shows only {logged:.4g}."
            self.findings.append(finding("loss spike", step.frame, step.most_moved, message))
        self._spiking = spike
        self._recent.append(loss)
