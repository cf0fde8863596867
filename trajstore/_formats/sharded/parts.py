"""The ranks' archives, each opened when it is first needed."""

import threading
from collections.abc import Callable

from trajstore._base.types import FrameInfo, Schema
from trajstore._formats.checked import Fault
from trajstore._formats.protocol import ArchiveReader, FrameReader, Joiner
from trajstore._formats.sharded import places, stubs
from trajstore._formats.sharded.joined import JoinedFrame, PartFrame
from trajstore._storage.location import Location
from trajstore.errors import UsageError

_MOST_OPEN = 768  # many systems allow a process 1024 files


class _RankArchive:
    def __init__(self, archive: ArchiveReader) -> None:
        self.archive, self._group = archive, archive.group(None)
        self._slots: tuple[Schema | None, dict[tuple[str, str], int]] = None, {}

    def frame(self, label: str) -> PartFrame | None:
        if (position := self._group.labelled(label)) is None:
            return None
        reader = self._group.open(self._group.info(position), explain=False)
        if (known := self._slots)[0] is not reader.schema:
            slots = {(one.role, one.key): at for at, one in enumerate(reader.schema.tensors)}
            known = self._slots = reader.schema, slots
        return PartFrame(reader, known[1])


class Parts(Joiner):
    def __init__(self, location: Location, opener: Callable[[Location], ArchiveReader]) -> None:
        self._location, self.name, self._opener = location, location.name, opener
        self.is_remote, self.folder_name = location.is_url, places.home(location).name
        self._open: dict[tuple[str, int], _RankArchive] = {}
        self._lock, self._is_closed = threading.Lock(), False

    def join(self, frame: FrameReader, info: FrameInfo) -> FrameReader:
        return JoinedFrame(frame, info, self) if stubs.is_stub(frame.schema) else frame

    def file_name(self, folder: str, rank: int) -> str:
        return places.part(self._location, folder, rank).name

    def frame(self, folder: str, rank: int, label: str) -> PartFrame:
        if self._is_closed:
            raise UsageError(f"{self.name}: the archive is closed. Read inside the `with` block.")
        part = self._open.get((folder, rank))
        if part and (found := part.frame(label) or (part.archive.refresh() and part.frame(label))):
            return found
        name = self.file_name(folder, rank)
        part = _RankArchive(self._opener(places.part(self._location, folder, rank)))
        with self._lock:
            if len(self._open) >= _MOST_OPEN:  # frames are read rank by rank, so keep the first
                self._open.popitem()
            self._open[folder, rank] = part
        if (found := part.frame(label)) is None:
            raise Fault(name, "the frame is not in it")
        return found

    def reopen(self) -> "Parts":
        return Parts(self._location, self._opener)

    def close(self) -> None:
        self._is_closed, parts, self._open = True, self._open, {}
        for part in parts.values():
            part.archive.close()
