"""A packed archive, opened for reading or for appending."""

import contextlib
import os
import threading
from collections.abc import Callable

from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.group import PackedGroup, group_numbers
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.appender import Appender, first_commit
from trajstore._formats.packed.log.index import Index
from trajstore._formats.packed.user_files import UserFiles
from trajstore._storage.local import LockedFile, Source
from trajstore.errors import DamageError


def empty_archive() -> bytes:
    return first_commit(os.urandom(16))


class PackedArchive:
    def __init__(
        self, source: Source, writable: LockedFile | None = None, salvaged: Index | None = None
    ) -> None:
        self.name = source.name
        self.source = source
        self._log = commits.Log(source, b"" if salvaged else commits.read_header(source))
        self.id = self._log.archive_id.hex()
        # An object was uploaded whole, and checking its last commits would download them.
        trusted = source.size() if hasattr(source, "fetch") else 0
        self._last = commits.NO_TRAILER if salvaged else self._log.last_commit(trusted)
        self._index = salvaged or Index(self._log)
        if not salvaged:
            self._index.load(self._last)
        self._tables = Tables(source)
        self._appender = (
            Appender(writable, self._log, self._index, self._last) if writable else None
        )
        self._files = UserFiles(self._log, self._index)
        self._lock = threading.Lock()

    @classmethod
    def salvaged(cls, source: Source, advance: Callable[[int], None]) -> "PackedArchive":
        """Opened without trusting its header, trailers or index."""
        from trajstore._formats.packed.salvage import rebuild_index

        with contextlib.suppress(DamageError):
            commits.read_header(source)  # a newer format is still refused
        archive = cls(source, salvaged=rebuild_index(source, advance))
        with contextlib.suppress(DamageError):  # for what other programs added after it
            archive._last = commits.Log(source, commits.read_header(source)).last_commit()
        return archive

    def size(self) -> int:
        return self.source.size()

    def group_names(self) -> list[str | None]:
        return list(group_numbers(self._index, self._tables))

    def group(self, name: str | None) -> PackedGroup:
        return PackedGroup(name, self._index, self._tables, self._appender)

    def restart_group(self, name: str | None) -> None:
        if name in self.group_names():
            self.group(name).start()

    @property
    def _end(self) -> commits.Trailer:
        return self._appender.last if self._appender else self._last

    def _model_paths(self) -> dict[str, str | None]:
        """Where keras_gtar's users look for each group's JSON."""
        groups = {name: self.group(name).descriptions() for name in self.group_names()}
        return {
            f"{'' if name is None else name + '/'}keras/model.json": found[-1].config
            for name, found in groups.items()
            if found
        }

    def record_paths(self, *, own: bool) -> list[str]:
        return self._files.paths(self._end) + (list(self._model_paths()) if own else [])

    def read_record(self, path: str) -> bytes | None:
        if path.endswith("keras/model.json") and (config := self._model_paths().get(path)):
            return config.encode()
        return self._files.read(path, self._end)

    def accept_record(self, path: str) -> None:
        self._files.accept(path)

    def write_record(self, path: str, data: bytes) -> None:
        assert self._appender
        self._files.write(self._appender, path, data)

    def is_at(self, path: str) -> bool:
        return self.source.is_at(path)

    def reader(self) -> "PackedArchive":
        return PackedArchive(self.source)

    def refresh(self) -> bool:
        if self._appender:
            return True
        with self._lock:
            known = self._last
            # A writer whose disk filled takes back a commit that we may have seen.
            if self._log.trailer_at(known.offset) != known:
                return False
            groups = group_numbers(self._index, self._tables)
            last = self._log.last_commit(trusted=known.end)
            self._index.load(last, known)
            self._last = last
            return groups == group_numbers(self._index, self._tables)

    def expose(self) -> None:
        pass

    def flush(self) -> None:
        if self._appender:
            self._appender.seal(final=False)

    def finish(self) -> None:
        if self._appender:
            self._appender.seal(final=True)

    def stop_writing(self) -> None:
        if self._appender:
            self._appender.file.close()

    def close(self) -> None:
        self.stop_writing()
        self.source.close()
