"""The Windows half of `system.py`, which says what each function does."""

import contextlib
import ctypes
import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trajstore._base.paths import temporary_beside

assert sys.platform == "win32"  # which also keeps mypy from checking the rest for another system

import msvcrt  # noqa: E402
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID, WCHAR  # noqa: E402

FOLDER_LOCK: str | None = ".trajstore-lock"
OPEN_FILES_BLOCK = True
O_DIRECTORY = 0
MOST_PROCESSES = 61

_GENERIC_READ, _GENERIC_WRITE, _DELETE, _READ_ATTRIBUTES = 0x80000000, 0x40000000, 0x10000, 0x80
_SHARE_READ_WRITE_DELETE = 7
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_LOCK_EXCLUSIVELY_OR_FAIL = 3
_REPLACE_EXISTING, _POSIX_SEMANTICS, _WRITE_THROUGH = 1, 2, 8
_END_OF_FILE_INFO, _RENAME_INFO_EX = 6, 22
_ERROR_LOCK_VIOLATION, _ERROR_HANDLE_EOF = 33, 38

# Nobody else can read a locked byte, so it lies where no file reaches.
_LOCKED_BYTE = 1 << 62
# A virus scanner or an indexer holds a new file for a moment, and keeps it from being renamed.
_RETRY_SECONDS = (0.01, 0.05, 0.2, 0.5, 1.0)


class _Overlapped(ctypes.Structure):
    _fields_ = (("internal", LPVOID * 2), ("offset", ctypes.c_uint64), ("event", HANDLE))


_kernel = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel.CreateFileW.restype = HANDLE
_kernel.CreateFileW.argtypes = (LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE)
_kernel.CloseHandle.argtypes = (HANDLE,)
_kernel.ReadFile.argtypes = _kernel.WriteFile.argtypes = (HANDLE, LPVOID, DWORD, LPVOID, LPVOID)
_kernel.LockFileEx.argtypes = (HANDLE, DWORD, DWORD, DWORD, DWORD, LPVOID)
_kernel.UnlockFileEx.argtypes = (HANDLE, DWORD, DWORD, DWORD, LPVOID)
_kernel.SetFileInformationByHandle.argtypes = (HANDLE, ctypes.c_int, LPVOID, DWORD)
_kernel.GetFinalPathNameByHandleW.argtypes = (HANDLE, LPVOID, DWORD, DWORD)
_kernel.MoveFileExW.argtypes = (LPCWSTR, LPCWSTR, DWORD)
_handle = msvcrt.get_osfhandle


def _check(succeeded: int) -> None:
    if not succeeded:
        raise ctypes.WinError(ctypes.get_last_error())


def _at(offset: int) -> Any:
    if not 0 <= offset < 1 << 63:  # it would wrap, and -1 means the end of the file
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    return ctypes.byref(_Overlapped(offset=offset))


def _set(fd: int, kind: int, value: Any) -> None:
    size = ctypes.sizeof(value)
    _check(_kernel.SetFileInformationByHandle(_handle(fd), kind, ctypes.byref(value), size))


def after_fork(action: Callable[[], None]) -> None:
    pass


def hold_during_fork(lock: threading.Lock) -> None:
    pass


def _open(path: str, access: int, creation: int = _OPEN_EXISTING) -> int:
    """Open a file so that, unlike with `os.open`, it can be renamed and deleted while open."""
    handle = _kernel.CreateFileW(path, access, _SHARE_READ_WRITE_DELETE, None, creation, 0, None)
    _check(handle != HANDLE(-1).value)
    try:
        return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)
    except OSError:
        _kernel.CloseHandle(handle)
        raise


@contextlib.contextmanager
def _opened(path: str, access: int) -> Iterator[int]:
    fd = _open(path, access)
    try:
        yield fd
    finally:
        os.close(fd)


def open_file(path: str, flags: int, mode: int = 0o666) -> int:
    """Open or create a file. A new one gets its folder's permissions, whatever `mode` is."""
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS
    access = _GENERIC_READ | (_GENERIC_WRITE if flags & os.O_RDWR else 0)
    return _open(path, access, creation if flags & os.O_CREAT else _OPEN_EXISTING)


def close(fd: int) -> None:
    # Windows may take its time over a lock that is left for it to release.
    _kernel.UnlockFileEx(_handle(fd), 0, 1, 0, _at(_LOCKED_BYTE))
    os.close(fd)


def _identity(fd: int) -> int | str:
    """Return what identifies an open file within its volume.

    Do not keep the result: on FAT, renaming a file changes its number.
    """
    if number := os.fstat(fd).st_ino:
        return number
    # Some network and cloud drives give every file the number 0.
    name, as_opened_without_drive = ctypes.create_unicode_buffer(1 << 15), 8 | 4
    _check(_kernel.GetFinalPathNameByHandleW(_handle(fd), name, len(name), as_opened_without_drive))
    return name.value.lower()


def is_at(fd: int | None, opened: os.stat_result, path: str) -> bool:
    with _opened(path, _READ_ATTRIBUTES) as there:
        ours = opened.st_ino if fd is None else _identity(fd)
        return opened.st_dev == os.fstat(there).st_dev and ours == _identity(there)


def read(fd: int, length: int, offset: int) -> bytes:
    buffer, count = ctypes.create_string_buffer(min(length, 1 << 30)), DWORD()
    if not _kernel.ReadFile(_handle(fd), buffer, len(buffer), ctypes.byref(count), _at(offset)):
        code = ctypes.get_last_error()  # a signal's handler may have overwritten it by now
        if code != _ERROR_HANDLE_EOF and offset < os.fstat(fd).st_size:
            raise ctypes.WinError(code)
    return ctypes.string_at(buffer, count.value)


def write(fd: int, data: memoryview, offset: int) -> int:
    piece, count = bytes(data[: 16 << 20]), DWORD()
    _check(_kernel.WriteFile(_handle(fd), piece, len(piece), ctypes.byref(count), _at(offset)))
    return count.value


def truncate(fd: int, size: int) -> None:
    # `os.ftruncate` goes by the file's position, which another thread's read would move.
    _set(fd, _END_OF_FILE_INFO, ctypes.c_int64(size))


def lock(fd: int) -> None:
    if not _kernel.LockFileEx(_handle(fd), _LOCK_EXCLUSIVELY_OR_FAIL, 0, 1, 0, _at(_LOCKED_BYTE)):
        code = ctypes.get_last_error()
        raise BlockingIOError() if code == _ERROR_LOCK_VIOLATION else ctypes.WinError(code)


def sync(fd: int) -> None:
    os.fsync(fd)


def sync_path(path: str) -> None:
    with _opened(path, _GENERIC_WRITE) as fd:
        os.fsync(fd)


def sync_folder(path: str) -> None:
    """Do nothing: Windows cannot sync a folder, so moves are asked to write through instead."""


def _patiently(action: Callable[[], None]) -> None:
    for seconds in _RETRY_SECONDS:
        with contextlib.suppress(PermissionError):
            return action()
        time.sleep(seconds)
    action()


def _move(old: str, new: str, flags: int = 0) -> None:
    _check(_kernel.MoveFileExW(old, new, flags | _WRITE_THROUGH))


def move(old: str, new: str) -> None:
    _patiently(lambda: _move(old, new))


def _rename_over(old: str, new: str, kind: int = _RENAME_INFO_EX) -> None:
    """Replace `new` in one step although it is open, which NTFS can do since Windows 10."""
    new = os.path.abspath(new)
    size = len(new.encode("utf-16-le", "surrogatepass"))

    class Request(ctypes.Structure):
        _fields_ = (
            ("flags", DWORD),
            ("root", HANDLE),
            ("size", DWORD),
            ("name", WCHAR * (size // 2 + 1)),
        )

    with _opened(old, _DELETE) as fd:
        _set(fd, kind, Request(_REPLACE_EXISTING | _POSIX_SEMANTICS, None, size, new))
    with contextlib.suppress(OSError):
        sync_path(new)  # this rename cannot be asked to write through


def _replace(old: str, new: str) -> None:
    try:
        return _move(old, new, _REPLACE_EXISTING)
    except PermissionError:  # it is open
        if not os.path.isfile(new):
            raise
    with contextlib.suppress(OSError):
        return _rename_over(old, new)
    with _set_aside(new):
        _move(old, new)


def replace(old: str, new: str) -> None:
    _patiently(lambda: _replace(old, new))


@contextlib.contextmanager
def _set_aside(path: str) -> Iterator[None]:
    """Move a file aside during the block; delete it afterwards, or put it back on an error.

    Outside NTFS, a deleted file keeps its name for as long as it is open.
    """
    _move(path, aside := temporary_beside(path))
    try:
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            _move(aside, path)
        raise
    with contextlib.suppress(OSError):
        os.chmod(aside, 0o666)  # a read-only file cannot be deleted
    with contextlib.suppress(OSError):
        os.unlink(aside)


def remove(path: str) -> None:
    if not os.path.isfile(path):
        return os.unlink(path)
    with _set_aside(path):
        pass


def free_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
    _check(ctypes.WinDLL("kernel32", use_last_error=True).GlobalMemoryStatusEx(status))
    return int(status[2])


def output_encoding() -> str | None:
    # A console takes any text, but a pipe or a file would get a code page that lacks most of it.
    return None if os.environ.get("PYTHONIOENCODING") else "utf-8"


def is_broken_pipe(error: BaseException) -> bool:
    # The C runtime reports a pipe that is being closed as EINVAL.
    bare = type(error) is OSError and error.filename is None and not error.winerror
    return isinstance(error, BrokenPipeError) or (bare and error.args[:1] == (errno.EINVAL,))
