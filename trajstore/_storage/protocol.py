"""What a back end offers. tests/storage/test_contract.py holds each one to it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

TELLING_BYTES = 4096  # an object's first bytes tell who wrote it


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


class Objects(Protocol):
    is_parallel: bool

    def get(self, suffix: str, start: int = 0, stop: int = TELLING_BYTES) -> bytes | None:
        """Return a range of an object's bytes, or None if there is no such object."""

    def put(self, suffix: str, data: bytes) -> None: ...

    def create(self, suffix: str, data: bytes) -> bool:
        """Create an object, and return False if another writer has taken its name.

        An existing object that starts like `data` counts as our own.
        """

    def starting_with(self, start: str, *, folders: bool = False) -> list[str]:
        """List the suffixes that begin with `start`, of objects or else of `folders`.

        Objects in folders further down are left out.
        """

    def can_list(self, start: str) -> bool:
        """Return whether `starting_with` can see anything, which takes the right to list."""
        return True

    def neighbours(self) -> list[str]:
        """List the names of all objects in the folder that the path itself is in."""

    def sizes(self, suffix: str) -> dict[str, int]:
        """Return the size of an object, or of each at any depth of a folder, by its suffix."""

    def size_of_folder(self, suffix: str) -> int:
        return sum(self.sizes(suffix).values())

    def remove(self, suffix: str) -> None: ...

    def remove_folder(self, suffix: str) -> None: ...

    def remove_broken_uploads(self) -> None:
        """Remove what killed writers of the archive at this path have left half uploaded."""
        return
