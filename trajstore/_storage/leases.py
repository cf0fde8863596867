"""Keeping a second writer out where there are no locks: the first keeps saying that it lives.

No frame depends on it, since a segment's name can be taken only once. It decides who is turned
away, and keeps a writer that wakes after a takeover from writing or deleting anything else.
"""

import contextlib
import json
import os
import socket
import threading
import time

from trajstore._base import threads
from trajstore._storage import fences
from trajstore._storage.fences import LEASE
from trajstore._storage.location import Location
from trajstore._storage.protocol import Objects
from trajstore.errors import LockedError, TrajstoreError

BEAT_SECONDS = 3.0
_BEATS_MISSED = 3


def locked_error(name: str, what: str = "another writer has this archive open") -> LockedError:
    return LockedError(
        f"{name}: {what}. Close it or wait for it, or write to another name; reading works "
        "meanwhile."
    )


def lost_error(name: str, why: str = "another writer has taken this archive over") -> LockedError:
    return locked_error(name, f"{why}, so the frames since the last flush are not in it")


class Lease:
    def __init__(self, objects: Objects, archive: Location) -> None:
        self._name = name = archive.name
        self._objects, self._token, self._beats = objects, os.urandom(8).hex(), 0
        self._busy, self._released = threading.Lock(), threading.Event()
        self._is_lost, self._renewed = False, _now()
        while not objects.create(LEASE, self._beat()):
            if (seen := objects.get(LEASE)) is not None and self._wait_until_holder_dies(
                seen, name
            ):
                self._renewed = _now()
                objects.put(LEASE, self._beat())
                break
        fences.add(archive, self.require)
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
            if (now := self._objects.get(LEASE)) is None:
                return False
            if now != seen:
                raise locked_error(name)
        return True

    def _beats_since_renewal(self) -> float:
        return (
            max(now - then for now, then in zip(_now(), self._renewed, strict=True)) / BEAT_SECONDS
        )

    def _is_ours(self) -> bool:
        if (found := self._objects.get(LEASE)) is not None:
            return self._token.encode() in found
        # After a long silence, another writer may have come and gone.
        return self._beats_since_renewal() < _BEATS_MISSED

    def _renew(self) -> None:
        with self._busy:
            began = _now()
            self._is_lost = self._is_lost or not self._is_ours()
            if not (self._is_lost or self._released.is_set()):
                self._objects.put(LEASE, self._beat())
                self._renewed = began

    def _go_on_beating(self) -> None:
        while not (self._released.wait(BEAT_SECONDS) or self._is_lost):
            with contextlib.suppress(TrajstoreError):  # writing will report that
                self._renew()

    def require(self) -> None:
        """Raise if the archive was taken over. The store is asked only after a missed renewal."""
        if self._beats_since_renewal() > _BEATS_MISSED - 1:
            self._renew()
        if self._is_lost:
            raise lost_error(self._name)

    def release(self) -> None:
        if not self._released.is_set():
            self._released.set()
            fences.remove(self.require)
            with self._busy, contextlib.suppress(TrajstoreError):
                if self._is_ours():
                    self._objects.remove(LEASE)


def _now() -> tuple[float, float]:
    """Read two clocks: the first stands still while a machine sleeps, and the second can be set."""
    return time.monotonic(), time.time()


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
