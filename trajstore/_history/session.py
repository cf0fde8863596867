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
    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.queue = WriteQueue()
        self.holders: dict[str | None, Holder] = {}

    def release(self, group: str | None) -> None:
        with _lock:
            del self.holders[group]
            if not self.holders:
                _sessions.remove(self)
                self.archive.stop_writing()


_lock = threading.RLock()
_sessions: list[Session] = []


def _find(path: str) -> Session | None:
    with _lock:
        return next((one for one in _sessions if one.archive.is_at(path)), None)


def settle(path: str) -> None:
    """Wait until what this process has appended to the file is in it."""
    if session := _find(path):
        session.queue.submit(session.archive.expose)
        session.queue.drain()


def claim(path: str, name: str, mode: str, group: str | None, holder: Holder) -> Session:
    if mode == "w" and group is not None:
        mode = "a"
    if mode != "x" and (session := _find(path)):
        for other in list(session.holders.values()):
            other.give_way()
        session.queue.drain()
    with _lock:
        session = None if mode == "x" else _find(path)
        if session is None:
            session = Session(opening.open_for_writing(path, name, mode))
            _sessions.append(session)
        elif mode == "w" or group in session.holders:
            raise LockedError(
                f"{name}: another writer in this process has this archive open. Close it first, or "
                "give each writer a `group` of its own."
            )
        session.holders[group] = holder
        return session


@atexit.register
def _close_all() -> None:
    for session in list(_sessions):
        session.queue.drain()
        for holder in list(session.holders.values()):
            holder.close_at_exit()


def _forget_parents_sessions() -> None:
    global _lock
    _lock = threading.RLock()
    _sessions.clear()


os.register_at_fork(after_in_child=_forget_parents_sessions)
