"""Keeping the files that come from an archive as private as that archive is."""

import contextlib
import os
import stat
import sys

PRIVATE = 0o600


def copy(model: str | int, path: str) -> None:
    """Give the file at `path` the permissions of `model`, which is a path or a descriptor."""
    with contextlib.suppress(OSError):  # some mounts have no permissions
        os.chmod(path, _allowed_by(os.stat(model), path) | PRIVATE)


def limit(path: str, *models: str) -> None:
    """Take from a new file or folder each permission that one of the existing `models` lacks."""
    for model in models:
        with contextlib.suppress(OSError):
            own, allowed = os.stat(path).st_mode, _allowed_by(os.stat(model), path)
            if stat.S_ISDIR(own):
                allowed |= (allowed & 0o444) >> 2 | stat.S_ISGID  # who may read it may enter it
            os.chmod(path, stat.S_IMODE(own) & (allowed | 0o700))


def _allowed_by(model: os.stat_result, path: str) -> int:
    """Return the model's read and write bits, as far as they mean the same people at `path`."""
    mode = stat.S_IMODE(model.st_mode) & 0o666
    group, others = mode >> 3 & 0o7, mode & 0o7
    if sys.platform != "win32" and group != others and os.stat(path).st_gid != model.st_gid:
        try:
            os.chown(path, -1, model.st_gid)
        except OSError:  # this user is not in the model's group
            return mode & 0o700 | (group & others) * 0o011
    return mode
