"""Winding a history back to the checkpoint from which Ray has restarted."""

from trajstore._base.fields import Counts
from trajstore._base.types import FrameInfo
from trajstore._history.history import History
from trajstore._trainers.counts import counts_at
from trajstore._trainers.fit_writer import Position

# A report or two can be in flight. With no checkpoint, a longer history has lost its own.
_MOST_AHEAD = 4


def wind_back(history: History, run: str, fit: int, resumed: FrameInfo | None) -> Position:
    """Go back to the checkpoint `resumed`, or without one to the start of `fit`.

    Frames beyond that were stored, but their checkpoints were lost with the worker. If they are
    this `run`'s own, new ones supersede them.
    """
    infos = history.group.with_dropped()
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
