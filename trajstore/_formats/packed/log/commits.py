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

VERSION = 3
FIRST_MEMBER = "trajstore/format"
MAGIC = b"\x89TRAJ\r\n\x1a"
_HEADER = struct.Struct("<8sII16s")
_TRAILER_MAGIC = b"\x89TRAJEND"
_TRAILER = struct.Struct("<8s16s5QQIQQIQIIQ")
_CHECKSUM = struct.Struct("<Q")
TRAILER_SIZE = _TRAILER.size + _CHECKSUM.size
FIRST_END = 2 * tar.BLOCK
_SEAL, _PARITY = 1, 2
_WINDOW = 1 << 20
_ZEROS, _SET_ASIDE = bytes(tar.BLOCK), tar.SET_ASIDE.encode()
# How the names of commits' last members end: those that add to the index, and those that do not.
WITH_ROWS = ("/tensors.u8.uni", "/supplement.u8.uni", "/note.u8.uni")
WITHOUT_ROWS = ("/seal.u8.uni", "/parity.u8.uni")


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
    parity: bool = False  # whether the commit is a stripe's parity, and nothing else
    owed: int = 0  # how many bytes, up to its end, are still to get parity
    archive_id: bytes = b""

    @property
    def end(self) -> int:
        return self.offset + TRAILER_SIZE

    def pack(self) -> bytes:
        places = (self.offset, self.start, self.previous, self.synced, self.sequence)
        flags, owed = _SEAL * self.seal | _PARITY * self.parity, self.owed // tar.BLOCK
        rest = (*self.note, *self.index, flags, min(owed, 2**32 - 1), self.body_checksum)
        return _with_checksum(_TRAILER.pack(_TRAILER_MAGIC, self.archive_id, *places, *rest))


NO_TRAILER = Trailer(0, 0, 0, 0, 0, NO_REF, NO_REF, False, 0)


def _with_checksum(data: bytes) -> bytes:
    return data + _CHECKSUM.pack(checksum(data))


def pack_header(archive_id: bytes) -> bytes:
    return _with_checksum(_HEADER.pack(MAGIC, VERSION, 0, archive_id))


def is_packed(head: bytes) -> bool:
    """Return whether a file starts like a packed archive, by its magic or first member's name.

    Either sign is enough, so that one changed byte never makes an archive look foreign.
    """
    return head[tar.BLOCK :].startswith(MAGIC) or head.startswith(FIRST_MEMBER.encode() + b"\0")


def read_header(source: Source) -> bytes:
    """Check the archive's header and format version, and return the archive's id."""
    data = source.read(tar.BLOCK, size := _HEADER.size + _CHECKSUM.size)
    if data != _with_checksum(data[: _HEADER.size]) and source.mend(tar.BLOCK, size):
        data = source.read(tar.BLOCK, size)
    if data != _with_checksum(data[: _HEADER.size]) or not data.startswith(MAGIC):
        raise Fault(
            source.name,
            f"the header at byte {tar.BLOCK} is cut short or damaged, which hides all frames",
        )
    _, version, required, archive_id = _HEADER.unpack_from(data)
    if not 1 <= version <= VERSION or required:
        found = f"format {version}" + (f" with features {required:#x}" if required else "")
        raise FormatError(
            f"{source.name}: the archive has {found}, and this trajstore reads up to format "
            f"{VERSION}. Upgrade trajstore."
        )
    return bytes(archive_id)


def id_in(head: bytes) -> str | None:
    """Return the archive's id from a file's first two blocks, if they have our header."""
    header = head[tar.BLOCK : tar.BLOCK + _HEADER.size]
    is_ours = len(header) == _HEADER.size and header.startswith(MAGIC)
    return bytes(_HEADER.unpack(header)[-1]).hex() if is_ours else None


def began_as_format_1(source: Source) -> bool:
    return source.read(tar.BLOCK + len(MAGIC), 4) == (1).to_bytes(4, "little")


def unpack_trailer(data: bytes) -> Trailer | None:
    """Parse a trailer, or return None if invalid. Its position and archive id are not checked."""
    if data != _with_checksum(data[: _TRAILER.size]) or not data.startswith(_TRAILER_MAGIC):
        return None
    _, archive_id, own, start, previous, synced, sequence, *values = _TRAILER.unpack_from(data)
    note, index, (flags, owed, body) = Ref(*values[:3]), Ref(*values[3:6]), values[6:]
    if not max(previous, synced) <= start < own or max(note.end, index.end) > own:
        return None
    if (note.length and note.offset < start) or (own + TRAILER_SIZE) % tar.BLOCK:
        return None
    rest = (bool(flags & _SEAL), body, bool(flags & _PARITY), owed * tar.BLOCK, archive_id)
    return Trailer(own, start, previous, synced, sequence, note, index, *rest)


def find_trailers(source: Source, start: int, stop: int) -> Iterator[tuple[int, Trailer]]:
    """Yield each trailer in a range of bytes, with the offset at which it was found.

    One that is not at its own offset belongs to an archive stored inside this one.
    """
    for offset in range(start, stop, _WINDOW):
        data, at = source.read(offset, min(_WINDOW + TRAILER_SIZE, stop - offset)), -1
        while 0 <= (at := data.find(_TRAILER_MAGIC, at + 1)) < _WINDOW:
            if found := unpack_trailer(data[at : at + TRAILER_SIZE]):
                yield offset + at, found


def ends_like_an_archive(source: Source) -> bool:
    size = source.size()
    return any(at == one.offset for at, one in find_trailers(source, max(0, size - _WINDOW), size))


class Log:
    """The commits of one archive. An empty `archive_id` means that the id is not known."""

    def __init__(self, source: Source, archive_id: bytes) -> None:
        self.source = source
        self.archive_id = archive_id
        self.last = NO_TRAILER  # the newest commit that its reader or its writer knows

    def trailer_at(self, offset: int, *, mend: bool = False) -> Trailer | None:
        found = self._own(unpack_trailer(self.source.read(offset, TRAILER_SIZE)), offset)
        if found is None and mend and self.source.mend(offset, TRAILER_SIZE):
            return self.trailer_at(offset)
        return found

    def _own(self, found: Trailer | None, offset: int) -> Trailer | None:
        is_own = found and found.offset == offset and self.archive_id in (b"", found.archive_id)
        return found if is_own else None

    def search_back(self, limit: int) -> Trailer | None:
        """Return the last valid trailer that ends at or before `limit`, or None."""
        stop, window = limit - limit % tar.BLOCK, 16 * tar.BLOCK
        while stop > 0:
            start = max(0, stop - window)
            for offset, found in reversed(list(find_trailers(self.source, start, stop))):
                if self._own(found, offset):
                    return found
            stop, window = start, min(8 * window, _WINDOW)
        return None

    def back_from(self, trailer: Trailer | None) -> Iterator[Trailer]:
        """Yield a trailer and all before it, newest first, passing over those that are damaged."""
        while trailer is not None:
            yield trailer
            if not trailer.sequence:
                return
            if (previous := self.trailer_at(trailer.previous, mend=True)) is None:
                previous = self.search_back(trailer.previous)
                # Commits that a writer set aside have the numbers of those that took their place.
                while previous and previous.sequence > trailer.sequence - 2:
                    previous = self.search_back(previous.offset)
            trailer = previous

    def is_whole(self, trailer: Trailer) -> bool:
        """Return whether every byte of the commit is as it was written."""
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

    def _may_be_torn(self, trailer: Trailer) -> bool:
        """Return whether a commit fails its checksum in the way that an unfinished write would.

        A write that never landed leaves a sector of zeros. Any other fault is damage.
        """
        if trailer.parity or self.is_whole(trailer):  # parity holds nothing that a reader needs
            return False
        for start in range(trailer.start, trailer.end, _WINDOW):
            data = self.source.read(start, min(_WINDOW, trailer.end - start))
            sectors = (data[at : at + tar.BLOCK] for at in range(0, len(data), tar.BLOCK))
            if not data or any(one == _ZEROS or one.startswith(_SET_ASIDE) for one in sectors):
                return True
        return False

    def before(self, trailer: Trailer) -> Trailer:
        """Return the previous trailer, which is known to have been written; raise if damaged."""
        found = self.trailer_at(trailer.previous, mend=True)
        if found is None:
            raise Fault(
                self.source.name,
                f"the trailer at byte {trailer.previous} is damaged, which hides all frames",
            )
        return found

    def last_commit(self, trusted: int = 0) -> Trailer:
        """Return the newest commit that is not torn, and follows none that is.

        A power cut may lose any unsynced sector, so those commits are checked in full; those
        ending at or below `trusted` were already. A fault in synced bytes is damage, never an end.
        """
        trailer = self.search_back(self.source.size())
        newest = None
        while trailer is not None:
            trusted = max(trusted, trailer.synced)
            if trailer.end <= max(trusted, FIRST_END):
                return newest or trailer
            newest = None if self._may_be_torn(trailer) else newest or trailer
            if trailer.previous < trusted or trailer.previous < FIRST_END:
                return newest or self.before(trailer)
            previous = self.trailer_at(trailer.previous)
            if previous is None:
                newest, previous = None, self.search_back(trailer.previous)
                if previous is not None and previous.end < trusted:
                    break
            trailer = previous
        raise Fault(self.source.name, "no whole commit is left: the file is cut short or damaged")

    def may_hide_frames(self, size: int) -> bool:
        """Return whether more than one unfinished write lies between the last commit and `size`."""
        if size <= self.last.end + len(tar.END_MARKER):
            return False
        if (newest := self.search_back(size)) and newest.previous > self.last.offset:
            return True
        # A member's header is written last, so this one's trailer was written too.
        return any(
            member.end <= size and member.name.endswith(WITH_ROWS)
            for member in tar.members(self.source, self.last.end)
            if member.ours
        )

    def zeroed_from(self, size: int) -> int | None:
        """Return where the members stop if the file ends in too many zeros, and else None.

        Too many is more than our writer or a tar program leaves.
        """
        if size <= self.last.end + len(tar.END_MARKER):
            return None
        members = list(tar.members(self.source, self.last.end))
        end = members[-1].end if members else self.last.end
        if size <= end + len(tar.END_MARKER) or tar.parse(self.source.read(end, tar.BLOCK), end):
            return None
        if not _ends_in_zeros(self.source, end + tar.BLOCK, size):
            return None
        after_foreign = bool(members) and not members[-1].ours
        is_padding = tar.is_padding(end, size, after_foreign=after_foreign)
        return None if is_padding and tar.is_blank(self.source, end + tar.BLOCK, size) else end


def _ends_in_zeros(source: Source, start: int, stop: int) -> bool:
    """Return whether a range ends in more zeros than the end marker.

    Even an unfinished write ends in data, or in data and the end marker.
    """
    return tar.is_blank(source, max(start, stop - len(tar.END_MARKER) - tar.BLOCK), stop)


def holds_zeroed_end(source: Source, member: tar.Member) -> bool:
    """Return whether a member holds the zeros that `Log.zeroed_from` found, set aside."""
    return (
        member.ours
        and member.name.startswith(tar.SET_ASIDE)
        and member.size > len(tar.END_MARKER)
        and _ends_in_zeros(source, member.offset, member.end - tar.BLOCK)
    )


def about_zeros(start: int, stop: int) -> str:
    return (
        f"bytes {start} to {stop} end in more zeros than an archive does: it is an unfinished "
        "copy, or damaged, or torn by a power cut. Any frames, tags and records that were there "
        "are missing"
    )
