"""The file that a writer appends to, for as long as it is that writer's own."""

import os
import tempfile

from trajstore._storage import local
from trajstore._storage.local import LocalFile, LockedFile
from trajstore._storage.protocol import Appendable
from trajstore.errors import StorageError

_PIECE = 8 << 20
REPLACED, SHARED = "it was replaced, moved or deleted", "another writer has added to it"


class OwnedFile(Appendable):
    """A locked file that its writer watches, in case it is replaced or another writer adds to it.

    A lock does not keep a file from being replaced, and on some mounts it does not reach other
    machines. A writer that has lost its file goes on in a copy, so that nobody's frames are lost.
    """

    features = LocalFile.features

    def __init__(self, path: str, locked: LockedFile) -> None:
        self.name, self._path, self._locked = locked.name, path, locked
        # A descriptor of its own, which outlives the lock and which a forked child may keep.
        self._reader = LocalFile(path, self.name)
        self._size = locked.size()
        self.notice: str | None = None

    def size(self) -> int:
        return self._reader.size()

    def read(self, offset: int, length: int) -> bytes:
        return self._reader.read(offset, length)

    def descriptor(self) -> int | None:
        return self._reader.descriptor()

    def is_at(self, path: str) -> bool:
        return self._reader.is_at(path)

    def lost(self) -> str | None:
        if not self._locked.is_at(self._path):
            return REPLACED
        LocalFile(self._path, self.name).close()  # opening is what makes NFS ask its server
        return SHARED if self._locked.size() != self._size else None

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        folder, name = os.path.split(self._path)
        folder = folder if os.path.isdir(folder) else tempfile.gettempdir()
        path = os.path.join(folder, f"{name.partition('.')[0]}.rescued-{os.urandom(3).hex()}.tar")
        old, starts = self._locked, range(0, size, _PIECE)
        pieces = (old.read(at, min(_PIECE, size - at)) for at in starts)
        self._locked = local.create(path, self.name, pieces, replace=False, like=old.fd)
        self._path, self._reader, self._size = path, LocalFile(path, self.name), self._locked.size()
        old.close()
        self.notice = (
            f"{self.name}: {why} while this writer had it open. No frame is lost: all of this "
            f"writer's, and any that follow, are in {path}."
        )

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._before_a_change()
        try:
            self._locked.write(offset, data)
        except OSError:
            self._size = self._locked.size()
            raise
        if data:
            self._size = max(self._size, offset + len(data))

    def truncate(self, size: int) -> None:
        self._before_a_change()
        self._locked.truncate(size)
        self._size = size

    def _before_a_change(self) -> None:
        if (size := self._locked.size()) > self._size:
            self.go_on_in_a_copy(SHARED, self._size)
        elif size < self._size:
            raise StorageError(f"{self.name}: another program has cut it short. Open it again.")

    def sync(self) -> None:
        self._locked.sync()

    def unlock(self) -> None:
        self._locked.close()

    def close(self) -> None:
        self.unlock()
        self._reader.close()
