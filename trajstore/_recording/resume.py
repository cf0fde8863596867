"""Where a script that is run again should take up one of its fits.

The n-th resumable fit that this process starts on a group is taken to be the group's n-th. Where
another program keeps the checkpoints, as Ray does, the history is wound back to the one it has.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trajstore._base import text
from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo
from trajstore._history.history import History
from trajstore._history.state_files import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._recording.counts import counts_at, stored_counts
from trajstore._recording.recorder import Position
from trajstore.errors import UsageError

# A report or two can be in flight. With no checkpoint, a longer history has lost its own.
_MOST_AHEAD = 4


@dataclass
class _Script:
    done: int = 0
    unfinished: Any = None  # a weak reference to the model of a fit that has not ended


_scripts: dict[tuple[str, str | None], _Script] = {}


@dataclass(frozen=True)
class Plan:
    number: int
    frame: StoredFrame | None = None  # what to restore; None for a fit that starts afresh
    counts: Counts = field(default_factory=Counts)
    epoch: int | None = None  # Keras's number of the next epoch
    complete: bool = False
    logs: Sequence[Mapping[str, float]] = ()  # of the epochs that are not run again


def plan(writer: Writer, model: Any, epochs: int) -> Plan:
    history, script = writer.history, _script(writer.history)
    # After an interrupted fit, another model means that the script has started over.
    if script.unfinished is not None and script.unfinished() is not model:
        script.done = 0
    script.unfinished, number = weakref.ref(model), script.done
    if not history.archive.features.state:
        raise UsageError(f"{history.name}: `resume` needs a .tar, not keras_gtar's layout.")
    files = StateFiles.of(history)
    # A state file is written first, and has all that its frame would have had but for a kill.
    if (newest := files.read()) is not None and not writer.is_used(newest.label):
        writer.copy(newest, newest.snapshot().without_state())
    frames = list(history.frames(range(len(history))))
    numbers = {frame.info.fields.resumable for frame in frames}
    if not (own := [frame for frame in frames if frame.info.fields.resumable == number]):
        return Plan(number)
    stored, epoch = stored_counts(history), own[-1].info.fields.epoch
    epoch = None if epoch is None else epoch + 1
    ended = stored.finished > number and (epoch or 0) >= epochs
    complete = ended or stored.stopped > number or number + 1 in numbers
    # Training goes on from the last epoch, not from the averages that took its place at the end.
    last = own[-1] if complete else [frame for frame in own if ".end" not in frame.label][-1]
    twin = last if last.info.has_state else files.read(last.info.id)
    if twin is None and not complete:
        text.warn(
            f"{last.title} has no training state, so the fit goes on from its weights alone, "
            "with a fresh optimizer."
        )
    frame, logs = last if twin is None else twin, [one.info.metrics for one in own]
    return Plan(number, frame, counts_at(last.info), epochs if complete else epoch, complete, logs)


def fit_ended(history: History) -> None:
    script = _script(history)
    script.done, script.unfinished = script.done + 1, None


def _script(history: History) -> _Script:
    return _scripts.setdefault((history.archive.id, history.group_name), _Script())


def wind_back(history: History, run: str, fit: int, resumed: FrameInfo | None) -> Position:
    """To the checkpoint `resumed`, or without one to the start of `fit`.

    Frames beyond that were stored, but their checkpoints were lost with the worker. If they are
    this `run`'s own, new ones supersede them.
    """
    infos = history.group.infos()
    if not infos:
        return Position(Counts(counts_at(resumed).epochs if resumed else 0))
    if resumed is None:
        kept = sum((info.fields.fit or 0) < fit for info in infos)
    else:
        kept = next((i for i, info in enumerate(infos, 1) if info.id == resumed.id), len(infos))
    too_far = resumed is None and len(infos) - kept > _MOST_AHEAD
    if too_far or any(info.fields.run != run for info in infos[kept:]):
        kept = len(infos)
    epochs = max((counts_at(info).epochs for info in infos[:kept]), default=0)
    last = infos[kept - 1].label if kept else None
    return Position(Counts(epochs), fit, last, undone={info.label for info in infos[kept:]})
