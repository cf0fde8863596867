"""Appending to an archive in segments, through a bounded amount of the local disk."""

import bisect
import contextlib
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from trajstore._base import system, threads
from trajstore._base.memory_use import Allowance
from trajstore._storage import leases, objects, segments
from trajstore._storage.protocol import Appendable, Readable, StorageFeatures
from trajstore._storage.ranges import fetch
from trajstore._storage.segments import ZEROS, Segment, Segments
from trajstore.errors import StorageError

PART_BYTES = 32 << 20
# One connection to S3 carries under 100 MB/s. Parts are made smaller so that this many fit.
_PARTS_AT_ONCE, _LEAST_PART_BYTES = 8, 1 << 20
# What was uploaded last stays at hand, since parity is made of it.
KEPT_BYTES = 256 << 20


class _Spool:
    """A nameless temporary file, which therefore disappears with its process."""

    def __init__(self, start: int) -> None:
        self.start, self._file = start, tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close).atexit = False

    def read(self, offset: int, length: int) -> bytes:
        return system.read(self._file.fileno(), length, offset - self.start).ljust(length, b"\0")

    def write(self, offset: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            written = system.write(self._file.fileno(), view, offset - self.start)
            view, offset = view[written:], offset + written

    def truncate(self, size: int) -> None:
        system.truncate(self._file.fileno(), size - self.start)


class _Upload(NamedTuple):
    """A part that is already uploaded, for a segment that is not yet published."""

    name: str
    start: int
    end: int


class SegmentWriter(Appendable):
    """An appender that uploads finished tar members as parts, then a segment that names them."""

    notice = None

    def __init__(self, stored: Segments, release: Callable[[], None] = lambda: None) -> None:
        self.name, self._stored, self._release = stored.name, stored, release
        room = Allowance.of(stored.location.max_memory).for_uploads
        self._part_bytes = min(PART_BYTES, max(room // _PARTS_AT_ONCE, _LEAST_PART_BYTES))
        fitting = min(max(room // self._part_bytes, 1), _PARTS_AT_ONCE)
        self._at_once = fitting if stored.objects.is_parallel else 1
        self.features = StorageFeatures(False, stored.features.slow_requests, True)
        self._token, self._size = os.urandom(8).hex(), stored.size()
        self._start = stored.newest.end if stored.newest else self._size  # of the next segment
        # Both are replaced whole, so that readers need no lock. The last spool is being written.
        self._spools: tuple[_Spool, ...] = (_Spool(self._start),)
        self._parts: tuple[_Upload, ...] = ()
        self._unanswered: tuple[Segment, bytes] | None = None
        self._may_have_strays = True
        self._refusal: StorageError | None = None
        if stored.newest:  # its writer may have been killed before it had done this
            with contextlib.suppress(StorageError):
                self._remove_stray_parts(stored.newest)

    def size(self) -> int:
        return self._size

    def read(self, offset: int, length: int) -> bytes:
        stop, spools, pieces = min(offset + length, self._size), self._spools, []
        starts = [one.start for one in spools]
        while offset < stop:
            at = bisect.bisect_right(starts, offset)
            end = min(stop, starts[at] if at < len(starts) else stop)
            read = spools[at - 1].read if at else self._read_uploaded
            pieces.append(piece := read(offset, min(end - offset, self._part_bytes)))
            offset += len(piece)
        return b"".join(pieces)

    def _read_uploaded(self, offset: int, length: int) -> bytes:
        number, parts = self._stored.next_number, self._parts
        for part in (one for one in parts if one.start <= offset < one.end):
            first, length = offset - part.start, min(length, part.end - offset)
            found = self._stored.objects.get(
                segments.part_of(number, part.name), first, first + length
            )
            if found is not None:  # else it has just been published
                return found.ljust(length, b"\0")
        length = (
            min(length, parts[0].start - offset) if parts and offset < parts[0].start else length
        )
        return self._stored.read(offset, length).ljust(length, b"\0")

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        return fetch(self, ranges, self._stored.objects.is_parallel)

    def is_at(self, path: str) -> bool:
        return path == self._stored.location.address

    def lost(self) -> str | None:
        if self._refusal:
            raise self._refusal
        return None

    def go_on_in_a_copy(self, why: str, size: int) -> None:
        raise StorageError(f"{self.name}: {why}.")

    def write(self, offset: int, data: bytes | memoryview) -> None:
        self._writable_from(offset).write(offset, data)
        self._size = max(self._size, offset + len(data))

    def truncate(self, size: int) -> None:
        self._size = min(self._size, size)
        self._writable_from(size).truncate(size)
        self._size = size

    def _writable_from(self, offset: int) -> _Spool:
        """Return the spool to write to at `offset`, starting a new one if that lies before it.

        The offset may lie in the first object's end, or in the parts of a commit that failed.
        """
        if offset < self._spools[-1].start:
            assert offset >= self._start or self._stored.newest is None
            self._begin_spool(offset)
            self._start = min(self._start, offset)
            kept = (one for one in self._parts if one.start < offset)
            self._may_have_strays |= bool(self._parts)
            self._parts = tuple(one._replace(end=min(one.end, offset)) for one in kept)
        return self._spools[-1]

    def _begin_spool(self, offset: int) -> None:
        new = _Spool(offset)
        for at in range(offset, self._size, self._part_bytes):
            new.write(at, self.read(at, self._part_bytes))
        kept = [one for one in self._spools if offset - KEPT_BYTES <= one.start < offset]
        self._spools = (*kept[-16:], new)

    def sync(self) -> None:
        return

    def finished(self, offset: int) -> None:
        if offset - self._spools[-1].start >= self._at_once * self._part_bytes:
            self._upload_pending()
            self._upload_parts(offset)

    def _upload_parts(self, stop: int) -> None:
        number, start = self._stored.next_number, self._uploaded()
        count = -(-(stop - start) // self._part_bytes)
        ends = [start + (stop - start) * at // count for at in range(count + 1)]
        parts = [_Upload(os.urandom(8).hex(), *pair) for pair in itertools.pairwise(ends)]
        done: set[_Upload] = set()

        def upload(part: _Upload) -> None:
            data = self.read(part.start, part.end - part.start)
            self._stored.objects.put(segments.part_of(number, part.name), data)
            done.add(part)

        try:
            threads.map_waiting(upload, parts, self._at_once)
        finally:
            self._may_have_strays |= len(done) < len(parts)
            self._parts = (*self._parts, *itertools.takewhile(done.__contains__, parts))
            if self._uploaded() > self._spools[-1].start:
                self._begin_spool(self._uploaded())

    def _uploaded(self) -> int:
        return self._parts[-1].end if self._parts else self._start

    def publish(self) -> None:
        self._upload_pending()
        if (end := self._size - ZEROS) <= self._start:
            return
        if end - self._uploaded() >= 2 * self._part_bytes:
            self._upload_parts(end)
        stored, start = self._stored, self._uploaded()
        parts = tuple((one.name, one.end - one.start) for one in self._parts)
        earlier = stored.newest.with_earlier() if stored.newest else ()
        place = stored.next_number, self._start, end, stored.first.size()
        header = (segment := Segment(*place, parts, earlier, self._token)).pack()
        self._unanswered = (
            replace(segment, size=len(header)),
            header + self.read(start, end - start),
        )
        self._upload_pending()

    def _upload_pending(self) -> None:
        """Upload the pending segment, if any, and raise if this writer has lost the archive.

        A segment whose upload failed may have arrived all the same, so the very same one is sent
        again.
        """
        self.lost()
        if self._unanswered is None:
            return
        (segment, data), stored = self._unanswered, self._stored
        if not stored.is_begun:
            stored.objects.create(segments.NEWEST, b"0")
            stored.is_begun = True
        if objects.at(stored.location).get("", 0, len(stored.head)) != stored.head:
            self._refuse("it was replaced, moved or deleted while this writer had it open")
        if not stored.objects.create(segments.name_of(segment.number), data):
            self._refuse("another writer has taken this archive over")
        stored.add(segment)
        self._unanswered, self._parts, self._start = None, (), segment.end
        if segment.end > self._spools[-1].start:
            self._begin_spool(segment.end)
        with contextlib.suppress(StorageError):  # readers look beyond it
            stored.objects.put(segments.NEWEST, str(segment.number).encode())
            if self._may_have_strays:
                self._remove_stray_parts(segment)
                self._may_have_strays = False

    def _refuse(self, why: str) -> None:
        self._refusal = leases.lost_error(self.name, why)
        raise self._refusal

    def _remove_stray_parts(self, segment: Segment) -> None:
        """Delete the parts that a killed writer uploaded under this segment's number.

        Only once the segment is published is it certain that they are not needed.
        """
        store = self._stored.objects
        own = {segments.part_of(segment.number, name) for name, _ in segment.parts}
        for name in set(store.starting_with(segments.part_of(segment.number, ""))) - own:
            store.remove(name)

    def unlock(self) -> None:
        self._release()

    def close(self) -> None:
        self.unlock()
        self._stored.close()
