"""Keeping a second writer out where there are no locks: the first keeps saying that it lives.

That only decides who is turned away. No frame depends on it, since a segment's name can be taken
only once.
"""

import contextlib
import json
import os
import socket
import threading
import time

from trajstore._base import threads
from trajstore._storage.objects import Objects
from trajstore.errors import LockedError, TrajstoreError

BEAT_SECONDS = 3.0
_BEATS_MISSED, _NAME = 3, "/writer"


def locked_error(name: str, what: str = "another writer has this archive open") -> LockedError:
    return LockedError(
        f"{name}: {what}. Close it or wait for it, or write to another name; reading works "
        "meanwhile."
    )


class Lease:
    def __init__(self, objects: Objects, name: str) -> None:
        self._objects, self._token, self._beats = objects, os.urandom(8).hex(), 0
        self._busy, self._released = threading.Lock(), threading.Event()
        self.is_lost = False
        while not objects.create(_NAME, self._beat()):
            if (seen := objects.get(_NAME)) is not None and self._wait_until_holder_dies(
                seen, name
            ):
                objects.put(_NAME, self._beat())
                break
        threads.start(self._go_on_beating, daemon=True)

    def _beat(self) -> bytes:
        self._beats += 1
        own = {"token": self._token, "beat": self._beats, "machine": _machine(), "pid": os.getpid()}
        return json.dumps(own).encode()

    def _wait_until_holder_dies(self, seen: bytes, name: str) -> bool:
        """Watch another writer's lease, and return True if that writer died, False if it closed.

        Raise LockedError if it is still alive.
        """
        deadline = time.monotonic() + _BEATS_MISSED * BEAT_SECONDS
        while time.monotonic() < deadline and not _is_dead(seen):
            time.sleep(BEAT_SECONDS / 6)
            if (now := self._objects.get(_NAME)) is None:
                return False
            if now != seen:
                raise locked_error(name)
        return True

    def _is_ours(self) -> bool:
        found = self._objects.get(_NAME)
        return found is None or self._token.encode() in found

    def _go_on_beating(self) -> None:
        while not (self._released.wait(BEAT_SECONDS) or self.is_lost):
            with self._busy, contextlib.suppress(TrajstoreError):  # writing will report that
                self.is_lost = not self._is_ours()
                if not (self.is_lost or self._released.is_set()):
                    self._objects.put(_NAME, self._beat())

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            with self._busy, contextlib.suppress(TrajstoreError):
                if self._is_ours():
                    self._objects.remove(_NAME)


def _machine() -> str | None:
    """Return a text that is equal for processes that see each other's ids; None if unknown."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read().strip()} {os.readlink('/proc/self/ns/pid')}"
    return None


def _is_dead(lease: bytes) -> bool:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        fields = json.loads(lease)
        is_here = fields["machine"] is not None and fields["machine"] == _machine()
        return is_here and not os.path.exists(f"/proc/{int(fields['pid'])}")
    return False
