"""Finding, by digests alone, frames of a series that repeat a distant one or mix two steps."""

import math
from collections import Counter
from itertools import compress

import numpy as np

from trajstore._analysis.doctor.findings import Finding, and_others, finding
from trajstore._analysis.doctor.step import Step, spacing_of
from trajstore._history.stored import StoredFrame

# A smaller tensor, or one that moved by fewer roundings, may come back to its values by itself.
_LEAST_VALUES, _LEAST_ROUNDINGS = 64, 8
_MOST_DIGESTS = 1 << 20
_LEAP = 1.3  # times the update before a repeat: training has not gone on from the repeated weights


class Mixups:
    def __init__(self) -> None:
        self._found: list[Finding] = []
        self._pauses: list[tuple[StoredFrame, list[str]]] = []  # each with its tensors
        self._times_still: Counter[str] = Counter()
        self._seen: dict[tuple[str, int], str] = {}  # the last frame with a tensor's values
        self._usual = math.nan  # the last ordinary update
        # A repeat that may be a restore, until the next frame tells.
        self._doubtful: Finding | None = None
        self._has_moved, self._has_paused = np.empty(0, bool), np.empty(0, bool)

    @property
    def findings(self) -> list[Finding]:
        found = list(self._found)
        for frame, paused in self._pauses:
            # One that rests more often does so by design, as a target network does.
            if names := [name for name in paused if self._times_still[name] == 1]:
                message = (
                    "it stands still in this frame alone, while others move, so it may be of the "
                    f"step before.{and_others(len(names))}"
                )
                found.append(finding("mixed", frame, names[0], message))
        return found

    def see(self, step: Step) -> None:
        now, weights = step.now, step.now.weights
        self._has_moved, self._has_paused = (
            step.carry(one, False) for one in (self._has_moved, self._has_paused)
        )
        # A recorder takes all of a frame from the live model, so whatever it repeats was restored.
        rows = [row for row, frame in enumerate(now.frames) if frame.info.fields.fit is None]
        if not rows:
            return
        low, high = now.figure("min"), now.figure("max")
        spacing = spacing_of(weights)
        counted = step.roles.learned & (weights.sizes >= _LEAST_VALUES) & (low < high)
        moving = counted & (now.update > _LEAST_ROUNDINGS * spacing * np.fmax(-low, high))
        totals = step.total(now.update)
        for row in rows:
            self._see(step, row, counted[row], moving[row] & now.moved[row], totals[row])

    def _see(
        self, step: Step, row: int, counted: np.ndarray, moving: np.ndarray, update: float
    ) -> None:
        now, (frame, previous, *_) = step.now, step.moves[row]
        keys = list(zip(now.weights.names, now.given[row].tolist(), strict=True))
        if self._doubtful and update > _LEAP * self._usual:
            self._found.append(self._doubtful)
        self._doubtful = None
        twins = {
            keys[at][0]: self._seen[keys[at]]
            for at in np.flatnonzero(moving)
            if keys[at] in self._seen
        }
        if twins and step.is_training and frame.info.fields.parent is None:
            self._report(frame, twins, is_whole=len(twins) == moving.sum())
        elif moving.any():
            self._usual = update
        late = self._has_paused & moving
        still = counted & ~now.moved[row] & moving.any()
        if previous is not None and frame.info.fields.source:
            self._times_still.update(compress(now.weights.names, still))
            if late.any():
                self._pauses.append((previous, list(compress(now.weights.names, late))))
        self._has_paused = self._has_moved & still
        self._has_moved = moving
        if len(self._seen) < _MOST_DIGESTS:
            self._seen.update((keys[at], frame.label) for at in np.flatnonzero(counted))

    def _report(self, frame: StoredFrame, twins: dict[str, str], *, is_whole: bool) -> None:
        tensor, other = next(iter(twins.items()))
        if is_whole and len(set(twins.values())) == 1:
            message = f"its weights are those of frame {other!r}, so one of the two is misplaced."
            repeat = finding("repeat", frame, None, message)
            if frame.info.fields.source:
                self._found.append(repeat)
            else:
                self._doubtful = repeat
        else:
            message = (
                f"it has the same values in frame {other!r}, unlike other tensors, so one of the "
                f"two frames mixes two steps.{and_others(len(twins))}"
            )
            self._found.append(finding("mixed", frame, tensor, message))
