"""Rank 0 and the others, taking turns to speak through `torch.distributed`'s key-value store.

That needs no device and no collective call. No call blocks in the store, so a rank that has failed
or died is noticed.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from trajstore._base import text, threads
from trajstore._frameworks.torch.distributed import messages
from trajstore.errors import StorageError, TrajstoreError, UsageError

SILENT_SECONDS = 30.0  # after which a rank counts as dead
_WARNING_SECONDS = 60.0


class Heartbeat:
    """Which ranks still live."""

    def __init__(self, store: Any, rank: int, size: int, title: str) -> None:
        self.store, self.rank, self.size, self.title = store, rank, size, title
        self._stopped, self._beating, self._pid = threading.Event(), threading.Lock(), os.getpid()
        store.add(f"beats/{rank}", 1)
        threads.start(self._beat, daemon=True)

    @property
    def is_ours(self) -> bool:
        """False in a forked process."""
        return self._pid == os.getpid()

    def _beat(self) -> None:
        with self._beating, contextlib.suppress(RuntimeError):
            while not self._stopped.wait(SILENT_SECONDS / 15):
                self.store.add(f"beats/{self.rank}", 1)

    def beats(self) -> dict[int, int]:
        """Of those that this rank waits for; 0 for one that has not come yet."""
        watched = [0] if self.rank else range(1, self.size)
        return {rank: self.store.add(f"beats/{rank}", 0) for rank in watched}

    def end(self, seconds: float) -> None:
        """The store may live in rank 0, so it waits a little for the others to read from it."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        deadline = time.monotonic() + seconds
        with self._beating, contextlib.suppress(RuntimeError):
            ended = self.store.add("ended", 1)
            while not self.rank and ended < self.size and time.monotonic() < deadline:
                time.sleep(0.005)
                ended = self.store.add("ended", 0)


class Channel:
    """Messages between rank 0 and the others, for one thread on each rank.

    Rank 0 calls `gather` and `scatter` in turn, and the others call `exchange`.
    """

    def __init__(self, heartbeat: Heartbeat, name: str) -> None:
        self._heartbeat, self._name, self._store = heartbeat, name, heartbeat.store
        self._others, self._turn = range(1, heartbeat.size), 0
        self.broken: dict[str, Any] | None = None  # why

    def gather(self, own: Any, *, may_be_absent: bool = False) -> list[Any]:
        with self._exchanging():
            self._turn += 1
            wanted = self._turn * len(self._others)
            self._wait(lambda: self._count("up") >= wanted, lambda: may_be_absent)
            found = self._store.multi_get([f"{self._name}/up/{rank}" for rank in self._others])
            return [own, *map(messages.unpack, found)]

    def scatter(self, each: Sequence[Any]) -> None:
        """Rank 0's own is left out."""
        with self._exchanging():
            packed = {id(one): one for one in each[1:]}
            packed = {key: messages.pack(one) for key, one in packed.items()}
            keys = [f"{self._name}/down/{rank}" for rank in self._others]
            self._store.multi_set(keys, [packed[id(one)] for one in each[1:]])
            self._store.add(f"{self._name}/down", 1)

    def exchange(self, value: Any, is_absent: Callable[[], bool] = bool) -> Any:
        with self._exchanging():
            self._turn += 1
            self._store.set(f"{self._name}/up/{self._heartbeat.rank}", messages.pack(value))
            self._store.add(f"{self._name}/up", 1)
            self._wait(lambda: self._count("down") >= self._turn, is_absent)
            return messages.unpack(self._store.get(f"{self._name}/down/{self._heartbeat.rank}"))

    def _count(self, direction: str) -> int:
        return int(self._store.add(f"{self._name}/{direction}", 0))

    def abort(self, error: BaseException) -> None:
        """Every rank that waits on this channel, now or later, raises that."""
        if self.broken is None:
            self.broken = messages.of_error(error, self._heartbeat.rank)
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(f"{self._name}/left", "", messages.pack(self.broken))

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        title = self._heartbeat.title
        if self.broken:
            raise messages.as_error(title, self.broken)
        try:
            try:
                yield
            except RuntimeError as error:
                raise StorageError(
                    f"{title}: the connection to the other ranks is lost "
                    f"({text.first_line(error):.120}). {_START_AGAIN}"
                ) from None
        except BaseException as error:
            self.abort(error)
            raise

    def _wait(self, is_ready: Callable[[], bool], is_absent: Callable[[], bool]) -> None:
        start, watch = time.monotonic(), _Watch(self._heartbeat, is_absent)
        while not is_ready():
            if (waited := time.monotonic() - start) > 0.02 and (error := self._left()):
                if is_ready():  # it may have answered just before
                    return
                raise error
            watch.look(waited)
            time.sleep(min(0.05, max(waited / 30, 5e-5)))

    def _left(self) -> TrajstoreError | None:
        if not self._store.check([key := f"{self._name}/left"]):
            return None
        return messages.as_error(self._heartbeat.title, messages.unpack(self._store.get(key)))


_START_AGAIN = "Every whole frame is kept, so start the run again."


class _Watch:
    """Ends a wait for a rank that is dead, or that never makes the call."""

    def __init__(self, heartbeat: Heartbeat, is_absent: Callable[[], bool]) -> None:
        self._heartbeat, self._is_absent, self._has_warned = heartbeat, is_absent, False
        self._next, self._beats = SILENT_SECONDS / 15, dict[int, int]()

    def look(self, waited: float) -> None:
        if waited < self._next:
            return
        title, before, self._beats = self._heartbeat.title, self._beats, self._heartbeat.beats()
        self._next = waited + SILENT_SECONDS
        if dead := [rank for rank, count in before.items() if 0 < count == self._beats[rank]]:
            raise StorageError(
                f"{title}: rank {text.listing(dead)} has given no sign of life for "
                f"{SILENT_SECONDS:.0f} s. {_START_AGAIN}"
            )
        if waited < _WARNING_SECONDS or not self._is_absent():
            return
        what = (
            f"{title}: rank {self._heartbeat.rank} has waited {waited:.0f} s for another. With a "
            "sharded archive, every rank must open, append, flush, restore and close alike."
        )
        if waited > self._heartbeat.store.timeout.total_seconds():
            raise UsageError(what)
        if not self._has_warned:
            self._has_warned = True
            text.warn(what)
