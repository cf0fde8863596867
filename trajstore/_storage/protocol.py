"""What a back end offers. tests/storage/test_contract.py holds each one to it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class StorageFeatures:
    grows: bool  # a writer may be adding to it; else it was stored whole, and can only be replaced
    slow_requests: bool  # so `fetch` many ranges at once
    segmented: bool = False  # only what is published can be seen, and none of that changes


class Readable(Protocol):
    name: str  # for messages

    def read(self, offset: int, length: int) -> bytes:
        """Read `length` bytes at `offset`, or fewer only where the data end."""


class Source(Readable, Protocol):
    """A file-like source of bytes, which any number of threads may read at once."""

    features: StorageFeatures

    def size(self) -> int: ...

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        """Return a reader that serves these (offset, length) ranges without further delay."""
        return self

    def descriptor(self) -> int | None:
        """Return a file descriptor from which C can `pread` these bytes, or None."""
        return None

    def is_at(self, path: str) -> bool:
        """Return whether `path` still leads to the file that was opened."""

    def is_stale(self) -> bool:
        """Return whether the source was replaced, so that reads now give the new file's bytes."""
        return False

    def update(self) -> None:
        """Take in the segments that were published since the source was opened."""
        return

    def mend(self, offset: int, length: int) -> bool:
        """Try to repair bytes that failed a check. Return whether they are worth reading again."""
        return False

    def close(self) -> None: ...


class Sink(Protocol):
    """A file-like sink for bytes, which one writer alone changes until it closes it."""

    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None:
        """Return once all that was written would survive a power cut, if it needs no publishing."""

    def finished(self, offset: int) -> None:
        """Promise that no byte before `offset` will be written again, unless truncated first."""
        return

    def close(self) -> None: ...


class Appendable(Source, Sink, Protocol):
    """The bytes of an archive that is being appended to."""

    notice: str | None  # what the user must be told, if writing has had to go elsewhere

    def lost(self) -> str | None:
        """Return why the file is no longer this writer's own, or None if it still is."""

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        """Copy the first `size` bytes to a new file, and read and write that from now on."""

    def publish(self) -> None:
        """Make all that was written durable and visible, as one step."""
        return

    def unlock(self) -> None:
        """Stop writing, and go on reading."""
