"""One run of bytes that goes on in segments, which never change. docs/format.md has the layout."""

import bisect
import contextlib
import errno
import json
import os
import re
import struct
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trajstore._base.types import checksum
from trajstore._storage import objects
from trajstore._storage.connections import HTTP, has_neighbours
from trajstore._storage.location import Location
from trajstore._storage.protocol import Objects, Readable, Source, StorageFeatures
from trajstore._storage.ranges import Ranges, fetch
from trajstore._storage.remote import HEAD_BYTES, TAIL_BYTES
from trajstore.errors import DamageError, StorageError

FOLDER, UNFINISHED, NEWEST = ".segments", ".trajstore-unfinished", "/newest"
# Ends a first object that is nothing without its segments.
MARK = b"The frames of this archive are in the folder beside it that ends in .segments\n"
ZEROS = 1024  # that end a tar file, and are in no segment
_MAGIC, _PREFIX = b"\x89TRAJSEG", struct.Struct("<8sIQ")
_FIRST_READ, _FAN = 8192, 64
_PLAIN_HTTP = re.compile(r"(\w+::)*https?://[^?#]*")


@dataclass(frozen=True)
class Segment:
    number: int
    start: int
    end: int
    first: int  # the size of the first object
    parts: tuple[tuple[str, int], ...]  # objects that hold its first bytes: their names and lengths
    earlier: tuple[tuple[int, int], ...]  # some numbers, with their starts
    writer: str
    size: int = 0  # of this header

    def pack(self) -> bytes:
        data = json.dumps({k: v for k, v in vars(self).items() if k != "size"}).encode()
        return _PREFIX.pack(_MAGIC, len(data), checksum(data)) + data

    def with_earlier(self) -> tuple[tuple[int, int], ...]:
        """Return the (number, start) of each earlier segment that the next one's header lists.

        They are all in its block of 64, the first of each block in its 4096, and so on.
        """
        own, found = self.number + 1, []
        for number, start in (*self.earlier, (self.number, self.start)):
            step = 1
            while number // (step * _FAN) != own // (step * _FAN):
                step *= _FAN
            found += [(number, start)] * (number % step == 0)
        return tuple(found)


def name_of(number: int) -> str:
    return f"/{number:09d}"


def part_of(number: int, part: str) -> str:
    return f"/parts/{number:09d}/{part}"


def finished_name(location: Location) -> Location:
    name = location.file_name
    return location.with_suffix(name.replace(UNFINISHED, ""), instead_of=name)


def home_of(location: Location) -> Location:
    """Return the folder of a file's segments. It stays when an unfinished file gets its name."""
    return finished_name(location).with_suffix(FOLDER)


def folder_name(head: bytes) -> str:
    return f"{checksum(head[:HEAD_BYTES]):016x}"


def folder_of(location: Location, head: bytes) -> Location:
    return home_of(location).with_suffix(f"/{folder_name(head)}")


def _is_marked(first: Source) -> bool:
    size = first.size()
    return size == HEAD_BYTES + ZEROS + len(MARK) and first.read(size - len(MARK), size) == MARK


def may_go_on(first: Source, location: Location) -> bool:
    if _is_marked(first):
        return True
    if location.is_url:  # a signature is for one object only
        return has_neighbours(location) or bool(_PLAIN_HTTP.fullmatch(location.address))
    return os.path.isdir(home_of(location).address) and os.path.isdir(
        folder_of(location, first.read(0, HEAD_BYTES)).address
    )


class Segments(Source):
    def __init__(self, first: Source, location: Location, losses: list[str] | None = None) -> None:
        """Open a file's segments. Given `losses`, note missing ones there instead of raising."""
        self.name, self.location, self.first = first.name, location, first
        self.head = first.read(0, HEAD_BYTES)
        self.objects: Objects = objects.at(folder_of(location, self.head), like=location)
        self.newest: Segment | None = None
        self._is_marked = _is_marked(first)
        self._headers: dict[int, Segment | None] = {}
        self._starts: list[tuple[int, int]] = []  # with their numbers; replaced whole
        self._tail = Ranges(self.name, {})
        self.is_begun = self._jump() if losses is None else self._salvage(losses)
        if self._is_marked and not self.is_begun:
            raise StorageError(
                f"{self.name}: its frames are in the folder {self.name}{FOLDER}, which is missing. "
                "Copy or rename that with it; 'trajstore convert' makes one file of both."
            )

    @property
    def features(self) -> StorageFeatures:  # type: ignore[override]
        is_slow = self.first.features.slow_requests
        return StorageFeatures(False, is_slow, True) if self.is_begun else self.first.features

    def size(self) -> int:
        if newest := self.newest:
            return newest.end + ZEROS
        return self.first.size() - len(MARK) * self._is_marked

    def update(self) -> None:
        if not self.is_begun:
            self.is_begun = self._jump()
        elif self._read_header(self.next_number) is not None:
            self._jump()

    @property
    def next_number(self) -> int:
        return self.newest.number + 1 if self.newest else 1

    def _jump(self) -> bool:
        """Find the newest segment, from its writer's last hint; False if no writer left a hint."""
        if (hint := self._hint()) is None:
            return False
        number, newest = max(int(hint) if hint.isdigit() else 0, self.next_number - 1), None
        if number and (newest := self._read_header(number)) is None:
            raise StorageError(
                f"{self.name}: its newest segment, {number}, is missing. If this is a copy, copy "
                "it again; else 'trajstore recover' saves the others."
            )
        while found := self._read_header(number := number + 1):
            newest = found
        if newest and newest.first != self.first.size():
            raise StorageError(
                f"{self.name}: another version of it was put in its place, after frames were added "
                f"to {self.name}{FOLDER}. Put back the one of {newest.first:,} bytes to read those."
            )
        if newest:
            self.add(newest)
            start = max(newest.start, newest.end - TAIL_BYTES)
            self._tail = Ranges(self.name, {start: self.read(start, newest.end - start)})
        return True

    def _hint(self) -> bytes | None:
        if self._is_marked or not HTTP.match(self.location.address):
            return self.objects.get(NEWEST)
        # A web server may answer for any name with a page of its own, however long.
        try:
            hint = self.objects.get(NEWEST)
        except StorageError as error:
            if error.errno == errno.EAGAIN:
                raise
            return None
        return hint if hint and hint.isdigit() else None

    def _salvage(self, losses: list[str]) -> bool:
        home = objects.at(home_of(self.location))
        if self._is_marked and len(folders := home.starting_with("/", folders=True)) == 1:
            # Its name follows from bytes that may be damaged.
            self.objects = objects.at(home_of(self.location).with_suffix(folders[0]), self.location)
        names, hint = self.objects.starting_with("/"), self.objects.get(NEWEST) or b""
        numbers = [int(name[1:]) for name in names if name[1:].isdecimal()]
        if not names and hint.isdigit():  # they cannot be listed
            numbers = list(range(1, int(hint) + 1))
            while self.objects.get(name_of(len(numbers) + 1), 0, 1) is not None:
                numbers.append(len(numbers) + 1)
        for number in reversed(numbers):
            with contextlib.suppress(DamageError):
                if found := self._read_header(number):
                    self.add(found)
                    break
        if (last := max([*numbers, int(hint) if hint.isdigit() else 0])) >= self.next_number:
            losses.append(f"its segments {self.next_number} to {last}, and the frames in them")
        return bool(names or numbers)

    def add(self, segment: Segment) -> None:
        self._note(segment)
        self.newest = segment

    def _note(self, segment: Segment) -> None:
        self._headers[segment.number] = replace(segment, earlier=())
        known = ((start, number) for number, start in segment.earlier)
        self._starts = sorted({*self._starts, *known, (segment.start, segment.number)})

    def _read_header(self, number: int) -> Segment | None:
        if (data := self.objects.get(name_of(number), 0, _FIRST_READ)) is None:
            return None
        with contextlib.suppress(ValueError, TypeError, LookupError, RecursionError, struct.error):
            magic, length, expected = _PREFIX.unpack_from(data)
            if magic == _MAGIC and len(data) < (size := _PREFIX.size + length):
                data += self.objects.get(name_of(number), len(data), size) or b""
            if magic == _MAGIC and checksum(body := data[_PREFIX.size : size]) == expected:
                return _parse(json.loads(body), number, size)
        raise DamageError(f"{self.name}: the header of its segment {number} is damaged.")

    def _find(self, offset: int) -> Segment | int | None:
        """Return the segment that holds an offset, or None if the first object does.

        If that segment is lost, return the offset at which the next one starts.
        """
        while True:
            starts = self._starts
            at = bisect.bisect_right(starts, (offset, 2**63))
            low = starts[at - 1][1] if at else 1
            stop, high = starts[at] if at < len(starts) else (self.size(), self.next_number)
            if at and (known := self._headers.get(low)) and offset < known.end:
                return known
            if not at and high == 1:
                return None
            # The last of a block knows where the others start.
            unread = (n for n in range(high - 1, low - 1, -1) if n not in self._headers)
            if (number := next(unread, None)) is None:
                return stop
            found = None
            with contextlib.suppress(DamageError):
                found = self._read_header(number)
            self._note(found) if found else self._headers.setdefault(number, None)

    def read(self, offset: int, length: int) -> bytes:
        stop, pieces = min(offset + length, self.size()), []
        while offset < stop:
            pieces.append(piece := self._read_some(offset, stop))
            offset += len(piece)
        return b"".join(pieces)

    def _read_some(self, offset: int, stop: int) -> bytes:
        """Read from `offset` up to `stop`, or to the end of the object that holds `offset`.

        Lost bytes read as zeros, which a checksum then finds, and parity may mend.
        """
        if self.newest is None or offset < HEAD_BYTES:
            stop = stop if self.newest is None else min(stop, HEAD_BYTES)
            return self.first.read(offset, stop - offset).ljust(stop - offset, b"\0")
        if offset >= self.newest.end:
            return bytes(stop - offset)
        if cached := self._tail.find(offset, min(stop, self.newest.end) - offset):
            return cached
        if (found := self._find(offset)) is None:
            length = min(stop, self._starts[0][0]) - offset
            return self.first.read(offset, length).ljust(length, b"\0")
        if isinstance(found, int):
            return bytes(min(stop, found) - offset)
        name, start, end, skipped = name_of(found.number), found.start, found.end, found.size
        for part, length in found.parts:
            if offset < start + length:
                name, end, skipped = part_of(found.number, part), start + length, 0
                break
            start += length
        first, length = offset - start + skipped, min(stop, end) - offset
        return (self.objects.get(name, first, first + length) or b"").ljust(length, b"\0")

    def fetch(self, ranges: Iterable[tuple[int, int]]) -> Readable:
        if self.newest is None:
            return self.first.fetch(ranges)
        return fetch(self, ranges, self.objects.is_parallel)

    def is_at(self, path: str) -> bool:
        return self.first.is_at(path)

    def is_stale(self) -> bool:
        return not self.first.is_at(self.location.address)

    def close(self) -> None:
        self.first.close()


def _parse(fields: dict[str, object], number: int, size: int) -> Segment:
    found = Segment(**fields, size=size)  # type: ignore[arg-type]
    parts = tuple((str(name), int(length)) for name, length in found.parts)
    earlier = tuple((int(a), int(b)) for a, b in found.earlier)
    in_order = all(0 < a < number and b <= found.start for a, b in earlier)
    are_plain = all(name.isalnum() and length > 0 for name, length in parts)
    if not (found.number == number and 0 < found.start < found.end and in_order and are_plain):
        raise ValueError
    return replace(found, parts=parts, earlier=earlier)
