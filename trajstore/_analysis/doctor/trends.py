"""Things that last: what should move and does not, and what should not and does."""

from dataclasses import dataclass, replace

import numpy as np

from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Step
from trajstore._analysis.stats_reader import ratio
from trajstore._base import text

# A few roundings of a float32.
_VANISHED = 1e-6
_STILL_STEPPED = "Does an optimizer still step it, with an old gradient?"
_STREAK = 5


class Repeats:
    """Neighbouring frames with the very same weights."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._twin: str | None = None

    def see(self, step: Step) -> None:
        now, previous = step.now, step.previous
        if step.may_rest:
            return
        alike = now.places.size and step.is_sound.all() and not step.has_learned
        # Weights that have all become NaN are another check's business.
        if (
            previous is None
            or not alike
            or len(previous) != len(step.frame)
            or now.non_finite.all()
        ):
            self._twin = None
            return
        but = ", but for running statistics," if now.moved.any() else ""
        same = f"it and all other weights{but} are those of frame {{!r}}"
        if self._twin is None:
            self._twin = previous.label
            message = f"{same.format(self._twin)}."
            tensor = now.weights.names[int(np.argmax(step.roles.learned))]
            self.findings.append(finding("identical", step.frame, tensor, message))
        else:
            message = f"{same.format(self._twin)}, up to frame {step.frame.label!r}."
            self.findings[-1] = replace(self.findings[-1], message=message)


class FrozenMoves:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._reported: set[str] = set()

    def see(self, step: Step) -> None:
        now = step.now
        moving = np.flatnonzero(step.roles.frozen & step.was_frozen & now.moved)
        new = [i for i in moving if now.weights.names[i] not in self._reported]
        if new and step.is_training:
            self._reported.update(now.weights.names[i] for i in new)
            is_keras = step.frame.reader.models()
            cause = "Was the model compiled again after freezing?" if is_keras else _STILL_STEPPED
            message = (
                f"its layer is frozen, yet it changed by {now.update_ratio[new[0]]:.3g} of its "
                f"norm.{and_others(len(new))} {cause}"
            )
            self.findings.append(
                finding("frozen moves", step.frame, now.weights.names[new[0]], message)
            )


@dataclass
class _Stall:
    """A layer's run of frames with next to no update."""

    frame: str
    index: int
    tensor: str
    frames: int = 0
    largest: float = 0.0


class Stalls:
    """By layer, since some tensors rightly get no gradient: an attention key's bias, for one."""

    def __init__(self) -> None:
        self._current: dict[str, _Stall] = {}
        self._first_long: dict[str, _Stall] = {}
        self._ever_moved: set[str] = set()
        self._top_rate = 0.0

    def see(self, step: Step) -> None:
        now = step.now
        weights = step.now.weights
        rate = step.frame.info.metrics.get("learning_rate")
        self._top_rate = max(self._top_rate, rate or 0)
        decayed = rate is not None and rate < self._top_rate / 100
        if not step.is_training or not step.has_learned or not step.is_sound.all():
            return
        learned = step.roles.learned
        moved, trainable = (
            weights.by_layer(mask) > 0 for mask in (now.moved & learned, step.roles.trainable)
        )
        size = ratio(
            weights.by_layer(now.update * learned), weights.by_layer(now.norm_before * learned)
        )
        # A tolerance can hide a small update, and plain arrays may be frozen on purpose.
        stalled = np.where(
            moved, (size < _VANISHED) & (step.frame.info.tolerance is None), trainable
        )
        going_on = {}
        for number in np.flatnonzero(stalled):
            layer = weights.layers[number]
            if decayed and (moved[number] or layer in self._ever_moved):
                continue
            if (stall := self._current.get(layer)) is None:
                tensor = weights.names[int(np.argmax((weights.layer_numbers == number) & learned))]
                stall = _Stall(step.frame.label, step.frame.index, tensor)
            stall.frames, stall.largest = stall.frames + 1, max(stall.largest, size[number])
            going_on[layer] = stall
            if stall.frames >= _STREAK:
                self._first_long.setdefault(layer, stall)
        self._current = going_on
        if len(self._ever_moved) < len(weights.layers) or (now.places < 0).any():
            self._ever_moved.update(weights.layers[number] for number in np.flatnonzero(moved))

    @property
    def findings(self) -> list[Finding]:
        stalls = {**self._current, **self._first_long}
        never = [stall for layer, stall in stalls.items() if layer not in self._ever_moved]
        faded = [stall for layer, stall in self._first_long.items() if layer in self._ever_moved]
        found = []
        for stall in never:
            frames = text.plural(stall.frames, "frame")
            message = f"its layer is trainable, yet has not changed in {frames}."
            found.append(_finding("never moves", stall, f"{message} Is it cut off from the loss?"))
        for index in dict.fromkeys(stall.index for stall in faded):
            first, *others = (stall for stall in faded if stall.index == index)
            how = (
                f"moved by at most {first.largest:.2g} of its norm"
                if first.largest
                else "stood still"
            )
            message = (
                f"for {text.plural(first.frames, 'frame')} its layer {how}."
                f"{and_others(len(others) + 1, 'layer')} Are its units dead or saturated?"
            )
            found.append(_finding("vanishing", first, message))
        return found


def _finding(kind: str, stall: _Stall, message: str) -> Finding:
    return Finding(kind, stall.frame, stall.index, stall.tensor, message)
