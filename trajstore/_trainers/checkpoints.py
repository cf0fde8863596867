"""A trainer's own checkpoint, made from an archive for as long as this process lives."""

import contextlib
import glob
import json
import multiprocessing.util
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trajstore._base.types import checksum
from trajstore._frameworks import loop_states
from trajstore._frameworks.loop_states import Resumed
from trajstore._history.history import History, title_of
from trajstore._history.state_files.reading import StateFiles, with_state
from trajstore._history.stored import StoredFrame
from trajstore._storage import local
from trajstore._storage.location import Location
from trajstore._trainers import resume_points, runs
from trajstore._trainers.counts import is_after_training
from trajstore._trainers.setups.resume_check import StoredRun, setup_without_a_record
from trajstore._trainers.setups.run_setup import RunSetup
from trajstore.errors import NotFoundError, StorageError, UsageError
from trajstore.trajectory.frame import Frame, unwrap

_ORIGIN = "trajstore-origin.json"
_located: dict[str, Location] = {}  # with their credentials, which go into no file


@contextlib.contextmanager
def chosen(archive: Location, frame: Any, group: Any) -> Iterator[StoredFrame | None]:
    """Yield a frame with its state. Without a `frame`, the latest that has any, or None."""
    with resume_points.opened(archive, group, any_group=frame is not None) as history:
        if history is None and frame is not None:
            where = "" if group is None else f" with a group {group!r}"
            raise NotFoundError(f"{archive}: there is no such archive{where}.")
        yield None if history is None else _choose(history, frame)


def cannot_resume(frame: StoredFrame, loop: str) -> UsageError:
    other = loop_states.loop_of(frame)
    by = f"by trajstore.{other}" if other else "without this trainer's state"
    return UsageError(
        f"{frame.title} was stored {by}, so trajstore.{loop} cannot resume from it. `restore` puts "
        "its weights into a model."
    )


def _choose(history: History, frame: Any) -> StoredFrame | None:
    if isinstance(frame, Frame):
        own = unwrap(frame)
        if own.archive_id != history.archive.id or not isinstance(own.origin, History):
            raise UsageError(f"{history.title}: {frame!r} is not one of its frames.")
        return with_state(history.of_group(own.origin.group_name).expected(own.index, own.info.id))
    if frame is not None:
        is_label = isinstance(frame, str)
        at = history.position_of(frame) if is_label else history.index_in(frame, len(history))
        return with_state(history.frame(at))
    found = resume_points.latest(history)
    if found is None and any(map(is_after_training, history.group.infos())):
        raise NotFoundError(
            f"{history.title} holds a trained run, up to frame {history.labels()[-1]!r}, but no "
            f"sound training state of it was found. {resume_points.WITHOUT_STATE}"
        )
    return found


@dataclass(frozen=True)
class CheckpointOrigin:
    """The frame that a checkpoint was made of. A sharded model reads its pieces from there."""

    archive: str
    group: str | None
    frame: str  # its id
    lacks_tensors: bool  # the checkpoint lacks the tensors, since it is of a sharded frame
    label: str
    is_chosen: bool  # the script has named the frame
    setup: str | None  # as far as it can be told, if the frame's state has none

    @contextlib.contextmanager
    def opened(self, storage_options: Any) -> Iterator[StoredFrame]:
        name = _located.get(self.archive) or Location.of(self.archive, storage_options)
        with resume_points.opened(name, self.group) as history:
            found = None if history is None else _with_id(history, self.frame)
            if found is None:
                raise NotFoundError(
                    f"{name}: the state that this checkpoint stands for is no longer there. Call "
                    "`checkpoint` again."
                )
            yield found

    def is_followed(self, storage_options: Any) -> bool:
        name = _located.get(self.archive) or Location.of(self.archive, storage_options)
        with resume_points.opened(name, self.group) as history:
            return history is not None and bool(runs.begun_after(history))


def _with_id(history: History, frame_id: str) -> StoredFrame | None:
    for position, info in enumerate(history.group.infos()):
        if info.id == frame_id and info.has_state:
            return history.frame(position, info)
    return StateFiles(history).read(frame_id)


def note_origin(
    folder: str,
    archive: Location,
    group: Any,
    frame: StoredFrame,
    *,
    is_chosen: bool,
) -> None:
    path = archive.name if archive.is_url else archive.address
    _located[path] = archive
    with resume_points.opened(archive, group, any_group=True) as history:
        assert history is not None
        setup = (
            None
            if loop_states.has_setup(frame)
            else setup_without_a_record(history, frame).to_text()
        )
        origin = CheckpointOrigin(
            path,
            history.group_name,
            frame.info.id,
            frame.reader.is_sharded,
            frame.label,
            is_chosen,
            setup,
        )
    Path(folder, _ORIGIN).write_text(json.dumps(vars(origin)), encoding="utf-8")


def stored_run(
    title: str, resumed: Resumed, origin: CheckpointOrigin | None, storage_options: Any
) -> StoredRun | None:
    """Describe the run that a checkpoint is of. One that was exported has no `origin`."""
    if (setup := resumed.setup or (origin.setup if origin else None)) is None:
        return None
    if origin is None:
        return StoredRun(f"{title}: the checkpoint", RunSetup.from_text(setup), None, True)
    where = title_of(_located.get(origin.archive, Location.of(origin.archive)).name, origin.group)
    return StoredRun(
        f"{where}: frame {origin.label!r}",
        RunSetup.from_text(setup),
        lambda: origin.opened(storage_options),
        origin.is_chosen,
        is_followed=lambda: origin.is_followed(storage_options),
    )


def origin_in(folder: Any) -> CheckpointOrigin | None:
    if not isinstance(folder, str | os.PathLike) or not Path(folder, _ORIGIN).is_file():
        return None
    return CheckpointOrigin(**json.loads(Path(folder, _ORIGIN).read_text(encoding="utf-8")))


def temporary_folder() -> str:
    """Make a folder that goes when this process ends, and remove those of killed processes."""
    prefix = f"trajstore-checkpoint-{checksum(socket.gethostname().encode()) >> 32:08x}-"
    for old in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*", "*", "")):
        folder = os.path.dirname(os.path.dirname(old))
        with contextlib.suppress(StorageError):  # its owner lives, or is another user
            _remove(folder, local.lock_directory(folder, folder))
    folder = tempfile.mkdtemp(prefix=prefix)
    # Unlike `atexit`, this runs in a child of `multiprocessing` too, and only in its own process.
    lock = local.lock_directory(folder, folder)
    multiprocessing.util.Finalize(None, _remove, (folder, lock), exitpriority=0)
    os.mkdir(inner := os.path.join(folder, "checkpoint"))  # only now may others look at the lock
    return inner


def _remove(folder: str, lock: local.LockedFile) -> None:
    lock.close()
    shutil.rmtree(folder, ignore_errors=True)
