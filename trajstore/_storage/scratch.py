"""Temporary folders, and removing the temporary files and folders of processes that were killed.

A temporary file is locked for as long as its process needs it. A temporary folder has such a file
beside it. So one that can be locked is abandoned.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator

from trajstore._base import paths, system
from trajstore._storage import local

_FOLDER = ".d"


@contextlib.contextmanager
def folder_beside(path: str, name: str) -> Iterator[str]:
    """Yield a private folder in which to prepare `path`. Errors refer to it as `name`."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    remove_abandoned(path)
    marker, lock = local.locked_temporary(path, name)
    with contextlib.closing(lock):
        try:
            os.mkdir(marker + _FOLDER, 0o700)
            yield marker + _FOLDER
        finally:
            _remove(marker)


def folder(name: str) -> contextlib.AbstractContextManager[str]:
    """Return a context with a private folder in the system's temporary folder."""
    return folder_beside(os.path.join(tempfile.gettempdir(), "trajstore"), name)


def remove_abandoned(path: str) -> None:
    """Remove what killed processes have left in the folder that `path` is in."""
    folder = os.path.dirname(path)
    with contextlib.suppress(OSError):
        for file in paths.temporaries_among(os.listdir(folder), path):
            _remove_unless_locked(os.path.join(folder, file))


def _remove_unless_locked(path: str) -> None:
    # It also stays if it is another user's, or if this file system has no locks to tell by.
    with contextlib.suppress(OSError):
        descriptor = system.open_file(path, os.O_RDWR)
        try:
            system.lock(descriptor)
            _remove(path)
        finally:
            system.close(descriptor)


def _remove(marker: str) -> None:
    shutil.rmtree(marker + _FOLDER, ignore_errors=True)
    if not os.path.lexists(marker + _FOLDER):  # else a later process tries again
        local.discard(marker)
