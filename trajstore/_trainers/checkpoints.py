"""For a trainer's own checkpoint: the frame that it is made of, and its note of that frame."""

import contextlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trajstore._frameworks import loop_states
from trajstore._frameworks.loop_states import Resumed
from trajstore._history.history import History, title_of
from trajstore._history.state_files.reading import StateFiles, with_state
from trajstore._history.stored import StoredFrame
from trajstore._storage import local
from trajstore._storage.location import Location
from trajstore._trainers import deepspeed_runs, resume_points, runs
from trajstore._trainers.counts import is_after_training
from trajstore._trainers.setups.resume_check import StoredRun, setup_without_a_record
from trajstore._trainers.setups.run_setup import RunSetup
from trajstore.errors import NotFoundError, UsageError
from trajstore.trajectory.frame import Frame, unwrap

ORIGIN = "trajstore-origin.json"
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
        if deepspeed_runs.has_logged(history.frame(len(history) - 1)):
            raise NotFoundError(f"{history.title} has no checkpoint: {deepspeed_runs.NOTICE}")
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
    with local.os_errors(folder, "write a checkpoint"):
        Path(folder, ORIGIN).write_text(json.dumps(vars(origin)), encoding="utf-8")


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
    if not isinstance(folder, str | os.PathLike) or not Path(folder, ORIGIN).is_file():
        return None
    return CheckpointOrigin(**json.loads(Path(folder, ORIGIN).read_text(encoding="utf-8")))
