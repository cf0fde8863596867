"""The archive's first member, its commit trailers, and finding the last whole commit."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

import xxhash

from trajstore._base.types import checksum
from trajstore._formats import tar
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log.pages import NO_REF, Ref
from trajstore._storage.protocol import Source
from trajstore.errors import FormatError

VERSION = 1
FIRST_MEMBER = "trajstore/format"
MAGIC = b"\x89TRAJ\r\n\x1a"
_HEADER = struct.Struct("<8sII16s")
_TRAILER_MAGIC = b"\x89TRAJEND"
_TRAILER = struct.Struct("<8s16s5QQIQQIQIIQ")
_CHECKSUM = struct.Struct("<Q")
TRAILER_SIZE = _TRAILER.size + _CHECKSUM.size
FIRST_END = 2 * tar.BLOCK
_SEAL = 1
_WINDOW = 1 << 20


@dataclass(frozen=True)
class Trailer:
    offset: int
    start: int  # of the commit's first member
    previous: int  # the trailer before; 0 in the first commit
    synced: int  # all bytes below this were on disk before this commit was written
    sequence: int
    note: Ref
    index: Ref
    seal: bool
    body_checksum: int

    @property
    def end(self) -> int:
        return self.offset + TRAILER_SIZE

    def pack(self, archive_id: bytes) -> bytes:
        places = (self.offset, self.start, self.previous, self.synced, self.sequence)
        rest = (*self.note, *self.index, _SEAL * self.seal, 0, self.body_checksum)
        return _with_checksum(_TRAILER.pack(_TRAILER_MAGIC, archive_id, *places, *rest))


NO_TRAILER = Trailer(0, 0, 0, 0, 0, NO_REF, NO_REF, False, 0)


def _with_checksum(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(checksum(data))


def pack_header(archive_id: bytes) -> bytes:
    return _with_checksum(_HEADER.pack(MAGIC, VERSION, 0, archive_id))


def is_packed(head: bytes) -> bool:
    """Either sign is enough, so that one changed byte never makes an archive look foreign."""
    return head[tar.BLOCK :].startswith(MAGIC) or head.startswith(FIRST_MEMBER.encode() + b"\0")


def read_header(source: Source) -> bytes:
    """The archive's id."""
    data = source.read(tar.BLOCK, _HEADER.size + _CHECKSUM.size)
    if data != _with_checksum(data[: _HEADER.size]) or not data.startswith(MAGIC):
        raise Fault(
            source.name,
            f"the header at byte {tar.BLOCK} is cut short or damaged, which hides all frames",
        )
    _, version, required, archive_id = _HEADER.unpack_from(data)
    if version != VERSION or required:
        found = f"format {version}" + (f" with features {required:#x}" if required else "")
        raise FormatError(
            f"{source.name}: the archive has {found}, and this trajstore reads format {VERSION}. "
            "Upgrade trajstore."
        )
    return bytes(archive_id)


class Log:
    """The commits of one archive."""

    def __init__(self, source: Source, archive_id: bytes) -> None:
        self.source = source
        self.archive_id = archive_id
        self.last = NO_TRAILER  # the newest commit that its reader or its writer knows

    def trailer_at(self, offset: int) -> Trailer | None:
        return self._unpack(self.source.read(offset, TRAILER_SIZE), offset)

    def _unpack(self, data: bytes, offset: int) -> Trailer | None:
        if data != _with_checksum(data[: _TRAILER.size]):
            return None
        magic, archive_id, *values = _TRAILER.unpack_from(data)
        own, start, previous, synced, sequence = values[:5]
        note, index = Ref(*values[5:8]), Ref(*values[8:11])
        flags, _, body = values[11:]
        if (magic, archive_id, own) != (_TRAILER_MAGIC, self.archive_id, offset):
            return None
        if not max(previous, synced) <= start < own or max(note.end, index.end) > own:
            return None
        if note.length and note.offset < start:
            return None
        return Trailer(
            own, start, previous, synced, sequence, note, index, bool(flags & _SEAL), body
        )

    def search_back(self, limit: int) -> Trailer | None:
        """The last valid trailer that ends at or before `limit`."""
        stop, window = limit - limit % tar.BLOCK, 16 * tar.BLOCK
        while stop > 0:
            start = max(0, stop - window)
            data = self.source.read(start, stop - start)
            at = len(data)
            while (at := data.rfind(_TRAILER_MAGIC, 0, at)) >= 0:
                found = self._unpack(data[at : at + TRAILER_SIZE], start + at)
                if found and found.end % tar.BLOCK == 0:
                    return found
            stop, window = start, min(8 * window, _WINDOW)
        return None

    def all_trailers(self) -> Iterator[Trailer]:
        """Every valid trailer, whatever lies between them."""
        size, reached = self.source.size(), 0
        for offset in range(0, size, _WINDOW):
            data, at = self.source.read(offset, _WINDOW), -1
            while (at := data.find(_TRAILER_MAGIC, at + 1)) >= 0:
                found = self._unpack(data[at : at + TRAILER_SIZE], offset + at)
                if found and found.end % tar.BLOCK == 0 and found.start >= reached:
                    reached = found.end
                    yield found

    def is_whole(self, trailer: Trailer) -> bool:
        """Whether every byte of the commit is as it was written."""
        digest, at = xxhash.xxh3_64(), trailer.start
        while at < trailer.end:
            header = self.source.read(at, tar.BLOCK)
            member = tar.parse(header, at)
            if member is None or member.end > trailer.end:
                return False
            stop = min(member.end, trailer.offset)
            for piece in range(member.offset, stop, _WINDOW):
                digest.update(self.source.read(piece, min(_WINDOW, stop - piece)))
            digest.update(header)
            at = member.end
        return digest.intdigest() == trailer.body_checksum

    def before(self, trailer: Trailer) -> Trailer:
        """The previous trailer, where that is known to have been written whole."""
        found = self.trailer_at(trailer.previous)
        if found is None:
            raise Fault(
                self.source.name,
                f"the trailer at byte {trailer.previous} is damaged, which hides all frames",
            )
        return found

    def last_commit(self, trusted: int = 0) -> Trailer:
        """The newest commit that is whole, as are all since the last sync.

        A power cut may lose any unsynced block, so those commits are checked in full; the ones that
        end at or below `trusted` were already. A fault in synced bytes is damage, never an end.
        """
        trailer = self.search_back(self.source.size())
        newest = None
        while trailer is not None:
            trusted = max(trusted, trailer.synced)
            if trailer.end <= max(trusted, FIRST_END):
                return newest or trailer
            newest = (newest or trailer) if self.is_whole(trailer) else None
            if trailer.previous < trusted or trailer.previous < FIRST_END:
                return newest or self.before(trailer)
            previous = self.trailer_at(trailer.previous)
            if previous is None:
                newest, previous = None, self.search_back(trailer.previous)
                if previous is not None and previous.end < trusted:
                    break
            trailer = previous
        raise Fault(self.source.name, "no whole commit is left: the file is cut short or damaged")
