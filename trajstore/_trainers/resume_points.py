"""Finding the frame from which a loop goes on."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from trajstore._frameworks.keras import trials
from trajstore._history import checks
from trajstore._history.history import History, overview
from trajstore._history.state_files.reading import StateFiles
from trajstore._history.stored import StoredFrame
from trajstore._history.writer import Writer
from trajstore._storage import locations
from trajstore._trainers import runs
from trajstore.errors import MissingFileError

WITHOUT_STATE = (
    "Put the run's state files (NAME.state-...) into the archive's folder. Or go on from the "
    "weights alone, with a fresh optimizer: call `run.restore(model)` on the Trajectory, and train "
    "without resuming. For a new run, choose another file or `group`."
)


def is_trained(label: str) -> bool:
    """Training goes on from its last step, not from weights that were swapped in after it."""
    return ".end" not in label


def latest(history: History) -> StoredFrame | None:
    """Return the last run's newest frame that has state, in the archive or beside it."""
    files, infos = StateFiles(history), history.group.infos()
    if (lost := files.read_lost()) is not None and is_trained(lost.label):
        return lost
    for position in reversed(range(runs.start_of_last(infos), len(infos))):
        info = infos[position]
        if is_trained(info.label):
            if info.has_state:
                return history.frame(position, info)
            if (found := files.read(info.id)) is not None:
                return found
    return None


@contextlib.contextmanager
def opened(archive: str | os.PathLike[str], group: Any) -> Iterator[History | None]:
    """None if there is no such archive or group yet."""
    name, group = checks.file_name(archive), trials.group_name(group)
    checks.group_name(name, group)
    try:
        groups, _ = overview(name)
    except MissingFileError:
        groups = []
    if not groups or (group is not None and group not in groups):
        yield None
        return
    with contextlib.closing(History.open(locations.locate(name), name, group)) as history:
        yield history


def add_lost_frame(writer: Writer) -> None:
    """A state file is written first, and has all that its frame would have had but for a kill."""
    if (lost := StateFiles(writer.history).read_lost()) is not None:
        writer.add_lost(lost)
