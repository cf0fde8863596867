"""The archives that this process writes: one lock and one queue a file, one writer a group."""

import atexit
import contextlib
import threading
import weakref
from collections.abc import Callable

from trajstore._base import system
from trajstore._formats import opening
from trajstore._formats.protocol import ArchiveReader, ArchiveWriter
from trajstore._history import leftovers
from trajstore._history.queue import WriteJob, WriteQueue
from trajstore._history.state_files.replacing import replacing
from trajstore._storage.location import Location
from trajstore.errors import LockedError

# Told whether the process is exiting; else another writer wants the file, and an idle one closes.
Holder = Callable[[bool], None]


class OpenFile:
    def __init__(self, archive: ArchiveWriter, location: Location) -> None:
        self.archive, self.location = archive, location
        self.queue = WriteQueue()
        self.holders: dict[str | None, Holder] = {}

    def release(self, group: str | None) -> None:
        """Give up a group, and unlock the file after the last. Call this on the queue's thread."""
        del self.holders[group]
        if not self.holders:
            _open.remove(self)
            self.archive.unlock()


# Keeps claims apart. The queues' threads never take it, so a signal's handler can wait for them.
_lock = threading.RLock()
_open: list[OpenFile] = []


def _find(location: Location) -> OpenFile | None:
    for file in _open.copy():
        if file.location.options == location.options and file.archive.reader.is_at(
            location.address
        ):
            return file
    return None


def is_written(archive: ArchiveReader) -> bool:
    return any(one.archive.reader is archive for one in _open.copy())


def drain(location: Location) -> None:
    """Wait until what this process has appended to the file is in it."""
    if file := _find(location):
        file.queue.submit(WriteJob(file.archive.expose))
        file.queue.drain()


def claim(
    location: Location,
    mode: str,
    group: str | None,
    holder: Holder,
    segmented: bool,
    make: opening.MakeWriter,
) -> OpenFile:
    if mode == "w" and group is not None:
        mode = "a"
    if mode != "x" and (file := _find(location)):
        for other in list(file.holders.values()):
            other(False)
        file.queue.drain()
    with _lock:
        while file := None if mode == "x" else _find(location):
            if mode == "w" or file.holders.setdefault(group, holder) is not holder:
                raise LockedError(
                    f"{location}: another writer in this process has this archive open. Close it "
                    "first, or give each writer a `group` of its own."
                )
            file.queue.drain()  # its last holder may have been giving it up
            if file in _open:
                return file
        with replacing(location) if mode == "w" else contextlib.nullcontext():
            archive = opening.open_for_writing(location, mode, segmented=segmented, make=make)
            file = OpenFile(archive, location)
        leftovers.remove(location, is_segmented=archive.reader.features.segmented)
        file.holders[group] = holder
        _open.append(file)
        return file


# Exit hooks run last to first. This starts that of `weakref`, which closes a bucket's connections.
weakref.finalize(_lock, int)


@atexit.register
def _close_all() -> None:
    for file in list(_open):
        file.queue.drain()
        for holder in list(file.holders.values()):
            holder(True)


def _forget_parents_files() -> None:
    global _lock
    _lock = threading.RLock()
    _open.clear()


system.after_fork(_forget_parents_files)
