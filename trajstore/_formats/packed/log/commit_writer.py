"""One commit's members, on their way into the file."""

import time
from typing import Any

import xxhash

from trajstore._base.types import checksum
from trajstore._formats import checked, tar
from trajstore._formats.codec import native
from trajstore._formats.packed.log import commits, pages
from trajstore._formats.packed.log.commits import Trailer
from trajstore._formats.packed.log.index import Index, NewRow
from trajstore._formats.packed.log.lists import Row
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Sink, Source

MEMBER_BYTES = 1 << 30
SEGMENTED_MEMBER_BYTES = 40 << 20  # a member stays on the local disk until it is whole
_BUFFER_BYTES = 256 << 10
_WRITEBACK_BYTES = 2 << 20
_FILLER = b"\xff" * tar.BLOCK  # a sector of zeros would look torn


class Commit:
    """A commit being written.

    A member's header goes in last. Until then its place holds the old end marker, so that other tar
    readers never meet a half-written member.
    """

    def __init__(self, sink: Sink, source: Source, start: int, name: str, index: Index) -> None:
        self._sink, self._source = sink, source
        self._name = name
        self._index = index
        self._digest = xxhash.xxh3_64()
        self._header_at = self._written_back = start
        self._size = 0
        self._buffer: list[bytes] = []
        self._buffered = 0
        self._parts = 0
        self._time = int(time.time())
        self.rows: list[NewRow] = []

    @property
    def _offset(self) -> int:
        return self._header_at + tar.BLOCK + self._size

    def add(self, data: bytes) -> Ref:
        return Ref(self.place(data), len(data), checksum(data))

    def place(self, data: bytes | memoryview) -> int:
        """Append bytes to the commit, and return their offset in the file."""
        most = SEGMENTED_MEMBER_BYTES if self._source.features.segmented else MEMBER_BYTES
        if self._size and self._size + len(data) > most:
            self._end_part()
        self._put(data)
        return self._offset - len(data)

    def member(self, name: str, data: bytes) -> Ref:
        """Append bytes as a tar member of their own, which other programs can read by name."""
        if self._size:
            self._end_part()
        where = self.add(data)
        self._end_member(name)
        return where

    def page(self, kind: Kind, value: Any) -> Ref:
        return self.add(pages.encode(kind, checked.dump(value)))

    def recent_rows(self, name: str, count: int) -> list[Row]:
        """Return the last `count` stored rows of a list, then those that this commit adds."""
        return self._index.last(name, count) + [row for to, row in self.rows if to == name]

    def shared_page(self, kind: Kind, value: Any) -> Ref:
        """Return a page that many frames point to, writing it only if it is not there yet."""
        data = pages.encode(kind, checked.dump(value))
        for row in self.recent_rows("shared", 64):
            with checked.parsing(self._source, "index row", self._header_at):
                known = pages.ref(row["page"], self._offset)
            unwritten = ("shared", row) in self.rows
            if known[1:] == (len(data), checksum(data)) and (
                unwritten or self._source.read(known.offset, known.length) == data
            ):
                return known
        where = self.add(data)
        self.rows.append(("shared", {"page": list(where)}))
        return where

    def _put(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        if len(data) > _BUFFER_BYTES:  # its middle goes out as it is, without a copy
            view, head = memoryview(data), -self._buffered % tar.BLOCK
            rest = len(view) - (len(view) - head) % tar.BLOCK
            self._keep(view[:head])
            self._drain()
            self._write_sectors(self._offset, view[head:rest])
            self._size += rest - head
            self._start_writeback()
            data = view[rest:]
        self._keep(data)
        if self._buffered >= _BUFFER_BYTES:
            self._drain()

    def _start_writeback(self) -> None:
        """Have the disk take a large frame while the rest is coded, and not only at the sync."""
        size, descriptor = self._offset - self._written_back, self._source.descriptor()
        if size >= _WRITEBACK_BYTES and native.kernel and descriptor is not None:
            size -= self._offset % _WRITEBACK_BYTES  # a page on its way could not be added to
            native.kernel.start_writeback(descriptor, self._written_back, size)
            self._written_back += size

    def _keep(self, data: bytes | memoryview) -> None:
        self._buffer.append(bytes(data))  # a view would keep its whole array in memory
        self._size += len(data)
        self._buffered += len(data)

    def _write_sectors(self, offset: int, data: memoryview) -> None:
        """Write data, leaving trailing sectors of zeros as a hole.

        Written zeros at the file's end would look like damage.
        """
        if data[-tar.BLOCK :] == bytes(tar.BLOCK):
            data = data[: tar.padded(len(bytes(data).rstrip(b"\0")))]
        if data:
            self._sink.write(offset, data)

    def _drain(self, tail: bytes = b"") -> None:
        """Write out the buffer's whole sectors, so that one lost in a power cut reads as zeros."""
        data = b"".join([*self._buffer, tail] if tail else self._buffer)
        whole = len(data) - len(data) % tar.BLOCK
        write = self._sink.write if tail else self._write_sectors
        write(self._offset - self._buffered, memoryview(data)[:whole])
        self._buffer, self._buffered = [data[whole:]], len(data) - whole

    def last_header(self, size: int) -> bytes:
        """Return the tar header that `finish` writes if the last member comes to this size."""
        return tar.header(self._name, size, self._time)

    def _end_part(self) -> None:
        self._end_member(f"{self._name.rpartition('/')[0]}/part{self._parts}.u8.uni")
        self._parts += 1
        self._sink.finished(self._header_at)

    def _end_member(self, name: str) -> None:
        size = self._size
        self._put(bytes(tar.padded(size) - size))
        self._drain(tar.END_MARKER)
        self._digest.update(header := tar.header(name, size, self._time))
        self._sink.write(self._header_at, header)
        self._header_at, self._size = self._offset, 0

    def finish(self, owed_from: int | None, **fields: Any) -> Trailer:
        size = tar.padded(self._size + commits.TRAILER_SIZE)
        # So that a zeroed end of this file is never taken for a tar program's padding.
        if tar.looks_padded(self._header_at + tar.BLOCK + size):
            self._put(_FILLER)
            size += tar.BLOCK
        self._put(bytes(size - commits.TRAILER_SIZE - self._size))
        self._digest.update(header := self.last_header(size))
        owed = 0 if owed_from is None else self._offset + commits.TRAILER_SIZE - owed_from
        trailer = Trailer(self._offset, body_checksum=self._digest.intdigest(), owed=owed, **fields)
        self._drain(trailer.pack() + tar.END_MARKER)
        self._sink.write(self._header_at, header)
        return trailer
