"""Writing commits so that each is whole or absent, wherever the writer is stopped."""

import contextlib
import os
import time
from collections.abc import Iterator
from typing import Any

import xxhash

from trajstore._base.types import checksum
from trajstore._formats import checked, tar
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import commits, pages
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.index import Index, NewRow, Row
from trajstore._formats.packed.log.pages import NO_REF, Kind, Ref
from trajstore._storage.protocol import Sink, Source

FILES = "files"
NOTE_MEMBER = "trajstore/notes/{}/note.u8.uni"
MEMBER_BYTES = 1 << 30
_BUFFER_BYTES = 256 << 10
ROOT_EVERY = 64
# Whoever opens an unsealed archive checks all that is unsynced, so these bound the cost of opening.
_SYNC_BYTES, _SYNC_COMMITS, _SYNC_SECONDS = 128 << 20, 256, 30.0
_ADOPTED_PER_COMMIT = 10_000


def empty_archive() -> bytes:
    archive_id = os.urandom(16)
    header = tar.header(commits.FIRST_MEMBER, tar.BLOCK, int(time.time()))
    body = commits.pack_header(archive_id).ljust(tar.BLOCK - commits.TRAILER_SIZE, b"\0")
    offset = tar.BLOCK + len(body)
    trailer = Trailer(offset, 0, 0, 0, 0, NO_REF, NO_REF, True, checksum(body + header))
    return header + body + trailer.pack(archive_id) + tar.END_MARKER


def foreign_members(log: Log) -> list[tar.Member]:
    """Whole members that another program appended after the last commit."""
    return [member for member in tar.members(log.source, log.last.end) if not member.ours]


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
        self._header_at = start
        self._size = 0
        self._buffer: list[bytes] = []
        self._buffered = 0
        self._parts = 0
        self.rows: list[NewRow] = []

    @property
    def _offset(self) -> int:
        return self._header_at + tar.BLOCK + self._size

    def add(self, data: bytes, digest: int | None = None) -> Ref:
        if self._size and self._size + len(data) > MEMBER_BYTES:
            self._end_part()
        where = Ref(self._offset, len(data), checksum(data) if digest is None else digest)
        self._put(data)
        return where

    def member(self, name: str, data: bytes) -> Ref:
        """A plain member of its own, which other programs can read by name."""
        if self._size:
            self._end_part()
        where = self.add(data)
        self._end_member(name)
        return where

    def page(self, kind: Kind, value: Any) -> Ref:
        return self.add(pages.encode(kind, checked.dump(value)))

    def recent_rows(self, name: str, count: int) -> list[Row]:
        """The last rows of a list, as it will be after this commit."""
        return self._index.last(name, count) + [row for to, row in self.rows if to == name]

    def shared_page(self, kind: Kind, value: Any) -> Ref:
        """A page that many frames point to, written only if it is not there yet."""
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

    def _put(self, data: bytes) -> None:
        self._digest.update(data)
        self._buffer.append(data)
        self._size += len(data)
        self._buffered += len(data)
        if self._buffered >= _BUFFER_BYTES:
            self._drain()

    def _drain(self, tail: bytes = b"") -> None:
        parts = [*self._buffer, tail] if tail else self._buffer
        self._sink.write(self._offset - self._buffered, b"".join(parts))
        self._buffer, self._buffered = [], 0

    def _header(self, name: str, size: int) -> bytes:
        header = tar.header(name, size, int(time.time()))
        self._digest.update(header)
        return header

    def _end_part(self) -> None:
        self._end_member(f"{self._name.rpartition('/')[0]}/part{self._parts}.u8.uni")
        self._parts += 1

    def _end_member(self, name: str) -> None:
        size = self._size
        self._put(bytes(tar.padded(size) - size))
        self._drain(tar.END_MARKER)
        self._sink.write(self._header_at, self._header(name, size))
        self._header_at, self._size = self._offset, 0

    def finish(self, archive_id: bytes, **fields: Any) -> Trailer:
        size = tar.padded(self._size + commits.TRAILER_SIZE)
        self._put(bytes(size - commits.TRAILER_SIZE - self._size))
        header = self._header(self._name, size)
        trailer = Trailer(self._offset, body_checksum=self._digest.intdigest(), **fields)
        self._drain(trailer.pack(archive_id) + tar.END_MARKER)
        self._sink.write(self._header_at, header)
        return trailer


class Appender:
    def __init__(self, sink: Sink, log: Log, index: Index) -> None:
        self._sink, self._source, last = sink, log.source, log.last
        self._log = log
        self._index = index
        self._foreign = foreign_members(log)
        self._end = self._foreign[-1].end if self._foreign else last.end
        self._synced = last.synced
        self._synced_at = (last.sequence, time.monotonic())
        self._tail_is_known = False
        self._sync_failed = False
        self._wrote = False

    @contextlib.contextmanager
    def commit(self, name: str) -> Iterator[Commit]:
        """`name` is the last member's, with {} for the commit's number."""
        while self._foreign:
            self._adopt_foreign()
        with self._commit(name) as commit:
            yield commit
        sequence, moment = self._synced_at
        if (
            self._end - self._synced > _SYNC_BYTES
            or self._log.last.sequence - sequence >= _SYNC_COMMITS
            or time.monotonic() - moment > _SYNC_SECONDS
        ):
            self._sync()

    @contextlib.contextmanager
    def _commit(self, name: str, *, seal: bool = False, root: bool = False) -> Iterator[Commit]:
        if not self._tail_is_known:
            self._trim()
        sequence = self._log.last.sequence + 1
        commit = Commit(self._sink, self._source, self._end, name.format(sequence), self._index)
        self._tail_is_known = False
        try:
            yield commit
            note = commit.page(Kind.NOTE, {"rows": commit.rows}) if commit.rows else NO_REF
            index, adopt = self._log.last.index, None
            if root or self._index.commits_since_root >= ROOT_EVERY:
                index, adopt = self._index.write_root(commit.rows, commit.page)
            self._log.last = commit.finish(
                self._log.archive_id,
                start=self._end,
                previous=self._log.last.offset,
                synced=self._synced,
                sequence=sequence,
                note=note,
                index=index,
                seal=seal,
            )
        except BaseException:
            with contextlib.suppress(OSError):
                self._trim()
            raise
        self._end, self._tail_is_known, self._wrote = self._log.last.end, True, True
        if adopt:
            adopt()
        else:
            self._index.add(commit.rows)

    def _adopt_foreign(self) -> None:
        """Give other programs' members a place in the index, and a checksum."""
        with self._commit(NOTE_MEMBER) as commit:
            for member in self._foreign[:_ADOPTED_PER_COMMIT]:
                if member.regular:
                    digest = checksum(self._source.read(member.offset, member.size))
                    row = {"path": member.name, "bytes": [member.offset, member.size, digest]}
                    commit.rows.append((FILES, row))
        del self._foreign[:_ADOPTED_PER_COMMIT]

    def _trim(self) -> None:
        """Leave nothing after the last commit but the end marker."""
        if self._source.read(self._end, len(tar.END_MARKER) + 1) != tar.END_MARKER:
            self._sink.truncate(self._end)
            self._sink.truncate(self._end + len(tar.END_MARKER))
            # Or a power cut could bring the torn tail back, behind newer commits.
            self._sync()
        self._tail_is_known = True

    def _sync(self) -> None:
        if self._sync_failed:
            self._rewrite_unsynced()
        self._sync_failed = True
        self._sink.sync()
        self._sync_failed = False
        self._synced, self._synced_at = self._end, (self._log.last.sequence, time.monotonic())

    def _rewrite_unsynced(self) -> None:
        """After a failed sync Linux counts the lost pages as clean, and the next sync succeeds."""
        for offset in range(self._synced, self._end, _BUFFER_BYTES):
            self._sink.write(
                offset, self._source.read(offset, min(_BUFFER_BYTES, self._end - offset))
            )
        if self._log.last_commit(self._synced) != self._log.last:
            raise Fault(
                self._source.name, "frames were lost in a failed sync; open the archive again"
            )

    def seal(self, *, final: bool) -> None:
        """Make every commit durable, and say so in the file."""
        if not self._wrote:
            return
        root = final and self._index.commits_since_root > 0
        if root or not self._log.last.seal:
            self._sync()
            with self._commit("trajstore/notes/{}/seal.u8.uni", seal=True, root=root):
                pass
        if self._synced < self._end:
            self._sync()
