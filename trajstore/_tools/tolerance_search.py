"""Choosing a copy's tolerance by trial: the finest that fits, or the coarsest that keeps a score.

Nothing is assumed of the codec. The file that is handed over is the very one that was measured.
"""

import contextlib
import itertools
import math
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from trajstore._base import sizes, system, text
from trajstore._base.paths import temporary_beside
from trajstore._formats import opening
from trajstore._history.history import History
from trajstore._storage.location import Location
from trajstore._tools import copying
from trajstore._tools.copying import CopyPlan
from trajstore._tools.scoring import Check, Scores
from trajstore.errors import UsageError, UsageTypeError
from trajstore.trajectory.frame import Frame

# Ten to each power of ten, from 1e-7 to 0.8. A step is an index into these.
_DIGITS = (1, 1.25, 1.6, 2, 2.5, 3.2, 4, 5, 6.3, 8)
TOLERANCES = [float(f"{digits}e{power}") for power in range(-7, 0) for digits in _DIGITS]
_COARSEST = len(TOLERANCES) - 1
_USUAL = TOLERANCES.index(1e-3)
# Above this, a model's predictions are likely to change.
_RISKY = 0.1
# A trial goes on to this many times the limit, since a near miss tells best what to try next.
_OVERSHOOT = 1.5
_LONGEST_STRIDE = 15
# After this many estimates the sizes evidently follow no line, so the search bisects.
_MOST_ESTIMATES = 6
_SAMPLE_FRAMES = 5
_STEPS_TO_DOUBLE = 3


@dataclass(frozen=True)
class Goal:
    max_size: int | None
    score: Callable[[Frame], Any] | None
    within: float


@dataclass(frozen=True)
class Choice:
    tolerance: float | None
    why: str = ""
    trials: int = 0
    score_change: float | None = None


def goal(out: Location, tolerance: Any, max_size: Any, score: Any, within: Any) -> Goal | None:
    """Check the arguments and return the search's goal, or None if they ask for no search."""
    if (score is None) != (within is None):
        raise UsageError(
            f"{out}: `score` and `within` go together, as in score=accuracy, within=0.002; "
            f"found only `{'within' if score is None else 'score'}`."
        )
    if max_size is None and score is None:
        return None
    asked = "`score`" if max_size is None else "`max_size`"
    if tolerance is not None:
        raise UsageError(
            f"{out}: {asked} chooses the tolerance, so it cannot go with `tolerance`. Give one."
        )
    opening.require_packed(
        opening.features_by_name(out), out, f"hold the tolerance that {asked} chooses"
    )
    if score is not None:
        if not callable(score):
            raise UsageTypeError(
                f"{out}: `score` is a function of a frame, found {text.brief(score)}."
            )
        if isinstance(within, bool) or not isinstance(within, numbers.Real):
            raise UsageTypeError(f"{out}: expected a number for `within`, found {within!r:.80}.")
        if not 0 <= float(within) < math.inf:
            raise UsageError(f"{out}: `within` must be finite and at least 0, found {within}.")
    limit = None if max_size is None else sizes.parse(out.name, "max_size", max_size)
    return Goal(limit, score, float(within or 0))


class _Trials:
    """Writes copies at `path`. At most two are on disk: the latest, and the best so far."""

    def __init__(self, plan: CopyPlan, path: str, name: str, progress: bool, what: str) -> None:
        self.plan, self.path, self.name, self.progress = plan, path, name, progress
        self.count, self.title = 0, ""
        self._what, self._best = what, temporary_beside(path)

    def write(self, tolerance: float | None, stop_above: float | None = None) -> int:
        """Write a trial copy and return its size, which is an estimate if it was stopped early."""
        _remove(self.path)
        self.count += 1
        self.title = f"{self._what} {self.count}, " + (
            f"tolerance {tolerance:g}" if tolerance else "lossless"
        )
        done = copying.write(
            self.plan,
            Location(self.path, self.name),
            tolerance,
            self.title,
            self.progress,
            stop_above,
        )
        size = os.path.getsize(self.path)
        return size * self.plan.frames // done if done else size

    def check(self, scores: Scores) -> Check:
        return scores.check(Location(self.path, self.name), f"{self.title}: score")

    def keep(self) -> None:
        system.replace(self.path, self._best)

    def take_best(self) -> None:
        system.replace(self._best, self.path)

    def discard(self) -> None:
        _remove(self.path)
        _remove(self._best)


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        system.remove(path)


def write(plan: CopyPlan, goal: Goal, out: Location, progress: bool) -> Choice:
    """Leave the chosen copy at `out`, in a local folder that the caller clears away."""
    path, name = out.address, out.name
    trials = _Trials(plan, path, name, progress, "trial")
    scores = None if goal.score is None else Scores(plan, goal.score, goal.within, progress)
    if goal.max_size is None:
        assert scores
        choice = _by_score(trials, scores)
    else:
        choice = _by_size(trials, goal.max_size)
        if scores:
            choice = _with_score(trials, scores, choice)
        elif (choice.tolerance or 0) > _RISKY:
            text.warn(
                f"{name}: to fit, it took a tolerance of {choice.tolerance:g}, which is likely to "
                "change the model's predictions. Check them before you delete the source, or keep "
                "fewer frames."
            )
    return replace(choice, trials=trials.count)


def _by_size(trials: _Trials, max_size: int) -> Choice:
    state_bytes = trials.plan.state_bytes
    room, limit = max(max_size - state_bytes, 1), text.size(max_size)
    if (lossless := trials.write(None, room)) <= room:
        return Choice(None, f"The copy is lossless, as that fits in {limit}.")
    found: dict[int, int] = {}
    too_large, fits = -1, _COARSEST + 1
    step = _USUAL if max_size > state_bytes else _COARSEST
    while fits - too_large > 1:
        # The coarsest trial is never stopped early, so that an error can give the least size.
        stop_above = None if step == _COARSEST else _OVERSHOOT * room
        found[step] = trials.write(TOLERANCES[step], stop_above)
        if found[step] <= room:
            fits = step
            trials.keep()
        else:
            too_large = step
        step = min(max(_estimate(found, lossless, room, too_large, fits), too_large + 1), fits - 1)
    # Short floats lose whole bits, so their size can rise again until the tolerance has doubled.
    reach = _STEPS_TO_DOUBLE if _has_short_floats(trials.plan) else 0
    while finer := [step for step in range(max(fits - reach, 0), fits) if step not in found]:
        found[finer[0]] = trials.write(TOLERANCES[finer[0]], room)
        if found[finer[0]] <= room:
            fits = finer[0]
            trials.keep()
    if fits > _COARSEST:
        raise _too_large(trials, max_size, found[_COARSEST], state_bytes)
    trials.take_best()
    if trials.plan.source.size() <= room and _is_lossy(trials.plan):
        text.warn(
            f"{trials.name}: the source has a tolerance and fits in {limit} as it is, but a copy "
            f"fits only with a second one, of {TOLERANCES[fits]:g}. Copying the file adds no error."
        )
    why = f"Tolerance {TOLERANCES[fits]:g} is the finest that fits in {limit}."
    return Choice(TOLERANCES[fits], why)


def _estimate(found: dict[int, int], lossless: int, room: int, too_large: int, fits: int) -> int:
    """Estimate the step whose copy just fits, from a line through two of the known sizes."""
    known = {-1: lossless, **found}
    nearest = sorted(found, key=lambda step: abs(math.log(found[step] / room)))[:2]
    is_bounded = fits <= _COARSEST
    lines = [nearest] if len(nearest) == 2 else []
    lines.append([too_large, fits] if is_bounded else [-1, too_large])
    # Short floats hardly shrink before the tolerance reaches their own precision, so a line through
    # such sizes leads much too far.
    farthest = fits if is_bounded else too_large + _LONGEST_STRIDE
    for a, b in lines if len(found) < _MOST_ESTIMATES else ():
        # Size falls linearly at fine tolerances and geometrically at coarse ones, so interpolate
        # its square root.
        at_a, at_b, wanted = math.sqrt(known[a]), math.sqrt(known[b]), math.sqrt(room)
        if (slope := (at_b - at_a) / (b - a)) < 0:
            step = math.ceil(a + (wanted - at_a) / slope)
            if not is_bounded or too_large <= step <= fits:
                return min(step, farthest)
    return (too_large + fits) // 2 if is_bounded else farthest


def _has_short_floats(plan: CopyPlan) -> bool:
    """Return whether the last copied frame of any group has 16-bit floats."""
    last = (plan.source.of_group(group).frame(at[-1]) for group, at in plan.positions.items() if at)
    return any(spec.dtype in ("float16", "bfloat16") for frame in last for spec in frame.specs())


def _is_lossy(plan: CopyPlan) -> bool:
    groups = map(plan.source.archive.group, plan.positions)
    return any(info.tolerance for group in groups for info in group.infos())


def _too_large(trials: _Trials, max_size: int, archive_bytes: int, state_bytes: int) -> UsageError:
    least = archive_bytes + state_bytes
    states = f", of which {text.size(state_bytes)} are state files" if state_bytes else ""
    exact = ", name fewer as exact" if any(trials.plan.exact.values()) else ""
    return UsageError(
        f"{trials.name}: it cannot fit in {text.size(max_size)}. The least possible is "
        f"{sizes.rounded_up(least)}{states}, at the coarsest tolerance ({TOLERANCES[-1]:g}). "
        f"Keep fewer frames (--every, --last, --best){exact}, or allow more room."
    )


def _with_score(trials: _Trials, scores: Scores, choice: Choice) -> Choice:
    if not (check := trials.check(scores)).passed:
        noise = f" Two scores of one frame differ by {scores.noise:.3g}." if scores.noise else ""
        raise UsageError(
            f"{trials.name}: `max_size` and `score` cannot both be met. {choice.why} With it, "
            f"{check.fault}, and `within` is {scores.within:g}.{noise} Keep fewer frames, or "
            "allow more of either."
        )
    why = f"{choice.why} No score moves by more than {check.change:.3g}."
    return replace(choice, why=why, score_change=check.change)


def _by_score(trials: _Trials, scores: Scores) -> Choice:
    if scores.noise > scores.within:
        return _lossless(
            trials,
            f"two scores of the same frame differ by {scores.noise:.3g}, more than "
            f"{scores.within:g}. Make `score` deterministic, or allow more",
        )
    step, check = _coarsest(trials, scores, _first_step(trials, scores))
    if step < 0:
        return _lossless(
            trials,
            f"no tolerance that was tried keeps the score within {scores.within:g}. Even at "
            f"{TOLERANCES[0]:g}, {check.fault}",
        )
    trials.take_best()
    if not check.scored:
        why = "The copy is lossless, as it has no weights that a tolerance applies to."
        return Choice(None, why, score_change=0.0)
    if scores.raised:
        text.warn(f"{trials.name}: a trial was counted as failed, since {scores.raised}.")
    if step == _COARSEST and not check.change:
        text.warn(
            f"{trials.name}: no score moved at all, even at a tolerance of {TOLERANCES[step]:g}. "
            "Check that `score` uses the weights of the frame that it is given."
        )
    why = (
        f"Tolerance {TOLERANCES[step]:g} is the coarsest found that keeps the score within "
        f"{scores.within:g}. No score moves by more than {check.change:.3g}."
    )
    return Choice(TOLERANCES[step], why, score_change=check.change)


def _lossless(trials: _Trials, cause: str) -> Choice:
    text.warn(f"{trials.name}: the copy is lossless, as {cause}.")
    trials.write(None)
    return Choice(None, f"The copy is lossless, as {cause}.", score_change=0.0)


def _first_step(trials: _Trials, scores: Scores) -> int:
    """Return the step to start from: the answer for a few frames, whose trials cost little."""
    frames = scores.frames
    if len(frames) <= 2 * _SAMPLE_FRAMES:
        return _COARSEST
    positions: dict[str | None, list[int]] = {}
    for i in range(_SAMPLE_FRAMES):
        group, at = frames[i * (len(frames) - 1) // (_SAMPLE_FRAMES - 1)]
        positions.setdefault(group, []).append(at)
    # They get a file of their own, since reading one in the source decodes those before it.
    path, plan = temporary_beside(trials.path), replace(trials.plan, positions=positions)
    sample_file = Location(path, trials.name)
    copying.write(plan, sample_file, None, "take a sample", trials.progress)
    with contextlib.closing(History.open(sample_file, None, first=True)) as sample:
        everything = {group: range(len(some)) for group, some in positions.items()}
        plan = CopyPlan(sample, everything, plan.keyframe_interval)
        samples = _Trials(plan, trials.path, trials.name, trials.progress, "sample")
        step, _ = _coarsest(samples, scores, _COARSEST)
    samples.discard()
    _remove(path)
    return max(step, 0)


def _coarsest(trials: _Trials, scores: Scores, step: int) -> tuple[int, Check]:
    """Find a step that passes while the next coarser one fails, and return it with its check.

    If none passes, return -1 and the check of the finest step.

    The search comes from the coarse side, in strides that are short at first. A failing trial
    scores few frames and a passing one scores all, and a score can fail at one step but pass at a
    coarser one.
    """
    passed, failed, checks = -1, _COARSEST + 1, {}
    for count in itertools.count():
        trials.write(TOLERANCES[step])
        checks[step] = check = trials.check(scores)
        if check.passed:
            passed = step
            trials.keep()
        else:
            failed = step
        if failed - passed == 1:
            break
        stride = 2 ** max(count - 1, 0)
        if failed > _COARSEST:
            step = min(passed + stride, _COARSEST)
        elif passed < 0:
            step = max(failed - max(stride, _steps_to_skip(check.change, scores.within)), 0)
        else:
            step = (passed + failed + 1) // 2
    return passed, checks[max(passed, 0)]


def _steps_to_skip(change: float, within: float) -> int:
    """Return how many finer steps can be expected to fail too.

    Few scores fall faster than with the square of the tolerance, as a loss does.
    """
    if not within or math.isinf(change):
        return len(_DIGITS) // 2
    return int(len(_DIGITS) * (math.log10(change) - math.log10(within)) / 2)
