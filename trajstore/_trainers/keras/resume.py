"""Where a script that is run again should take up one of its fits.

A fit is the stored one that was set up alike and came after the same fit. It may be of a run that
has been set aside, which then gets the group's name back.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo, FrameKind
from trajstore._formats import opening
from trajstore._history.history import History
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._trainers import resume_points, runs
from trajstore._trainers.counts import counts_at, is_after_training
from trajstore._trainers.keras import stored_fits
from trajstore._trainers.keras.candidates import BeginningFit, Candidate
from trajstore._trainers.keras.stored_fits import FitSetup
from trajstore._trainers.session import Session
from trajstore._trainers.setups import resume_check, run_setup
from trajstore.errors import NotFoundError


@dataclass
class _Script:
    after: int | None = None  # the number of the last fit that it ended
    unfinished: Any = None  # a weak reference to the model of a fit that has not ended
    rates: Mapping[str, float] = field(default_factory=dict)  # as that fit's last epoch began


_scripts: dict[tuple[str | None, ...], _Script] = {}


@dataclass(frozen=True)
class ResumePlan:
    number: int
    script: _Script
    config: str | None = None  # the digest of its setup
    frame: StoredFrame | None = None  # what to restore; None for a fit that starts afresh
    setup: FitSetup = field(default_factory=FitSetup)  # as its next frames will have it
    counts: Counts = field(default_factory=Counts)
    complete: bool = False
    stopped: bool = False  # early
    outcome: Any = None
    done: Sequence[FrameInfo] = ()  # its frames so far
    undone: Sequence[str] = ()  # the labels of later frames, whose states were not stored
    why_new: str = ""  # how it differs from the stored fit in its place, if there is one


def plan(session: Session, request: BeginningFit) -> ResumePlan:
    assert session.run is not None
    writer, history = session.run.writer, session.run.history
    script = _script(history, request.setup)
    is_same_model = script.unfinished is not None and script.unfinished() is request.model
    # After an interrupted fit, another model means that the script has started over.
    if script.unfinished is not None and not is_same_model:
        script.after, script.rates = None, {}
    script.unfinished = weakref.ref(request.model)
    request = replace(request, was_interrupted=is_same_model)
    opening.require_packed(history.archive.features, history.name, "hold what `resume` needs")
    resume_points.add_lost_frame(writer)
    stored = [one for run in (*runs.earlier(history), history) for one in _fits_of(run, request)]
    chosen, why_new = _choose(stored, history, request.setup.trial, script.after)
    if chosen is not None and chosen.history is not history:
        session.bring_back(chosen.history.group_name)
        resume_points.add_lost_frame(writer)
        number = chosen.fit.number
        chosen = next(one for one in _fits_of(history, request) if one.fit.number == number)
    if chosen is not None and (found := _taking_up(writer, chosen, script)):
        return found
    number = max((one.fit.number + 1 for one in stored), default=0)
    config = stored_fits.write_setup(writer, request.setup, script.after)
    return ResumePlan(number, script, config, why_new=why_new)


def _fits_of(history: History, request: BeginningFit) -> list[Candidate]:
    fits = stored_fits.stored_fits(history)
    return [Candidate(history, fit, fit is fits[-1], request) for fit in fits]


def _choose(
    stored: list[Candidate], current: History, trial: str | None, after: int | None
) -> tuple[Candidate | None, str]:
    """Return the stored fit to take up, or else None and how the likeliest one differs."""
    of_trial = [one for one in reversed(stored) if one.fit.setup.trial == trial]
    placed = [one for one in of_trial if one.fit.setup.after == after]
    if alike := [one for one in placed if not one.objections(stored)]:
        # One that is just what is asked for is better than one that could go on to it.
        return max(alike, key=lambda one: (not one.changes.uncertain, one.is_complete)), ""
    # A run's first fit depends on no other, though one came before it, as in a notebook.
    first = next((one for one in of_trial[::-1] if one.history is current), None)
    if first and after is None and first.fit.begins_the_run:
        if not (first.objections(stored) or first.changes.uncertain):
            return first, ""
        placed = [first, *placed]
    return None, run_setup.listed(
        placed[0].objections(stored) or placed[0].changes.uncertain
    ) if placed else ""


def _taking_up(writer: Writer, chosen: Candidate, script: _Script) -> ResumePlan | None:
    """Plan to skip or resume a stored fit; return None if it has nothing to go on from."""
    fit, complete, files = chosen.fit, chosen.is_complete, StateFiles(writer.history)
    # Training goes on from the last epoch, not from the averages that took its place after it.
    trained = [one for one in fit.frames if one.info.kind is not FrameKind.END] or fit.frames
    last = fit.frames[-1] if complete else trained[-1]
    frame, kept = files.read(last.info.id) or last, len(fit.infos)
    if not (frame.info.has_state or chosen.has_ended):
        frame = _newest_with_state(files, trained[:-1]) or frame
        kept = [one.id for one in fit.infos].index(frame.info.id) + 1
        last = next(one for one in fit.frames if one.info.id == frame.info.id)
    if not (frame.info.has_state or complete):
        if not any(is_after_training(one.info) for one in fit.frames):
            return None
        raise NotFoundError(
            f"{last.title} is where this fit stopped, but no sound training state of it was "
            f"found. {resume_points.WITHOUT_STATE}"
        )
    setup, config = fit.setup, last.info.fields.config
    resume_check.say_resumed(last.title, chosen.changes, is_over=complete)
    if complete:
        resume_check.warn_of_skipping(last.title, chosen.changes)
    elif chosen.changes.uncertain:
        resume_check.warn_of_changes(last.title, chosen.changes)
        setup = chosen.setup_from_now_on()
        config = stored_fits.write_setup(writer, setup, setup.after)
    return ResumePlan(
        fit.number,
        script,
        config,
        frame,
        setup,
        counts_at(last.info),
        complete,
        chosen.stopped,
        chosen.outcome if complete else None,
        fit.infos[:kept],
        [one.label for one in fit.infos[kept:]],
    )


def _newest_with_state(files: StateFiles, frames: Sequence[StoredFrame]) -> StoredFrame | None:
    for frame in reversed(frames):
        found = files.read(frame.info.id) or frame
        if found.info.has_state:
            return found
    return None


def rates_set_by_hand(
    plan: ResumePlan, setup: FitSetup, restored: Mapping[str, float]
) -> dict[str, float]:
    """Pick the learning rates that the script has given the fit's model since it was stopped."""
    logged = plan.done[-1].metrics.get("learning_rate")

    def is_of_the_fit(path: str, rate: float) -> bool:
        first = plan.setup.compiled.get(f"{path} learning_rate", rate)
        return rate in (first, logged, restored.get(path), plan.script.rates.get(path))

    given = {path: setup.compiled.get(f"{path} learning_rate", restored[path]) for path in restored}
    return {path: rate for path, rate in given.items() if not is_of_the_fit(path, rate)}


def fit_ended(history: History, plan: ResumePlan) -> None:
    script, group = plan.script, history.group
    script.unfinished, script.rates = None, {}
    # A fit that stored no frame leaves no trace, so the next cannot be said to come after it.
    if plan.done or (len(group) and group.info(group.newest()).fields.resumable == plan.number):
        script.after = plan.number


def _script(history: History, setup: FitSetup) -> _Script:
    key = history.location.address, history.archive.id, history.group_name, setup.trial
    return _scripts.setdefault(key, _Script())
