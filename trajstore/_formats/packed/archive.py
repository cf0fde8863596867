"""A packed archive, opened for reading."""

import contextlib
import threading
from collections.abc import Callable

from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.group import PackedGroup, group_numbers
from trajstore._formats.packed.log import commits
from trajstore._formats.packed.log.index import Index
from trajstore._formats.packed.user_files import UserFiles
from trajstore._formats.protocol import PACKED, ArchiveReader
from trajstore._storage.protocol import Source
from trajstore.errors import DamageError


class PackedArchive(ArchiveReader):
    features = PACKED

    def __init__(self, source: Source, salvaged: Index | None = None) -> None:
        self.name = source.name
        self.source = source
        self.log = commits.Log(source, b"" if salvaged else commits.read_header(source))
        self.id = self.log.archive_id.hex()
        self.index = salvaged or Index(self.log)
        if not salvaged:
            # Checking the last commits of what was uploaded whole would download them.
            self.log.last = self.log.last_commit(0 if source.features.grows else source.size())
            self.index.load(self.log.last)
        self.tables = Tables(source)
        self.files = UserFiles(self.log, self.index)
        self._lock = threading.Lock()

    @classmethod
    def salvaged(cls, source: Source, advance: Callable[[int], None]) -> "PackedArchive":
        """Opened without trusting its header, trailers or index."""
        from trajstore._formats.packed.salvage import rebuild_index

        with contextlib.suppress(DamageError):
            commits.read_header(source)  # a newer format is still refused
        archive = cls(source, salvaged=rebuild_index(source, advance))
        with contextlib.suppress(DamageError):  # for what other programs added after it
            archive.log.last = commits.Log(source, commits.read_header(source)).last_commit()
        return archive

    def size(self) -> int:
        return self.source.size()

    def group_names(self) -> list[str | None]:
        return list(group_numbers(self.index, self.tables))

    def group(self, name: str | None) -> PackedGroup:
        return PackedGroup(name, self.index, self.tables)

    def _model_paths(self) -> dict[str, str | None]:
        """Where keras_gtar's users look for each group's JSON."""
        groups = {name: self.group(name).descriptions() for name in self.group_names()}
        return {
            f"{'' if name is None else name + '/'}keras/model.json": found[-1].config
            for name, found in groups.items()
            if found
        }

    def record_paths(self, *, own: bool) -> list[str]:
        return self.files.paths() + (list(self._model_paths()) if own else [])

    def read_record(self, path: str) -> bytes | None:
        if path.endswith("keras/model.json") and (config := self._model_paths().get(path)):
            return config.encode()
        return self.files.read(path)

    def is_at(self, path: str) -> bool:
        return self.source.is_at(path)

    def reopen(self) -> "PackedArchive":
        return PackedArchive(self.source)

    def refresh(self) -> bool:
        with self._lock:
            known = self.log.last
            # A writer whose disk filled takes back a commit that we may have seen.
            if self.log.trailer_at(known.offset) != known:
                return False
            groups = group_numbers(self.index, self.tables)
            last = self.log.last_commit(trusted=known.end)
            self.index.load(last, known)
            self.log.last = last
            return groups == group_numbers(self.index, self.tables)

    def close(self) -> None:
        self.source.close()
