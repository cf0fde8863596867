"""The temporary folders that trainers resume from. A machine's processes share their files."""

import contextlib
import glob
import multiprocessing.util
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from trajstore._base.types import checksum
from trajstore._history.stored import StoredFrame
from trajstore._storage import local
from trajstore._trainers.checkpoints import ORIGIN
from trajstore.errors import LockedError, StorageError, UsageError

_START, _INNER, _UNFINISHED = "trajstore-checkpoint-", "checkpoint", "unfinished"


def made_once(loop: str, frame: StoredFrame, write: Callable[[str], None]) -> str:
    """Return a new folder with a frame's checkpoint. It goes when this process ends, if not before.

    If another process has that checkpoint, its files are linked and `write` is not called.
    """
    machine = f"{_START}{checksum(socket.gethostname().encode()) >> 32:08x}-"
    content = ascii(
        (loop, frame.archive_id, frame.info.id, frame.info.digests, frame.info.has_state)
    )
    prefix = f"{machine}{checksum(content.encode()):016x}-"
    _remove_abandoned(machine)
    folder = tempfile.mkdtemp(prefix=prefix)
    # Unlike `atexit`, this runs in a child of `multiprocessing` too, and only in its own process.
    lock = local.lock_directory(folder, folder)
    multiprocessing.util.Finalize(None, _remove, (folder, lock), exitpriority=0)
    unfinished, inner = os.path.join(folder, _UNFINISHED), os.path.join(folder, _INNER)
    with local.os_errors(folder, "write a checkpoint"), _taking_turns(prefix, folder):
        others = (one for one in _folders(prefix, _INNER) if _is_ours(one, folder))
        if not any(_link(os.path.join(one, _INNER), unfinished) for one in others):
            os.mkdir(unfinished)
            write(unfinished)
        os.rename(unfinished, inner)
    return inner


def _folders(prefix: str, inner: str) -> list[str]:
    pattern = os.path.join(glob.escape(tempfile.gettempdir()), f"{prefix}*", inner, "")
    return [os.path.dirname(os.path.dirname(one)) for one in glob.glob(pattern)]


def _remove_abandoned(prefix: str) -> None:
    # Only a folder that has something in it is sure to be locked by a living owner.
    for folder in _folders(prefix, "*"):
        with contextlib.suppress(StorageError):  # its owner lives, or is another user
            _remove(folder, local.lock_directory(folder, folder))


def _is_ours(path: str, own: str) -> bool:
    """Whether a folder belongs to this user. Anyone may put one of the right name there."""
    with contextlib.suppress(OSError):
        return os.lstat(path).st_uid == os.lstat(own).st_uid
    return False


@contextlib.contextmanager
def _taking_turns(prefix: str, own: str) -> Iterator[None]:
    """Wait while another process writes the same checkpoint. At worst, both write it."""
    path, lock = os.path.join(tempfile.gettempdir(), f"{prefix}turn"), None
    while lock is None:
        try:
            os.makedirs(path, 0o700, exist_ok=True)
            if not _is_ours(path, own):
                break
            lock = local.lock_directory(path, path)
        except LockedError:
            time.sleep(0.05)
        except OSError:
            break
    try:
        yield
    finally:
        if lock is not None:
            _remove(path, lock)


def _link(source: str, out: str) -> bool:
    try:
        files = [path for path in Path(source).rglob("*") if path.is_file() and path.name != ORIGIN]
        for path in files:
            (new := Path(out, path.relative_to(source))).parent.mkdir(parents=True, exist_ok=True)
            os.link(path, new)
        if files and os.path.isdir(source):  # so it was not being removed while it was listed
            return True
    except OSError:
        pass
    shutil.rmtree(out, ignore_errors=True)
    return False


def _is_temporary(folder: Any) -> bool:
    if not isinstance(folder, str | os.PathLike):
        return False
    path = Path(folder)
    is_named_so = path.name == _INNER and path.parent.name.startswith(_START)
    return is_named_so and path.parent.parent == Path(tempfile.gettempdir())


def remove(folder: Any) -> None:
    """Remove a checkpoint that a trainer has read, if it is one of these."""
    if _is_temporary(folder):
        with contextlib.suppress(OSError):  # another rank was faster
            os.rename(folder, gone := Path(folder).with_name(_UNFINISHED))
            shutil.rmtree(gone)


def refuse_if_used(title: str, folder: Any) -> None:
    if _is_temporary(folder) and not os.path.isdir(folder):
        raise UsageError(
            f"{title}: this checkpoint was removed when a trainer had read it. Call `checkpoint` "
            "again for each use."
        )


def _remove(folder: str, lock: local.LockedFile) -> None:
    lock.close()
    shutil.rmtree(folder, ignore_errors=True)
