"""The classic containers: telling which a path is, and opening it to read or to write."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from trajstore._base import system
from trajstore._formats import tar
from trajstore._formats.gtar import gtar_package
from trajstore._formats.gtar.members import DirectoryMembers, Members, TarMembers
from trajstore._storage.local import LockedFile
from trajstore.errors import StorageError

# Each is the suffix by which gtar picks that container.
ZIP, SQLITE, TAR, DIRECTORY = ".zip", ".sqlite", ".tar", "/"


def by_name(name: str) -> str | None:
    """Return the classic container that a new archive of this name gets; None if it is packed."""
    return next((kind for kind in (ZIP, SQLITE, DIRECTORY) if name.lower().endswith(kind)), None)


def by_content(head: bytes) -> str | None:
    if tar.parse(head[: tar.BLOCK], 0):
        return TAR
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return ZIP
    return SQLITE if head.startswith(b"SQLite format 3\0") else None


def open_members(kind: str, path: str, name: str) -> Members:
    if kind == ZIP:
        from trajstore._formats.gtar.zip import ZipMembers

        return ZipMembers(path, name)
    if kind == SQLITE:
        from trajstore._formats.gtar.sqlite import SqliteMembers

        return SqliteMembers(path, name)
    return TarMembers(path, name) if kind == TAR else DirectoryMembers(path, name)


class MemberWriter(Protocol):
    def write(self, members: Iterable[tuple[str, bytes]]) -> None: ...

    def close(self) -> None:
        """Finish writing, so that all members are readable and on disk."""


def open_writer(kind: str, path: str, lock: LockedFile) -> MemberWriter:
    return _TarWriter(path, lock) if kind == TAR else _GtarWriter(kind, path, lock)


class _TarWriter:
    """Appends members to a classic tar file, in place of gtar's own writer.

    That one would bury a torn member under zeros, and does not report a full disk.
    """

    def __init__(self, path: str, lock: LockedFile) -> None:
        self._file = lock
        members = TarMembers(path, lock.name)
        self._end = members.end
        self._size: int | None = None
        members.close()

    def write(self, members: Iterable[tuple[str, bytes]]) -> None:
        if self._size is None:
            self._end = tar.end_cleanly(self._file, self._file, self._end)
        elif self._file.size() != self._size:
            raise StorageError(f"{self._file.name}: another writer has added to it.")
        self._size = None  # while a write may fail
        for name, data in members:
            header = tar.header(name, len(data), int(time.time()))
            block = header + data.ljust(tar.padded(len(data)), b"\0")
            self._file.write(self._end, block + tar.END_MARKER)
            self._end += len(block)
        self._size = self._file.size()

    def close(self) -> None:
        self._file.sync()


class _GtarWriter:
    def __init__(self, kind: str, path: str, lock: LockedFile) -> None:
        gtar = gtar_package.load(lock.name)
        self._kind, self._path, self._file = kind, path, lock
        self._written: list[str] = []
        self._links = tempfile.TemporaryDirectory(prefix="trajstore-")
        # gtar goes by the suffix, and we by the content.
        alias = path
        if kind != DIRECTORY and not path.endswith(kind):
            os.symlink(path, alias := os.path.join(self._links.name, f"archive{kind}"))
        mode = "w" if kind == ZIP and not lock.size() else "a"
        self._gtar = self._call(lambda: gtar.GTAR(alias + "/" * (kind == DIRECTORY), mode))

    def _call(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except RuntimeError as error:
            raise StorageError(f"{self._file.name}: gtar failed: {error}") from None

    def write(self, members: Iterable[tuple[str, bytes]]) -> None:
        def write_all() -> None:
            with self._gtar.getBulkWriter() as bulk:
                for name, data in members:
                    bulk.writeBytes(name, data)
                    if self._kind == DIRECTORY:
                        self._check_file(os.path.join(self._path, name), len(data))

        self._call(write_all)

    def _check_file(self, path: str, size: int) -> None:
        if not os.path.isfile(path) or os.path.getsize(path) != size:
            raise RuntimeError(f"{path} was not written in full; is the disk full?")
        self._written.append(path)

    def close(self) -> None:
        try:
            self._call(self._gtar.close)
        finally:
            self._links.cleanup()
        for path in self._written:
            system.sync_path(path)
        self._file.sync()
