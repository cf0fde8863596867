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
        """Fewer than `length` bytes only at the end."""


class Source(Readable, Protocol):
    """Bytes that any number of threads may read at once."""

    features: StorageFeatures

    def size(self) -> int: ...

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        """Something that reads these offsets and lengths without delay."""
        return self

    def descriptor(self) -> int | None:
        """Of a file that C can read these bytes from, with `pread`."""
        return None

    def is_at(self, path: str) -> bool:
        """Whether `path` still leads to these bytes."""

    def is_stale(self) -> bool:
        """Whether reads now give the bytes of something that replaced it."""
        return False

    def update(self) -> None:
        """Take in what was published since it was opened."""
        return

    def mend(self, offset: int, length: int) -> bool:
        """For bytes that failed a check. Whether reading them again may give others."""
        return False

    def close(self) -> None: ...


class Sink(Protocol):
    """Bytes that one writer alone changes, until it closes them."""

    def write(self, offset: int, data: bytes | memoryview) -> None: ...

    def truncate(self, size: int) -> None: ...

    def sync(self) -> None:
        """Return once all that was written would survive a power cut, if it needs no publishing."""

    def finished(self, offset: int) -> None:
        """Nothing below it will be written again, unless it is cut off first."""
        return

    def close(self) -> None: ...


class Appendable(Source, Sink, Protocol):
    """The bytes of an archive that is being appended to."""

    notice: str | None  # what the user must be told, if writing has had to go elsewhere

    def lost(self) -> str | None:
        """Why they are no longer this writer's own, if they are not."""

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        """From now on read and write a copy of the first `size` bytes."""

    def publish(self) -> None:
        """Make all that was written durable and visible, as one step."""
        return

    def unlock(self) -> None:
        """Stop writing, and go on reading."""
