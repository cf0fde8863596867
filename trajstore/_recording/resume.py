"""Where a script that is run again should take up one of its fits.

The n-th resumable fit that this process starts on a group is taken to be the group's n-th.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trajstore._adapters.keras import fitting
from trajstore._adapters.restore import Restorer
from trajstore._base import text
from trajstore._history import memory
from trajstore._history.frame import Frame
from trajstore._history.state_files import StateFiles
from trajstore._recording.counts import Counts, counts_at, stored_counts
from trajstore.errors import UsageError
from trajstore.trajectory import Trajectory


@dataclass
class _Script:
    done: int = 0
    unfinished: Any = None  # a weak reference to the model of a fit that has not ended


_scripts: dict[tuple[str, str | None], _Script] = {}


@dataclass(frozen=True)
class Plan:
    number: int
    frame: Frame | None = None  # what to restore; None for a fit that starts afresh
    has_state: bool = False
    counts: Counts | None = None
    epoch: int | None = None  # Keras's number of the next epoch
    complete: bool = False
    logs: Sequence[Mapping[str, float]] = ()  # of the epochs that are not run again


def plan(run: Trajectory, model: Any, epochs: int) -> Plan:
    script = _script(run)
    # After an interrupted fit, another model means that the script has started over.
    if script.unfinished is not None and script.unfinished() is not model:
        script.done = 0
    script.unfinished, number = weakref.ref(model), script.done
    if not run._history.group.keeps_order:
        raise UsageError(f"{run._history.name}: `resume` needs a .tar, not keras_gtar's layout.")
    files = StateFiles.of(run._history)
    _add_frame_that_a_kill_cut_off(run, files)
    infos = run._history.group.infos()
    numbers = [info.fields.get("resumable") for info in infos]
    own = [run._history.frame(i, infos[i]) for i, found in enumerate(numbers) if found == number]
    if not own:
        return Plan(number)
    stored = stored_counts(run._history.group, "epochs")
    epoch = None if own[-1].epoch is None else own[-1].epoch + 1
    ended = stored.finished > number and (epoch or 0) >= epochs
    complete = ended or stored.stopped > number or number + 1 in numbers
    # Training goes on from the last epoch, not from the averages that took its place at the end.
    last = own[-1] if complete else [frame for frame in own if ".end" not in frame.label][-1]
    twin = last if last._info.has_state else files.read(last._info.id)
    if twin is None and not complete:
        text.warn(
            f"{last._title} has no training state, so the fit goes on from its weights alone, "
            "with a fresh optimizer."
        )
    frame = last if twin is None else twin
    logs = [frame.metrics for frame in own if frame.metrics]
    epoch = epochs if complete else epoch
    return Plan(number, frame, twin is not None, counts_at(last._info), epoch, complete, logs)


def restore(planned: Plan, model: Any) -> None:
    if planned.frame is None:
        return
    for part in planned.frame._contents.models():
        if part.description:
            fitting.build_as_stored(model, part.description.details.get("layers", ()))
    Restorer(model, state=planned.has_state).restore(planned.frame)


def fill_history(planned: Plan, model: Any) -> None:
    """So that `fit` returns the metrics of the whole fit, as the rest of the script expects."""
    history = getattr(getattr(model, "history", None), "history", {})
    for logs in planned.logs:
        for name, value in logs.items():
            if name != "learning_rate":  # ours, and Keras would add none for the later epochs
                history.setdefault(name, []).append(value)


def fit_ended(run: Trajectory) -> None:
    script = _script(run)
    script.done, script.unfinished = script.done + 1, None


def _script(run: Trajectory) -> _Script:
    return _scripts.setdefault((run._history.archive.id, run.group), _Script())


def _add_frame_that_a_kill_cut_off(run: Trajectory, files: StateFiles) -> None:
    """A state file is written first, and has all that its frame would have had."""
    newest = files.read()
    if newest is not None and newest.label not in run:
        run._writing().copy(newest, memory.without_state(memory.snapshot_of(newest)))
