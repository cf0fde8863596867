"""Checks for faults that last: weights that should move and do not, or the reverse."""

from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Move, Step, spacing_of
from trajstore._analysis.stats_reader import ratio
from trajstore._base import text

# A few roundings of a float32.
_VANISHED = 1e-6
_OF_THE_RATE = 1e-2  # an update is only as large as the learning rate lets it be
_ROUNDINGS = 4
_STILL_STEPPED = "Does an optimizer still step it, with an old gradient?"
_NOT_COMPILED = "Was the model compiled again after freezing?"
_STREAK = 5


class Repeats:
    """Finds neighbouring frames that have identical weights."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._twin: str | None = None

    def see(self, step: Step) -> None:
        now = step.now
        # Weights that have all become NaN are another check's business.
        alike = step.is_sound.all(1) & ~step.has_learned & ~now.non_finite.all(1)
        for row, move in enumerate(step.moves):
            if move.may_rest:
                continue
            if move.previous is not None and alike[row] and len(move.previous) == len(move.frame):
                self._report(step, row, move.previous.label)
            else:
                self._twin = None

    def _report(self, step: Step, row: int, previous: str) -> None:
        frame = step.moves[row].frame
        but = ", but for running statistics," if step.now.moved[row].any() else ""
        same = f"all weights{but} are those of frame {{!r}}"
        if self._twin is None:
            self._twin = previous
            self.findings.append(finding("identical", frame, None, f"{same.format(previous)}."))
        else:
            message = f"{same.format(self._twin)}, up to frame {frame.label!r}."
            self.findings[-1] = replace(self.findings[-1], message=message)


def _recast(move: Move) -> set[str]:
    """Name the tensors that `dtype` has rounded in only one of two frames."""
    frames = (one for one in (move.frame, move.previous) if one is not None)
    rounded = [{spec.name for spec in one.specs() if spec.original} for one in frames]
    return rounded[0] ^ rounded[-1]


class FrozenMoves:
    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._reported: set[str] = set()

    def see(self, step: Step) -> None:
        now, names = step.now, step.now.weights.names
        moving = step.roles.frozen & step.was_frozen & now.moved
        for row in np.flatnonzero(moving.any(1) & step.is_training):
            known = self._reported | _recast(step.moves[row])
            if new := [i for i in np.flatnonzero(moving[row]) if names[i] not in known]:
                self._reported.update(names[i] for i in new)
                frame, change = now.frames[row], now.update_ratio[row, new[0]]
                cause = _NOT_COMPILED if frame.reader.models() else _STILL_STEPPED
                message = (
                    f"its layer is frozen, yet it changed by {change:.3g} of its "
                    f"norm.{and_others(len(new))} {cause}"
                )
                self.findings.append(finding("frozen moves", frame, names[new[0]], message))


@dataclass
class _Stall:
    """Consecutive frames in which a layer hardly changes."""

    frame: str
    index: int
    tensor: str
    frames: int = 0
    largest: float = 0.0


class Stalls:
    """Finds layers that stop moving.

    It looks at whole layers, since some tensors rightly get no gradient, such as an attention key's
    bias.
    """

    def __init__(self) -> None:
        self._current: dict[str, _Stall] = {}
        self._first_long: dict[str, _Stall] = {}
        self._ever_moved: set[str] = set()
        self._top_rate = 0.0

    def see(self, step: Step) -> None:
        now, weights, learned = step.now, step.now.weights, step.roles.learned
        moved = weights.by_layer(now.moved & learned)
        size = ratio(*(weights.by_layer(x * learned) for x in (now.update, now.norm_before)))
        # A tolerance can hide a small update, and plain arrays may be frozen on purpose.
        is_exact = [[frame.info.tolerance is None] for frame in now.frames]
        trainable = weights.by_layer(step.roles.trainable)
        rates = np.array(
            [[frame.info.metrics.get("learning_rate", np.inf)] for frame in now.frames]
        )
        least = np.fmin(_VANISHED, _OF_THE_RATE * rates)
        # At a tiny rate, a step rounds to nothing in weights near 1, such as a norm layer's.
        spacing = spacing_of(weights)
        too_fine = weights.by_layer(rates < _ROUNDINGS * spacing * abs(now.figure("mean")))
        stalled = np.where(moved, (size < least) & is_exact, trainable) & ~too_fine
        counts = (step.has_learned & step.is_sound.all(1) & step.is_training).tolist()
        has_stalls, noted = np.any(stalled, 1).tolist(), None
        for row, frame in enumerate(now.frames):
            rate = frame.info.metrics.get("learning_rate")
            self._top_rate = max(self._top_rate, rate or 0)
            if not counts[row]:
                continue
            decayed, going_on = rate is not None and rate < self._top_rate / 100, {}
            for number in np.flatnonzero(stalled[row]) if has_stalls[row] else ():
                layer = weights.layers[number]
                if decayed and (moved[row, number] or layer in self._ever_moved):
                    continue
                if (stall := self._current.get(layer)) is None:
                    first = int(np.argmax((weights.layer_numbers == number) & learned))
                    stall = _Stall(frame.label, frame.index, weights.names[first])
                stall.frames += 1
                stall.largest, going_on[layer] = max(stall.largest, size[row, number]), stall
                if stall.frames >= _STREAK:
                    self._first_long.setdefault(layer, stall)
            self._current = going_on
            if noted != (noted := moved[row].tobytes()):
                self._ever_moved.update(compress(weights.layers, moved[row]))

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
