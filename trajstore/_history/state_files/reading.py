"""Finding and reading the state files of one group."""

import contextlib
from collections.abc import Iterator

from trajstore._base import text
from trajstore._formats import opening
from trajstore._history import decodable, frozen
from trajstore._history.history import History
from trajstore._history.state_files import names
from trajstore._history.state_files.names import StateFile
from trajstore._history.state_files.owners import Owners
from trajstore._history.stored import StoredFrame
from trajstore._storage import files as storage
from trajstore.errors import DamageError, MissingFileError, NotFoundError, TrajstoreError


class StateFiles:
    """The state files that a group had when this object was created."""

    def __init__(self, history: History) -> None:
        self._history, archive, group = history, history.archive, history.group.key
        listed = (
            names.with_id(history.location, archive.id, group) if archive.features.is_packed else []
        )
        self._files = [file for file in listed if file.is_finished and file.is_of(group)]

    def why_none_are_seen(self) -> str | None:
        """Say so if there may be state files that this reader cannot find."""
        return None if self._files else names.why_hidden(self._history.location)

    def frame_ids(self) -> set[str]:
        return {file.frame_id for file in self._files}

    def usable(self) -> list[StateFile]:
        """List the files that the group can resume from, oldest first and one for each frame.

        Those are the files of its frames, and its own files whose frames were lost in a crash.
        """
        known, lost = self._known_frames(), self._of_lost_frames()
        files = (file for file in self._files if file.frame_id in known or file in lost)
        return list({file.frame_id: file for file in files}.values())

    def is_ahead(self) -> bool:
        """Return whether a live run has replaced its states since the group's frames were read."""
        known, last_run = self._known_frames(), max((file.run for file in self._files), default=0)
        ours = {file.frame_id for file in self._files if file.run == last_run}
        if not ours or ours & known:
            return False
        with contextlib.closing(self._history.reopened()) as now:
            return now.total() > self._history.total()

    def _known_frames(self) -> set[str]:
        return {info.id for info in self._history.group.infos()} if self._files else set()

    def _of_lost_frames(self) -> list[StateFile]:
        known = self._known_frames()
        if self.frame_ids() <= known:
            return []
        ours = Owners(self._history.location, self._history.archive.id, self._files).ours()
        usable = (f for f in self._files if f.frame_id in known or (f in ours and self._is_next(f)))
        newest_of_each_run = {file.run: file for file in usable}.values()
        return [file for file in newest_of_each_run if file.frame_id not in known]

    def _is_next(self, file: StateFile) -> bool:
        """Return whether a state without a frame goes on from where its run stands."""
        ids = [info.id for info in self._history.group.infos()]
        others = [one for one in self._files if one.run == file.run and one.frame_id in ids]
        if any(one.number >= file.number for one in others):
            return False
        if (before := self._frame_before(file)) not in ids:
            # One that follows no frame of ours is of training that restoring a backup has undone.
            return not before
        # If the run has got further, this is of a writer that woke after it was taken over.
        later = set(ids[ids.index(before) + 1 :])
        return not any(one.frame_id in later for one in others)

    def _frame_before(self, file: StateFile) -> str:
        """Return the id of the frame that a state follows, or "" if its file does not tell."""
        with (
            contextlib.suppress(DamageError, opening.NoArchiveError, MissingFileError),
            contextlib.closing(opening.open_for_reading(file.location, warn=False)) as stored,
        ):
            return (stored.read_record(names.FOLLOWS) or b"").decode()
        return ""

    def read_lost(self) -> StoredFrame | None:
        """Return the frame that a kill or a full disk kept from following its state file."""
        for file in reversed(self._of_lost_frames()):
            frame = self.read(file.frame_id)
            if frame is not None and self._history.group.labelled(frame.label) is None:
                return frame
        return None

    def read(self, frame_id: str) -> StoredFrame | None:
        """Return a frame with its state, or None if no sound file has it.

        A file that is damaged is passed over with a warning. Any other failure is raised, since the
        file may be sound.
        """
        for file in reversed(self._files):
            if file.frame_id == frame_id:
                try:
                    return self.open(file)
                except MissingFileError:
                    if storage.exists(file.location):
                        raise
                except DamageError as error:
                    text.warn(f"passing over a training state that is damaged: {error}")
        return None

    def open(self, file: StateFile) -> StoredFrame:
        """Open and check one file. Raises `MissingFileError` if a live writer has removed it."""
        with self.noticing_removal(file):
            return self._open(file)

    @contextlib.contextmanager
    def noticing_removal(self, file: StateFile) -> Iterator[None]:
        """Keep a file that is removed while it is read from being taken for damaged."""
        try:
            yield
        except TrajstoreError:
            if not storage.exists(file.location):
                raise MissingFileError(f"{file.name}: a newer state has replaced it.") from None
            raise

    def _open(self, file: StateFile) -> StoredFrame:
        with contextlib.ExitStack() as undo:
            undo.callback((stored := self.as_it_is(file)).close)
            frame = stored.frame(0)
            if not frozen.is_left_out(frame):
                if frame.is_large and not frame.reader.is_sharded:
                    decodable.require(frame.reader)
                elif not frame.reader.is_sharded:  # of which each rank reads only its share
                    frame.snapshot()
            else:
                # Opened anew, since a live run's state may be newer than the frames we have seen.
                undo.callback((history := self._history.reopened()).close)
                frame = frozen.put_back(frame, history.group, history.group.infos())
            undo.pop_all()
        return frame

    def as_it_is(self, file: StateFile) -> History:
        """Open a file without checking its values, and without the frozen weights that it lacks."""
        try:
            archive = opening.open_for_reading(file.location, belongs_to=self._history.location)
        except opening.NoArchiveError:
            raise DamageError(f"{file.name}: it is cut short or overwritten.") from None
        if not len(group := archive.group(None)):
            archive.close()
            raise DamageError(f"{file.name}: it is cut short, and holds no frame.")
        return History(file.location, archive, group)


def with_state(frame: StoredFrame) -> StoredFrame:
    """Return the frame with its state, from the archive or from a state file.

    If it has none, the error names the nearest frame that has.
    """
    history = frame.origin
    if frame.info.has_state:
        return frame
    nearest = "No frame has any: log with state='last', or append with state=True."
    if isinstance(history, History):
        files = StateFiles(history)
        if (twin := files.read(frame.info.id)) is not None:
            return twin
        ids, infos = files.frame_ids() - {frame.info.id}, history.group.infos()
        having = [i for i, info in enumerate(infos) if info.has_state or info.id in ids]
        nearest = files.why_none_are_seen() or nearest
        if having:
            position = min(having, key=lambda i: abs(i - frame.index))
            nearest = f"The nearest that has is {infos[position].label!r}."
    raise NotFoundError(
        f"{frame.title} has no training state. {nearest} Without state=True the weights are "
        "restored, and the optimizer starts afresh."
    )
