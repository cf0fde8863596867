"""Counting the bytes that an archive's files take, and refusing a write that would pass a limit."""

import errno
from collections.abc import Iterable
from dataclasses import dataclass

from trajstore._storage.protocol import Appendable, Readable

_SEGMENT_HEADER = 2048  # at most


class OverQuotaError(OSError):
    def __init__(self) -> None:
        super().__init__(errno.EDQUOT, "that would take more room than `max_size` allows")


@dataclass
class Meter:
    """The room that an archive's files take. Deleting does not lower `used`; measuring does."""

    limit: int | None = None
    used: int = 0

    def take(self, count: int, spared: int) -> None:
        """Count so many more bytes, unless that would leave less than `spared`."""
        if count > 0:
            if self.limit is not None and self.used + count + spared > self.limit:
                raise OverQuotaError
            self.used += count


class Metered(Appendable):
    """A file whose every growth a meter must allow first."""

    def __init__(self, file: Appendable, meter: Meter, spared: int) -> None:
        self.name, self.features = file.name, file.features
        self._file, self._meter, self.spared = file, meter, spared

    @property
    def notice(self) -> str | None:  # type: ignore[override]
        return self._file.notice

    def size(self) -> int:
        return self._file.size()

    def read(self, offset: int, length: int) -> bytes:
        return self._file.read(offset, length)

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        return self._file.fetch(ranges)

    def descriptor(self) -> int | None:
        return self._file.descriptor()

    def is_at(self, path: str) -> bool:
        return self._file.is_at(path)

    def lost(self) -> str | None:
        return self._file.lost()

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        # A copy would need the room twice, and is of no use without the archive's other files.
        raise OSError(errno.ESTALE, f"{why} while this writer had it open")

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._meter.take(offset + len(data) - self.size(), self.spared)
        self._file.write(offset, data)

    def truncate(self, size: int) -> None:
        self._meter.take(size - self.size(), 0)  # only ever to put back the end marker
        self._file.truncate(size)

    def sync(self) -> None:
        self._file.sync()

    def finished(self, offset: int) -> None:
        self._file.finished(offset)

    def publish(self) -> None:
        self._meter.used += _SEGMENT_HEADER * self.features.segmented
        self._file.publish()

    def unlock(self) -> None:
        self._file.unlock()

    def close(self) -> None:
        self._file.close()
