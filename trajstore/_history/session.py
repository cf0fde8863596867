"""The archives that this process writes: one lock and one queue a file, one writer a group."""

import atexit
import os
import threading
from typing import Protocol

from trajstore._history.queue import WriteQueue
from trajstore._layouts import opening
from trajstore._layouts.protocol import Archive
from trajstore.errors import LockedError


class Holder(Protocol):
    def give_way(self) -> None:
        """Another writer wants the file: close, if nobody is using you any more."""

    def close_at_exit(self) -> None: ...


class Session:
    def __init__(self, archive: Archive, identity: tuple[int, int] | None) -> None:
        self.archive = archive
        self.queue = WriteQueue()
        self.holders: dict[str | None, Holder] = {}
        self._identity = identity

    def release(self, group: str | None) -> None:
        with _lock:
            del self.holders[group]
            if not self.holders:
                _sessions.pop(self._identity, None)
                self.archive.stop_writing()


_lock = threading.RLock()
_sessions: dict[tuple[int, int] | None, Session] = {}


def _identity(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def settle(path: str) -> None:
    """Wait until what this process has appended to the file is in it."""
    if _sessions and (session := _sessions.get(_identity(path))):
        session.queue.drain()


def claim(path: str, name: str, mode: str, group: str | None, holder: Holder) -> Session:
    if mode == "w" and group is not None:
        mode = "a"
    if mode != "x" and (session := _sessions.get(_identity(path))):
        for other in list(session.holders.values()):
            other.give_way()
        session.queue.drain()
    with _lock:
        session = None if mode == "x" else _sessions.get(_identity(path))
        if session is None:
            archive = opening.open_for_writing(path, name, mode)
            session = _sessions[_identity(path)] = Session(archive, _identity(path))
        elif mode == "w" or group in session.holders:
            raise LockedError(
                f"{name}: another writer in this process has this archive open. Close it first, or "
                "give each writer a `group` of its own."
            )
        session.holders[group] = holder
        return session


@atexit.register
def _close_all() -> None:
    for session in list(_sessions.values()):
        session.queue.drain()
        for holder in list(session.holders.values()):
            holder.close_at_exit()


def _forget_parents_sessions() -> None:
    global _lock
    _lock = threading.RLock()
    _sessions.clear()


os.register_at_fork(after_in_child=_forget_parents_sessions)
