"""Finding the frame from which a loop goes on."""

import contextlib
from collections.abc import Iterator
from typing import Any

from trajstore._base.types import FrameKind
from trajstore._frameworks import trials
from trajstore._history import checks
from trajstore._history.history import History, overview
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage.location import Location
from trajstore._trainers import runs
from trajstore._trainers.counts import is_after_training
from trajstore.errors import MissingFileError, StorageError

WITHOUT_STATE = (
    "Put the run's state files (NAME.state-...) into the archive's folder. Or go on from the "
    "weights alone, with a fresh optimizer: call `run.restore(model)` on the Trajectory, and train "
    "without resuming. For a new run, choose another file or `group`."
)


def latest(history: History) -> StoredFrame | None:
    """Return the last run's newest frame that has state, in the archive or beside it.

    Training goes on from its last step, not from weights that were swapped in after it.
    """
    files, infos = StateFiles(history), history.group.infos()
    if (lost := files.read_lost()) is not None and lost.info.kind is not FrameKind.END:
        return lost
    for position in reversed(range(runs.start_of_last(history), len(infos))):
        info = infos[position]
        if info.kind is not FrameKind.END:
            if info.has_state:
                return history.frame(position, info)
            if (found := files.read(info.id)) is not None:
                return found
    if any(map(is_after_training, infos)) and (why := files.why_none_are_seen()):
        raise StorageError(f"{history.title}: cannot resume. {why}")
    return None


@contextlib.contextmanager
def opened(location: Location, group: Any, *, any_group: bool = False) -> Iterator[History | None]:
    """Open a group for reading, or yield None if there is no such archive or group yet.

    With `any_group`, no name stands for an archive's only group, as it does for a `Trajectory`.
    """
    group = trials.group_name(group)
    checks.group_name(location.name, group)
    try:
        groups, _ = overview(location)
    except MissingFileError:
        groups = []
    if group not in groups and not (any_group and groups and group is None):
        yield None
        return
    with contextlib.closing(History.open(location, group)) as history:
        yield history


def add_lost_frame(writer: Writer) -> None:
    """Append the frame that a kill has cost, from its state file, which is written first."""
    if (lost := StateFiles(writer.history).read_lost()) is not None:
        writer.add_lost(lost)
