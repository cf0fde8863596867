"""Copying an archive's state files, even while a live run keeps replacing them."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from trajstore._base import memory_use, text
from trajstore._formats import opening
from trajstore._history import frozen
from trajstore._history.history import History
from trajstore._history.state_files import names, writing
from trajstore._history.state_files.names import StateFile
from trajstore._history.state_files.reading import StateFiles
from trajstore._storage import files, local, scratch
from trajstore._storage.location import Location
from trajstore._tools import copying
from trajstore.errors import DamageError, MissingFileError, StorageError
from trajstore.trajectory.frames import Frames, view_of

_TRIES = 20
Runs = Mapping[str | None, Frames]


@dataclass(frozen=True)
class StateCopies:
    """Copies of state files, kept in a temporary folder until their archive is finished."""

    states: list[StateFile] = field(default_factory=list)
    frozen: set[str] = field(default_factory=set)  # the keys of weights that they leave out

    def of_frames(self, ids: Collection[str]) -> "StateCopies":
        return replace(self, states=[state for state in self.states if state.frame_id in ids])

    def frame_ids(self) -> set[str]:
        return {state.frame_id for state in self.states}

    def size(self) -> int:
        return sum(files.size(state.location) for state in self.states)

    def move_beside(self, location: Location, group_key: str | None = None) -> None:
        """Move the copies beside a finished archive, as the state files of any group, or of one."""
        mark = names.archive_mark(opening.id_at(location) or "")
        for state in self.states:
            group = state.group_mark if group_key is None else names.group_mark(group_key)
            moved = replace(state, archive=location, archive_mark=mark, group_mark=group).location
            if location.is_url:
                files.upload(state.location, moved)
            else:
                local.publish(state.location.address, moved.address, replace=True)


@contextlib.contextmanager
def open_with_states(
    source: Location, groups: Iterable[str | None] | None, out: Location
) -> Iterator[tuple[History, Runs, StateCopies]]:
    """Open an archive's groups, and copy the states that they have at that very moment.

    The states are copied before any frame is, since a live run soon deletes them.
    """
    groups = None if groups is None else list(groups)
    for _ in range(_TRIES):
        with copying.open_groups(source, groups) as (first, runs), _folder(out) as folder:
            named_after = Location(os.path.join(folder, "states"), out.name)
            if (copies := _copy_states(runs, named_after)) is not None:
                yield first, runs, copies
                return
    raise StorageError(
        f"{source}: its run replaces its training state faster than that can be copied. Try again, "
        "or give the run more `keep_states`."
    )


def _folder(out: Location) -> contextlib.AbstractContextManager[str]:
    return scratch.folder(out.name) if out.is_url else scratch.folder_beside(out.address, out.name)


def _copy_states(runs: Runs, out: Location) -> StateCopies | None:
    """Copy the runs' state files. Return None if a live run has moved on meanwhile."""
    copies = StateCopies()
    for history in sorted(
        (view_of(run).history for run in runs.values()), key=_last_time, reverse=True
    ):
        states = StateFiles(history)
        usable = states.usable()
        if usable and not opening.features_by_name(out).is_packed:
            text.warn(
                f"{out}: keras_gtar's layout holds no training state, so a fit cannot resume from "
                "this copy. Write a .tar for that."
            )
            return StateCopies()
        if states.is_ahead():
            return None
        for file in usable:
            # In the copy, a group's key is its name.
            copy = replace(file, archive=out, group_mark=names.group_mark(history.group_name))
            try:
                # Written afresh, so that no damage comes along.
                copies.frozen.update(_copy_file(states, file, copy, out))
            except MissingFileError:
                if files.exists(file.location):
                    raise
                return None
            except DamageError as error:
                text.warn(f"not copying a training state that is damaged: {error}")
            else:
                copies.states.append(copy)
    return copies


def _copy_file(states: StateFiles, file: StateFile, copy: StateFile, out: Location) -> set[str]:
    """Copy a state file, and return the keys of the weights that it leaves to its archive."""
    with states.noticing_removal(file), contextlib.closing(states.as_it_is(file)) as stored:
        if left_out := frozen.keys_left_out(frame := stored.frame(0)):
            states.open(file)  # which raises unless the archive has them
        contents = replace(writing.as_new(frame), max_memory=memory_use.FOR_TOOLS)
        with local.os_errors(out.name, "copy its training states"):
            writing.write_file(copy, contents)
    return left_out


def _last_time(history: History) -> float:
    """Return when the group got its last frame, so that one that is live can come first."""
    return (history.frame(len(history) - 1).info.time or 0) if len(history) else 0
