"""All that differs between operating systems. `windows.py` has the same names for Windows."""

import sys

if sys.platform == "win32":
    from trajstore._base.windows import *  # noqa: F403
else:
    import contextlib
    import errno
    import fcntl
    import os
    import threading
    from collections.abc import Callable

    # The file that is locked in a folder's stead, where a folder cannot be.
    FOLDER_LOCK: str | None = None
    OPEN_FILES_BLOCK = False  # whether one keeps its folder from being renamed, and the like
    O_DIRECTORY = os.O_DIRECTORY
    MOST_PROCESSES = sys.maxsize  # in one pool

    def after_fork(action: Callable[[], None]) -> None:
        """Have `action` called in the child process after each fork."""
        os.register_at_fork(after_in_child=action)

    def hold_during_fork(lock: threading.Lock) -> None:
        release = lock.release
        os.register_at_fork(before=lock.acquire, after_in_parent=release, after_in_child=release)

    def open_file(path: str, flags: int, mode: int = 0o666) -> int:
        # Without O_NONBLOCK, a path that is a pipe would hang here.
        return os.open(path, flags | os.O_NONBLOCK, mode)

    def close(fd: int) -> None:
        os.close(fd)

    def is_at(fd: int | None, opened: os.stat_result, path: str) -> bool:
        """Return whether `path` still leads to the opened file. `fd` is None once it is closed."""
        return os.path.samestat(opened, os.stat(path))

    def read(fd: int, length: int, offset: int) -> bytes:
        return os.pread(fd, length, offset)

    def write(fd: int, data: memoryview, offset: int) -> int:
        return os.pwrite(fd, data, offset)

    def truncate(fd: int, size: int) -> None:
        os.ftruncate(fd, size)

    def lock(fd: int) -> None:
        """Lock a file until it is closed. Raise BlockingIOError if another descriptor has it."""
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def sync(fd: int) -> None:
        # On macOS a plain fsync stops at the drive's cache.
        if hasattr(fcntl, "F_FULLFSYNC"):
            with contextlib.suppress(OSError):
                fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
                return
        os.fsync(fd)

    def sync_path(path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def sync_folder(path: str) -> None:
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some cannot sync a folder
                raise
        finally:
            os.close(folder)

    def move(old: str, new: str) -> None:
        """Rename a file, and raise FileExistsError if `new` is taken."""
        try:
            os.link(old, new)
        except OSError:
            # Some file systems have no hard links; there this check is not atomic.
            if os.path.lexists(new):
                raise FileExistsError(errno.EEXIST, "it exists already") from None
            os.rename(old, new)
        else:
            os.unlink(old)

    def replace(old: str, new: str) -> None:
        """Rename a file over another. Whoever has `new` open keeps reading its old contents."""
        os.replace(old, new)

    def remove(path: str) -> None:
        """Delete a file, and free its name at once even if the file is open."""
        os.unlink(path)

    def free_memory() -> int:
        """Estimate the free memory where /proc does not tell, as half of all that there is."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2

    def output_encoding() -> str | None:
        """Return the encoding for the command's output, or None to keep Python's choice."""
        return None

    def is_broken_pipe(error: BaseException) -> bool:
        return isinstance(error, BrokenPipeError)
