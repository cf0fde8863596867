"""One run of bytes that begins with the start of one file, and goes on in another."""

from collections.abc import Iterable
from typing import cast

from trajstore._storage.protocol import Appendable, Readable, Source
from trajstore._storage.ranges import fetch
from trajstore._storage.remote import HEAD_BYTES


class Continued(Appendable):
    """The bytes of `main` up to `start`, and then those of `own` after its head.

    It can be written if `own` can. Closing it leaves `main` open.
    """

    notice = None

    def __init__(self, main: Source, start: int, own: Source) -> None:
        self.name, self.features = main.name, own.features
        self._main, self._start, self._own = main, start, cast(Appendable, own)
        self._shift = start - HEAD_BYTES

    def size(self) -> int:
        return self._own.size() + self._shift

    def read(self, offset: int, length: int) -> bytes:
        before = min(max(self._start - offset, 0), length)
        if before == length:
            return self._main.read(offset, length)
        rest = self._own.read(offset + before - self._shift, length - before)
        return self._main.read(offset, before) + rest if before else rest

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        return fetch(self, ranges, False) if self.features.slow_requests else self

    def is_at(self, path: str) -> bool:
        return self._own.is_at(path)

    def update(self) -> None:
        self._own.update()

    def lost(self) -> str | None:
        return self._own.lost()

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        self._own.go_on_in_a_copy(why, size - self._shift)

    def write(self, offset: int, data: bytes | memoryview) -> None:
        assert offset >= self._start
        self._own.write(offset - self._shift, data)

    def truncate(self, size: int) -> None:
        assert size >= self._start
        self._own.truncate(size - self._shift)

    def sync(self) -> None:
        self._own.sync()

    def finished(self, offset: int) -> None:
        self._own.finished(offset - self._shift)

    def publish(self) -> None:
        self._own.publish()

    def unlock(self) -> None:
        self._own.unlock()

    def close(self) -> None:
        self._own.close()
