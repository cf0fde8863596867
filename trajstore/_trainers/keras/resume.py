"""Where a script that is run again should take up one of its fits.

A fit is the stored one that was set up alike and came after the same fit.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import text
from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo, FrameKind
from trajstore._formats import opening
from trajstore._history.history import History
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._trainers import resume_points
from trajstore._trainers.counts import counts_at, stored_counts
from trajstore._trainers.keras import stored_fits
from trajstore._trainers.keras.stored_fits import FitSetup, StoredFit


@dataclass
class _Script:
    after: int | None = None  # the number of the last fit that it ended
    unfinished: Any = None  # a weak reference to the model of a fit that has not ended


_scripts: dict[tuple[str | None, ...], _Script] = {}


@dataclass(frozen=True)
class BeginningFit:
    """A fit that is beginning."""

    model: Any
    setup: FitSetup
    epochs: int
    digest: Callable[[], int | None]  # of the model's weights


@dataclass(frozen=True)
class ResumePlan:
    number: int
    config: str | None = None  # the digest of its setup
    frame: StoredFrame | None = None  # what to restore; None for a fit that starts afresh
    setup: FitSetup = field(default_factory=FitSetup)  # as stored
    counts: Counts = field(default_factory=Counts)
    complete: bool = False
    stopped: bool = False  # early
    outcome: Any = None
    done: Sequence[FrameInfo] = ()  # its frames so far
    undone: Sequence[str] = ()  # the labels of later frames, whose states were not stored


def plan(writer: Writer, request: BeginningFit) -> ResumePlan:
    history, script = writer.history, _script(writer.history, request.setup)
    is_same_model = script.unfinished is not None and script.unfinished() is request.model
    # After an interrupted fit, another model means that the script has started over.
    if script.unfinished is not None and not is_same_model:
        script.after = None
    script.unfinished = weakref.ref(request.model)
    opening.require_packed(history.archive.features, history.name, "hold what `resume` needs")
    resume_points.add_lost_frame(writer)
    files = StateFiles(history)
    stored, place = stored_fits.stored_fits(history), (request.setup.trial, script.after)
    candidates = [
        _Candidate(history, fit, fit is stored[-1])
        for fit in reversed(stored)
        if (fit.setup.trial, fit.setup.after) == place
    ]
    reasons = [one.differences(request, is_same_model) for one in candidates]
    alike = [one for one, differs in zip(candidates, reasons, strict=True) if not differs]
    if alike:
        return max(alike, key=lambda one: one.likeness(request)).plan(files, request)
    if reasons:
        text.warn(
            f"{history.title}: this is not the fit that ends at frame "
            f"{candidates[0].fit.frames[-1].label!r}: {'; '.join(reasons[0][:5])}. It is "
            "trained from its own weights, as a new fit."
        )
    number = stored[-1].number + 1 if stored else 0
    return ResumePlan(number, stored_fits.write_setup(writer, request.setup, script.after))


class _Candidate:
    """A stored fit that has the new one's place in the script."""

    def __init__(self, history: History, fit: StoredFit, is_newest: bool) -> None:
        self.fit, self._is_newest, last = fit, is_newest, fit.frames[-1]
        self._outcome = stored_fits.outcome(history, last)
        counts = stored_counts(history) if is_newest else counts_at(last.info)
        if self._outcome is not None:
            self._ended, self._stopped = True, bool(self._outcome.get("stopped"))
        else:
            self._ended = not fit.keeps_outcome and (not is_newest or counts.finished > fit.number)
            self._stopped = counts.stopped == fit.number + 1

    def _is_complete(self, request: BeginningFit) -> bool:
        wants_more = request.epochs > self.fit.epochs and not self._stopped
        return self._ended and not (wants_more and self._is_newest)

    def likeness(self, request: BeginningFit) -> tuple[bool, ...]:
        """Rank a fit that is just what is asked for above one that could go on to it."""
        changed = stored_fits.differences(self.fit.setup.compiled, request.setup.compiled)
        return not changed, self._is_complete(request)

    def differences(self, request: BeginningFit, is_same_model: bool) -> list[str]:
        """List the differences that make the request another fit than this one."""
        old, new, done = self.fit.setup, request.setup, self.fit.epochs
        found = stored_fits.differences(old.model, new.model)
        if not self._ended:
            if not self._is_newest:
                return [*found.values(), "it was not finished, and other fits have followed it"]
            return [] if is_same_model and not new.trial else list(found.values())
        found |= stored_fits.differences({**old.compiled, **old.data}, {**new.compiled, **new.data})
        # A script that loads the stored model first gets the rate that callbacks left it with.
        if found and all(name.endswith("learning_rate") for name in found):
            trained = (one.info for one in self.fit.frames if one.info.fields.epoch is not None)
            last = self.fit.frames[-1].info.metrics.get("learning_rate")
            rates = {new.compiled[name] == last or last is None for name in found}
            if all(rates) and request.digest() in {d for one in trained for d in one.digests}:
                found = {}
        cannot_go_on = not (self._is_newest or self._stopped) and self.fit.keeps_outcome
        if request.epochs < done or (request.epochs > done > 0 and cannot_go_on):
            found["epochs"] = f"epochs was {done} and is {request.epochs}"
        return list(found.values())

    def plan(self, files: StateFiles, request: BeginningFit) -> ResumePlan:
        fit, complete = self.fit, self._is_complete(request)
        # Training goes on from the last epoch, not from the averages that took its place after it.
        trained = [one for one in fit.frames if one.info.kind is not FrameKind.END] or fit.frames
        last = fit.frames[-1] if complete else trained[-1]
        frame, kept = files.read(last.info.id) or last, len(fit.frames)
        if not (frame.info.has_state or self._ended):
            frame = _newest_with_state(files, trained[:-1]) or frame
            kept = [one.info.id for one in fit.frames].index(frame.info.id) + 1
            last = fit.frames[kept - 1]
        if not (frame.info.has_state or complete):
            text.warn_inexact(
                f"{last.title} has no training state, so the fit goes on from its weights alone, "
                "with a fresh optimizer."
            )
        if complete and (
            other := stored_fits.differences(fit.setup.seed_and_data, request.setup.seed_and_data)
        ):
            text.warn(
                f"{last.title} ends a fit that is set up like this one, which is therefore skipped "
                f"and gets that result. But {'; '.join(other.values())}. If this is another run, "
                "give it its own `group`."
            )
        return ResumePlan(
            fit.number,
            last.info.fields.config,
            frame,
            fit.setup,
            counts_at(last.info),
            complete,
            self._stopped,
            self._outcome if complete else None,
            [one.info for one in fit.frames[:kept]],
            [one.label for one in fit.frames[kept:]],
        )


def _newest_with_state(files: StateFiles, frames: Sequence[StoredFrame]) -> StoredFrame | None:
    for frame in reversed(frames):
        found = files.read(frame.info.id) or frame
        if found.info.has_state:
            return found
    return None


def fit_ended(history: History, setup: FitSetup, plan: ResumePlan) -> None:
    script, group = _script(history, setup), history.group
    script.unfinished = None
    # A fit that stored no frame leaves no trace, so the next cannot be said to come after it.
    if plan.done or (len(group) and group.info(group.newest()).fields.resumable == plan.number):
        script.after = plan.number


def _script(history: History, setup: FitSetup) -> _Script:
    key = history.location.address, history.archive.id, history.group_name, setup.trial
    return _scripts.setdefault(key, _Script())
