"""Files read and written by offset, and the lock that keeps a second writer out."""

import contextlib
import errno
import os
import stat
import weakref
from collections.abc import Iterable, Iterator

from trajstore._base import system, text
from trajstore._base.paths import locked_temporary_beside
from trajstore._storage import permissions
from trajstore._storage.protocol import Sink, Source, StorageFeatures
from trajstore.errors import (
    ExistingFileError,
    LockedError,
    MissingFileError,
    StorageError,
    TrajstoreError,
    UsageError,
)


@contextlib.contextmanager
def os_errors(name: str, action: str) -> Iterator[None]:
    """Re-raise an OSError from the block as a StorageError that names the file and the action."""
    try:
        yield
    except TrajstoreError:
        raise
    except OSError as error:
        raise storage_error(name, action, error) from None


def storage_error(name: str, action: str, error: OSError, advice: str = "") -> StorageError:
    kinds = {errno.ENOENT: MissingFileError, errno.EEXIST: ExistingFileError}
    kind = kinds.get(error.errno or 0, StorageError)
    reason = str(error.strerror or error).removesuffix(".")
    if error.errno == errno.ENOENT:  # in the same words on every system
        reason = os.strerror(errno.ENOENT)
    ours = kind(f"{name}: cannot {action}: {reason}.{advice}")
    ours.errno = error.errno
    return ours


class LocalFile(Source):
    features = StorageFeatures(grows=True, slow_requests=False)

    def __init__(self, path: str, name: str, flags: int = os.O_RDONLY, mode: int = 0o666) -> None:
        self.name = name
        with os_errors(name, "open it"):
            self._fd = system.open_file(path, flags, mode)
        self._closer = weakref.finalize(self, system.close, self._fd)
        self._closer.atexit = False
        self._identity = os.fstat(self._fd)
        if not stat.S_ISREG(self._identity.st_mode) and not flags & system.O_DIRECTORY:
            raise StorageError(f"{name}: expected an archive, but this is not a regular file.")

    @property
    def fd(self) -> int:
        if not self._closer.alive:
            raise UsageError(f"{self.name}: the archive is closed. Read inside the `with` block.")
        return self._fd

    def size(self) -> int:
        return os.fstat(self.fd).st_size

    def read(self, offset: int, length: int) -> bytes:
        try:
            data = system.read(self.fd, length, offset)
            while len(data) < length:
                more = system.read(self.fd, length - len(data), offset + len(data))
                if not more:
                    break
                data += more
        except OSError as error:
            advice = ""
            if error.errno == errno.EACCES:  # on SMB, only the descriptor with the lock may read
                for other in list(_locked):
                    same = os.path.samestat(other._identity, self._identity)
                    if same and other is not self and other._closer.alive:
                        return other.read(offset, length)
                advice = " On an SMB share, an archive can be read only once its writer has closed."
            raise storage_error(self.name, f"read byte {offset}", error, advice) from None
        return data

    def descriptor(self) -> int | None:
        return self.fd if hasattr(os, "pread") else None

    def is_at(self, path: str) -> bool:
        try:
            return system.is_at(self._fd if self._closer.alive else None, self._identity, path)
        except OSError:
            return False

    def close(self) -> None:
        self._closer()


class LockedFile(LocalFile, Sink):
    """A file that this process alone writes. The kernel drops the lock when the process dies."""

    def __init__(self, path: str, name: str, flags: int = os.O_RDWR, mode: int = 0o666) -> None:
        super().__init__(path, name, flags, mode)
        _locked.add(self)
        try:
            system.lock(self.fd)
        except BlockingIOError:
            self.close()
            raise LockedError(
                f"{name}: another writer has this archive open. Close it or wait for it, or write "
                "to another file; reading works meanwhile."
            ) from None
        except OSError as error:
            text.warn(
                f"{name}: this file system has no locks ({error.strerror}). Going on: make sure "
                "yourself that there is only one writer."
            )

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            written = system.write(self.fd, view, offset)
            view, offset = view[written:], offset + written

    def truncate(self, size: int) -> None:
        system.truncate(self.fd, size)

    def sync(self) -> None:
        system.sync(self.fd)


class _FolderLock(LockedFile):
    """A lock on a file in the folder, for a system that cannot lock the folder itself."""

    _held: str | None = None

    def __init__(self, folder: str, file: str, name: str) -> None:
        self._file, path = file, os.path.join(folder, file)
        super().__init__(path, name, os.O_RDWR | os.O_CREAT)
        self._held = path

    def is_at(self, path: str) -> bool:
        return super().is_at(os.path.join(path, self._file))

    def close(self) -> None:
        held, self._held = self._held, None
        if held and super().is_at(held):
            discard(held)
        super().close()


_locked: "weakref.WeakSet[LockedFile]" = weakref.WeakSet()


def _drop_inherited_locks() -> None:
    """Close the locked files in a forked child, such as a data loader's worker.

    The child must not keep the archive locked after the trainer is gone.
    """
    for file in list(_locked):
        file.close()


system.after_fork(_drop_inherited_locks)


def lock_existing(path: str, name: str) -> LockedFile | None:
    """Open and lock the file at `path`, or return None if there is none."""
    while True:
        try:
            file = LockedFile(path, name)
        except MissingFileError:
            return None
        if file.is_at(path):
            return file
        file.close()  # replaced between our open and our lock


def lock_directory(path: str, name: str) -> LockedFile:
    if not system.FOLDER_LOCK:
        return LockedFile(path, name, os.O_RDONLY | system.O_DIRECTORY)
    while not (file := _FolderLock(path, system.FOLDER_LOCK, name)).is_at(path):
        file.close()  # its last holder removed it between our open and our lock
    return file


def locked_temporary(
    path: str, name: str, like: str | int | None = None, suffix: str = ""
) -> tuple[str, LockedFile]:
    """Create a temporary file beside `path`, with the permissions of `like` if that exists."""
    has_model = like is not None and os.path.exists(like)
    flags, mode = os.O_RDWR | os.O_CREAT | os.O_EXCL, permissions.PRIVATE if has_model else 0o666
    while True:
        temporary = locked_temporary_beside(path) + suffix
        # Before it is locked, another process may take it for abandoned and remove it.
        with contextlib.suppress(LockedError):
            if (file := LockedFile(temporary, name, flags, mode)).is_at(temporary):
                break
            file.close()
    if like is not None:
        permissions.copy(like, temporary)
    return temporary, file


def create(
    path: str, name: str, pieces: Iterable[bytes], *, replace: bool, like: str | int | None = None
) -> LockedFile:
    """Make a locked file that appears at `path` whole or not at all.

    It has the permissions of `like`, a path or a descriptor, or else of the file that it replaces.
    """
    with os_errors(name, "create it"):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        temporary, file = locked_temporary(path, name, path if like is None else like)
        try:
            for piece in pieces:
                file.write(file.size(), piece)
            file.sync()
            publish(temporary, path, replace=replace)
        except BaseException:
            file.close()
            discard(temporary)
            raise
    return file


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        system.remove(path)


def publish(temporary: str, path: str, *, replace: bool) -> None:
    """Move a finished file to its name, durably."""
    if replace:
        system.replace(temporary, path)
    else:
        system.move(temporary, path)
    system.sync_folder(os.path.dirname(path) or ".")
