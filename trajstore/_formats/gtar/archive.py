"""A classic archive, opened for reading or for appending."""

import contextlib
import os
from collections.abc import Collection, Mapping

from trajstore._base.paths import bad_path, stays_inside
from trajstore._formats.gtar import containers, gtar_package, paths, store
from trajstore._formats.gtar.group import ClassicGroup
from trajstore._formats.gtar.store import Store
from trajstore._formats.protocol import GTAR, ArchiveReader, ArchiveWriter
from trajstore._storage.local import LockedFile
from trajstore.errors import FormatError, UsageError


class ClassicArchive(ArchiveReader, ArchiveWriter):
    """An archive in keras_gtar's layout, as both reader and writer.

    Its container cannot be read while it is written, so one object does both.
    """

    features = GTAR

    def __init__(
        self, kind: str, path: str, name: str, lock: LockedFile | None = None, *, warn: bool = True
    ) -> None:
        self._warn = warn
        self.name, self.id, self.reader = name, path, self
        self._store = Store(kind, path, name, lock)
        names = self._store.versions()
        if names and not _is_an_archive(kind, names):
            self._store.forget()
            what = "directory" if kind == containers.DIRECTORY else f"{kind[1:]} file"
            raise FormatError(
                f"{name}: this {what} is not an archive, and it was left untouched. If it holds "
                "checkpoints, 'trajstore import' makes an archive of them."
            )

    def size(self) -> int:
        items = self._store.members().items
        if self._store.kind == containers.DIRECTORY:
            return sum(item.size for item in items)
        return os.path.getsize(self._store.path)

    def group_names(self) -> list[str | None]:
        matches = filter(None, map(paths.parse, self._store.versions()))
        return list(dict.fromkeys(match["group"] for match in matches))

    def group(self, name: str | None) -> ClassicGroup:
        return ClassicGroup(self._store, name, self._warn)

    def restart_group(self, name: str | None) -> None:
        if name in self.group_names():
            self._store.rename(lambda member: None if _is_in(member, name) else member)

    def set_aside(
        self, name: str | None, new_name: str, successor: str | None, records: Mapping[str, bytes]
    ) -> None:
        assert successor is None  # only a fit that resumes asks for one, and this layout has none
        start = 0 if name is None else len(name) + 1
        own = (member for member in self._store.versions() if _is_in(member, name))
        moved = {member: f"{new_name}/{member[start:]}" for member in own}
        for path in moved.values():
            self.accept_record(path, copied=True)
        self._store.rename(lambda member: moved.get(member, member))
        self._store.write(list(records.items()))

    def record_paths(self, *, own: bool) -> list[str]:
        names = (name for name in self._store.versions() if name != paths.MARKER)
        return [name for name in names if own or not paths.parse(name)]

    def read_record(self, path: str) -> bytes | None:
        return self._store.read(path)

    def accept_record(self, path: str, *, copied: bool) -> None:
        # As in keras_gtar, the layout's own paths are open to the user here.
        too_long = self._store.kind == containers.TAR and len(path.encode(errors="ignore")) > 99
        if too_long or not stays_inside(path):
            raise bad_path(self.name, path)

    def write_record(self, path: str, data: bytes) -> None:
        self._store.write([(path, data)])

    def is_at(self, path: str) -> bool:
        return self._store.lock.is_at(path) if self._store.lock else path == self._store.path

    def reopen(self) -> "ClassicArchive":
        return ClassicArchive(self._store.kind, self._store.path, self.name)

    def expose(self) -> None:
        with contextlib.suppress(OSError):  # the writer meets it again when it flushes
            self._store.flush()

    def flush(self, *, final: bool = False) -> None:
        self._store.flush()

    def unlock(self) -> None:
        if self._store.lock:
            self._store.lock.close()

    def close(self) -> None:
        self.unlock()
        self._store.forget()


def _is_in(member: str, group: str | None) -> bool:
    return (found := paths.parse(member)) is not None and found["group"] == group


def open_locked(kind: str, path: str, lock: LockedFile, *, clear: bool) -> ClassicArchive:
    """Open a locked archive for appending.

    `clear` takes every group out of a directory; the user's other files stay.
    """
    archive, name = ClassicArchive(kind, path, lock.name, lock), lock.name
    if not archive._store.members().was_closed:
        raise UsageError(
            f"{name}: its writer died before closing it, so gtar cannot append to it. "
            f"'trajstore convert {name} new.tar' keeps every whole frame."
        )
    if kind != containers.TAR:
        gtar_package.load(name)
    if clear:
        archive._store.rename(lambda member: None if paths.parse(member) else member)
    return archive


def create(kind: str, path: str, name: str, replace: bool) -> LockedFile:
    gtar_package.load(name)
    return store.create(kind, path, name, replace)


def _is_an_archive(kind: str, names: Collection[str]) -> bool:
    own = paths.written_by_us(names) if kind == containers.DIRECTORY else map(paths.parse, names)
    return any(own) or any(
        name == paths.MARKER or name.endswith((".uni", ".ind")) for name in names
    )
