"""The latest training states, each in a file of its own beside the archive.

An optimizer's slots are twice the size of the weights and compress worse, so keeping them with
every frame would triple a history. Each file is a small archive with one exact frame, which has the
id of the frame that it belongs to; its name has the archive's id too.
"""

import glob
import os
import shutil
from collections.abc import Collection
from dataclasses import replace

from trajstore._base import text
from trajstore._base.types import NewFrame, checksum
from trajstore._formats import opening
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage import local
from trajstore.errors import NotFoundError, TrajstoreError


class StateFiles:
    def __init__(self, path: str, archive_id: str, group: str | None) -> None:
        self._start = f"{path}.state-{checksum(ascii(group).encode()) >> 40:06x}-"
        self._ours = f"{self._start}{archive_id[:8]}-"

    @classmethod
    def of(cls, history: History) -> "StateFiles":
        return cls(history.path, history.archive.id, history.group_name)

    def _paths(self, start: str) -> list[str]:
        """Oldest first."""
        return sorted(glob.glob(f"{glob.escape(start)}*"))

    def write(self, frame: NewFrame, parity: bool) -> None:
        paths = self._paths(self._ours)
        number = int(paths[-1][len(self._ours) :].partition("-")[0]) + 1 if paths else 0
        path = f"{self._ours}{number:09d}-{frame.info.id}"
        temporary = f"{self._start}unfinished"  # one name, so that kills leave at most one
        local.discard(temporary)
        archive = opening.open_for_writing(temporary, path, "x")
        try:
            if parity:
                archive.use_parity()
            archive.group(None).write_frame(replace(frame, tolerance=None, base=None), None)
            archive.flush(final=True)
        finally:
            archive.unlock()
            archive.reader.close()
        local.publish(temporary, path, replace=True)

    def prune(self, keep: int) -> None:
        """Also those of an archive that this one has replaced."""
        kept = self._paths(self._ours)[-keep:] if keep else []
        for path in self._paths(self._start):
            if path not in kept:
                local.discard(path)

    def frame_ids(self) -> set[str]:
        return {path.rpartition("-")[2] for path in self._paths(self._ours)}

    def read(self, frame_id: str | None = None) -> StoredFrame | None:
        """That frame's, or the newest. One that is damaged is passed over, with a warning."""
        for path in reversed(self._paths(self._ours)):
            if frame_id is None or path.endswith(f"-{frame_id}"):
                try:
                    frame = History.open(path, os.path.basename(path), None).frame(0)
                    frame.snapshot()
                except (TrajstoreError, IndexError) as error:
                    text.warn(f"passing over a training state that cannot be read: {error}")
                else:
                    return frame
        return None

    def copy_to(self, other: "StateFiles", frame_ids: Collection[str]) -> None:
        for path in self._paths(self._ours):
            if path.rpartition("-")[2] in frame_ids:
                shutil.copyfile(path, other._ours + path.removeprefix(self._ours))


def with_state(frame: StoredFrame) -> StoredFrame:
    """The frame, or its twin in a state file. An error names the nearest frame that has state."""
    history = frame.origin
    if frame.info.has_state:
        return frame
    nearest = "No frame has any: log with state='last', or append with state=True."
    if isinstance(history, History):
        files = StateFiles.of(history)
        if (twin := files.read(frame.info.id)) is not None:
            return twin
        ids, infos = files.frame_ids(), history.group.infos()
        having = [i for i, info in enumerate(infos) if info.has_state or info.id in ids]
        if having:
            position = min(having, key=lambda i: abs(i - frame.index))
            nearest = f"The nearest that has is {infos[position].label!r}."
    raise NotFoundError(
        f"{frame.title} has no training state. {nearest} Without state=True the weights are "
        "restored, and the optimizer starts afresh."
    )
