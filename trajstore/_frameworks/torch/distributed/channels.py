"""Messages between rank 0 and the others, through `torch.distributed`'s key-value store.

That needs no device and no collective call. No call blocks in the store, so a rank that has failed
or died is noticed.
"""

import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trajstore._base import text, threads
from trajstore._frameworks.torch.distributed import messages
from trajstore.errors import StorageError, UsageError

SILENT_SECONDS = 30.0  # after which a rank counts as dead
_WARNING_SECONDS = 60.0
_START_AGAIN = "Every whole frame is kept, so start the run again."
_PIECE_BYTES = 4 << 20  # a value in the store holds at most 8 MiB
_COUNT_BYTES = 4  # that start a message, and say how many more pieces it has


def started_package() -> Any:
    """Return `torch.distributed` if this process has started it, and otherwise None."""
    package = sys.modules.get("torch.distributed")
    return package if package and package.is_available() and package.is_initialized() else None


@dataclass(frozen=True)
class Peers:
    """The ranks of a process group, with keys in its store that only they use."""

    store: Any
    rank: int
    size: int
    title: str

    @property
    def timeout(self) -> float:
        """The seconds after which PyTorch itself gives up on a rank."""
        return float(self.store.timeout.total_seconds())


class Heartbeat:
    """Tells which ranks still live."""

    def __init__(self, peers: Peers) -> None:
        self.peers, self.store, self.rank, self.size = peers, peers.store, peers.rank, peers.size
        self._stopped, self._beating, self._pid = threading.Event(), threading.Lock(), os.getpid()
        self.store.add(f"beats/{self.rank}", 1)
        threads.start(self._beat, daemon=True)

    @property
    def is_ours(self) -> bool:
        """Whether this is the process that started it, and not a fork of that."""
        return self._pid == os.getpid()

    def _beat(self) -> None:
        with self._beating, contextlib.suppress(RuntimeError):
            while not self._stopped.wait(SILENT_SECONDS / 15):
                self.store.add(f"beats/{self.rank}", 1)

    def beats(self) -> dict[int, int]:
        """Count the beats of each rank that this one waits for."""
        watched = [0] if self.rank else range(1, self.size)
        return {rank: self.store.add(f"beats/{rank}", 0) for rank in watched}

    def end(self, seconds: float) -> None:
        """Stop beating. Rank 0 may hold the store, so it waits a little for the others to end."""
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
    """Messages between rank 0 and the others, for one thread on each rank."""

    def __init__(self, peers: Peers, name: str) -> None:
        self._peers, self._name, self._store = peers, name, peers.store
        self._further_pieces: dict[str, int] = {}  # of the long messages that were sent or read

    def send(self, by_topic: Mapping[str, Any]) -> None:
        distinct = {id(one): one for one in by_topic.values()}
        packed = {key: messages.pack(one) for key, one in distinct.items()}
        with self._connected():
            firsts = [self._send_all_but_first(k, packed[id(one)]) for k, one in by_topic.items()]
            if firsts:
                self._store.multi_set(self._keys(by_topic), firsts)

    def _send_all_but_first(self, topic: str, data: bytes) -> bytes:
        """Send a message's further pieces, and return the first, which makes the message count."""
        starts = range(_PIECE_BYTES, len(data), _PIECE_BYTES)
        for key, start in zip(self._keys_of_pieces(topic, len(starts)), starts, strict=True):
            self._store.set(key, data[start : start + _PIECE_BYTES])
        return len(starts).to_bytes(_COUNT_BYTES, "little") + data[:_PIECE_BYTES]

    def _keys_of_pieces(self, topic: str, count: int) -> list[str]:
        if count > self._further_pieces.get(topic, 0):
            self._further_pieces[topic] = count
        return self._keys(f"{topic}#{number}" for number in range(count))

    def has(self, *topics: str) -> bool:
        with self._connected():
            return bool(self._store.check(self._keys(topics)))

    def receive(self, topics: Iterable[str]) -> list[Any]:
        """Read messages that are known to have been sent."""
        with self._connected():
            topics = list(topics)
            firsts = self._store.multi_get(self._keys(topics)) if topics else []
            return list(map(self._read_rest, topics, firsts))

    def _read_rest(self, topic: str, first: bytes) -> Any:
        keys = self._keys_of_pieces(topic, int.from_bytes(first[:_COUNT_BYTES], "little"))
        return messages.unpack(b"".join([first[_COUNT_BYTES:], *map(self._store.get, keys)]))

    def remove(self, topics: Iterable[str]) -> None:
        with self._connected():
            for topic in topics:
                pieces = self._keys_of_pieces(topic, self._further_pieces.get(topic, 0))
                self._further_pieces.pop(topic, None)
                for key in (*self._keys([topic]), *pieces):
                    self._store.delete_key(key)

    def wait(
        self,
        is_ready: Callable[[], bool],
        seconds: float = math.inf,
        look: Callable[[float], None] | None = None,
    ) -> bool:
        """Return whether it got ready in time. `look` is told the time so far, and may raise."""
        start = time.monotonic()
        while not is_ready():
            if (waited := time.monotonic() - start) > seconds:
                return False
            if look:
                look(waited)
            time.sleep(min(0.05, max(waited / 30, 5e-5)))
        return True

    def _keys(self, topics: Iterable[str]) -> list[str]:
        return [f"{self._name}/{topic}" for topic in topics]

    @contextlib.contextmanager
    def _connected(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StorageError(
                f"{self._peers.title}: the connection to the other ranks is lost "
                f"({text.first_line(error):.120}). {_START_AGAIN}"
            ) from None


class TurnChannel(Channel):
    """A channel on which every rank must take its turn, and a rank that fails stops them all.

    Rank 0 calls `gather` and `scatter` in turn, and the others call `exchange`.
    """

    def __init__(self, heartbeat: Heartbeat, name: str) -> None:
        super().__init__(heartbeat.peers, name)
        self._heartbeat, self._others, self._turn = heartbeat, range(1, heartbeat.size), 0
        self.broken: dict[str, Any] | None = None  # why

    def gather(self, own: Any, *, may_be_absent: bool = False) -> list[Any]:
        with self._exchanging():
            self._turn += 1
            wanted = self._turn * len(self._others)
            self._wait_for_turn(lambda: self._count("up") >= wanted, lambda: may_be_absent)
            return [own, *self.receive(f"up/{rank}" for rank in self._others)]

    def scatter(self, each: Sequence[Any]) -> None:
        """Send each other rank the value at its number."""
        with self._exchanging():
            self.send({f"down/{rank}": each[rank] for rank in self._others})
            self._store.add(f"{self._name}/down", 1)

    def exchange(self, value: Any, is_absent: Callable[[], bool] = bool) -> Any:
        with self._exchanging():
            self._turn += 1
            self.send({f"up/{self._peers.rank}": value})
            self._store.add(f"{self._name}/up", 1)
            self._wait_for_turn(lambda: self._count("down") >= self._turn, is_absent)
            return self.receive([f"down/{self._peers.rank}"])[0]

    def _count(self, direction: str) -> int:
        return int(self._store.add(f"{self._name}/{direction}", 0))

    def abort(self, error: BaseException) -> None:
        """Make every rank that waits on this channel, now or later, raise this error."""
        if self.broken is None:
            self.broken = messages.of_error(error, self._heartbeat.rank)
            with contextlib.suppress(RuntimeError):
                first = self._send_all_but_first("left", messages.pack(self.broken))
                self._store.compare_set(f"{self._name}/left", "", first)

    @contextlib.contextmanager
    def _exchanging(self) -> Iterator[None]:
        if self.broken:
            raise messages.as_error(self._peers.title, self.broken)
        try:
            with self._connected():
                yield
        except BaseException as error:
            self.abort(error)
            raise

    def _wait_for_turn(self, is_ready: Callable[[], bool], is_absent: Callable[[], bool]) -> None:
        watch = _Watch(self._heartbeat, is_absent)

        def look(waited: float) -> None:
            # A rank that has left may have answered just before.
            if waited > 0.02 and self.has("left") and not is_ready():
                raise messages.as_error(self._peers.title, self.receive(["left"])[0])
            watch.look(waited)

        self.wait(is_ready, look=look)


class Patience:
    """Warns of a long wait for a rank that does not make its call, and at last raises."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._has_warned = peers, False

    def look(self, waited: float) -> None:
        if waited < min(_WARNING_SECONDS, self._peers.timeout):
            return
        what = (
            f"{self._peers.title}: rank {self._peers.rank} has waited {waited:.0f} s for another. "
            "With a sharded archive, every rank must open, append, flush, restore and close alike."
        )
        if waited > self._peers.timeout:
            raise UsageError(what)
        if not self._has_warned:
            self._has_warned = True
            text.warn(what)


class _Watch:
    """Ends a wait for a rank that is dead, or that never makes the call."""

    def __init__(self, heartbeat: Heartbeat, is_absent: Callable[[], bool]) -> None:
        self._heartbeat, self._is_absent = heartbeat, is_absent
        self._patience = Patience(heartbeat.peers)
        self._next, self._beats = SILENT_SECONDS / 15, dict[int, int]()

    def look(self, waited: float) -> None:
        if waited < self._next:
            return
        before, self._beats = self._beats, self._heartbeat.beats()
        self._next = waited + SILENT_SECONDS
        if dead := [rank for rank, count in before.items() if count == self._beats[rank]]:
            raise StorageError(
                f"{self._heartbeat.peers.title}: rank {text.listing(dead)} has given no sign of "
                f"life for {SILENT_SECONDS:.0f} s. {_START_AGAIN}"
            )
        if self._is_absent():
            self._patience.look(waited)
