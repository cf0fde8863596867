"""The latest training states, each in a file of its own beside the archive.

An optimizer's slots are twice the size of the weights and compress worse, so keeping them with
every frame would triple a history. Each file is a small archive with one exact frame, which has the
id of the frame that it belongs to; its name has the archive's id too. Frozen weights that the
archive holds exactly are left out.
"""

import contextlib
import os
import re
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from trajstore._base import limits, text
from trajstore._base.types import NewFrame, checksum
from trajstore._formats import opening
from trajstore._formats.sharded import places
from trajstore._history import frozen
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore._storage import local, locations, segments, urls
from trajstore._storage.segments import UNFINISHED
from trajstore.errors import DamageError, FormatError, NotFoundError, TrajstoreError

_SUFFIX = re.compile(r"\.state-([0-9a-f]{6})-([0-9a-f]{8})-([0-9]+)-([^-.]+)")


def _mark(group: str | None) -> str:
    return f"{checksum(ascii(group).encode()) >> 40:06x}"


class StateFile(NamedTuple):
    """What a file's name tells."""

    path: str
    group_mark: str
    number: int
    frame_id: str

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def is_of(self, group: str | None) -> bool:
        return self.group_mark == _mark(group)


def owner(path: str) -> str:
    """The archive that this is a state file of, or a folder beside; else the path itself."""
    path = path.removesuffix(segments.FOLDER).removesuffix(places.SUFFIX)
    found = _SUFFIX.search(path)
    return path[: found.start()] if found and found.end() == len(path) else path


def beside(path: str, archive_id: str) -> list[StateFile]:
    """Those of all its groups. An empty id stands for one that is not known."""
    paths = locations.starting_with(path, ".state-")
    return [
        StateFile(one, found[1], int(found[3]), found[4])
        for one in paths
        if (found := _SUFFIX.fullmatch(one, len(path))) and archive_id[:8] in ("", found[2])
    ]


def as_new(frame: StoredFrame) -> NewFrame:
    """All that it holds, of every role, to be written afresh."""
    snapshot = frame.snapshot()
    for part in snapshot.models:
        for one in (part.description, part.training):
            for custom in one.customs if one else ():
                custom.pickle()  # if it is damaged, fail before anything is written
    return NewFrame(frame.info, snapshot, frame.reader.metadata, limits.KEYFRAME_INTERVAL)


class StateFiles:
    def __init__(
        self, path: str, archive_id: str, group: str | None, segmented: bool = False
    ) -> None:
        self._archive_path, self._archive_id, self._group = path, archive_id, group
        self._is_segmented = segmented or isinstance(path, urls.Url)
        self._start = f".state-{_mark(group)}-"
        self._ours = f"{self._start}{archive_id[:8]}-"

    @classmethod
    def of(cls, history: History) -> "StateFiles":
        return cls(history.path, history.archive.id, history.group_name)

    def _paths(self) -> list[str]:
        """Oldest first."""
        return self._finished(locations.starting_with(self._archive_path, self._ours))

    def _finished(self, paths: list[str]) -> list[str]:
        start = self._archive_path + self._ours
        return [one for one in paths if one.startswith(start) and not one.endswith(UNFINISHED)]

    def _number(self, path: str) -> int:
        return int(path.rpartition(self._ours)[2].partition("-")[0])

    def write(self, frame: NewFrame, parity: bool, number: int | None = None) -> None:
        if number is None:
            paths = self._paths()
            number = self._number(paths[-1]) + 1 if paths else 0
        path = urls.with_suffix(self._archive_path, f"{self._ours}{number:09d}-{frame.info.id}")
        name, is_segmented = os.path.basename(path), self._is_segmented
        # On a disk it has one name, so that kills leave at most one.
        unfinished = f"{self._archive_path}{self._start}unfinished"
        locations.remove(
            temporary := urls.with_suffix(path, UNFINISHED) if is_segmented else unfinished
        )
        archive = opening.open_for_writing(
            temporary, name, "x", segmented=is_segmented, guarded=False
        )
        try:
            local.copy_mode(self._archive_path, temporary)
            if parity:
                archive.use_parity()
            archive.group(None).write_frame(replace(frame, tolerance=None, base=None), None)
            archive.flush(final=True)
        finally:
            archive.unlock()
            archive.reader.close()
        if is_segmented:
            locations.publish(temporary, path, name, replace=True)
        else:
            local.publish(temporary, path, replace=True)

    def prune(self, keep: int) -> None:
        """Also those of an archive that this one has replaced."""
        paths = locations.starting_with(self._archive_path, self._start)
        kept = self._finished(paths)[-keep:] if keep else []
        for path in paths:
            if path not in kept:
                locations.remove(path)
                places.remove(self._archive_path, self._parts_of(path))
        if self._is_segmented:
            locations.remove_stray_segments(self._archive_path, self._start, kept)

    def _parts_of(self, path: str) -> str:
        return places.of_state(self._archive_id, self._group, path.rpartition("-")[2])

    def size(self) -> int:
        return sum(locations.size(path, path) for path in self._paths())

    def frame_ids(self) -> set[str]:
        return {path.rpartition("-")[2] for path in self._paths()}

    def read(self, frame_id: str | None = None) -> StoredFrame | None:
        """That frame's, or the newest. One that is damaged is passed over, with a warning."""
        for path in reversed(self._paths()):
            if frame_id is None or path.endswith(f"-{frame_id}"):
                try:
                    frame = self._whole(History.open(path, os.path.basename(path), None).frame(0))
                    if not frame.reader.is_sharded:  # of which each rank reads only its share
                        frame.snapshot()
                except (TrajstoreError, IndexError) as error:
                    text.warn(f"passing over a training state that cannot be read: {error}")
                else:
                    return frame
        return None

    def _whole(self, frame: StoredFrame) -> StoredFrame:
        if not frozen.is_left_out(frame):
            return frame
        path = self._archive_path
        with contextlib.closing(History.open(path, os.path.basename(path), self._group)) as history:
            return frozen.put_back(frame, history.group, history.group.infos())

    def copy_to(self, other: "StateFiles", frame_ids: Collection[str]) -> None:
        """Written afresh, so that no damage comes along. One that is damaged gets a warning."""
        for path in self._paths():
            if path.rpartition("-")[2] in frame_ids:
                name = os.path.basename(path)
                try:
                    with contextlib.closing(History.open(path, name, None)) as history:
                        other.write(as_new(self._whole(history.frame(0))), True, self._number(path))
                except (DamageError, FormatError, IndexError) as error:
                    text.warn(f"not copying a training state that cannot be read: {error}")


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
