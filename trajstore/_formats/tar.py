"""USTAR headers. `tarfile` cannot append by offset or go on past a torn member, so this does."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from trajstore._storage.protocol import Sink, Source

BLOCK = 512
END_MARKER = bytes(2 * BLOCK)
RECORD = 20 * BLOCK  # tar programs pad a file to a multiple of this
MAX_NAME = 99
# The owner's name in each header that we write: it tells our members from other programs'.
OWNER = b"trajstore"
SET_ASIDE = "trajstore/set-aside/"
_PAX_SIZE = re.compile(rb"^[0-9]+ size=([0-9]{1,19})$", re.MULTILINE)
_WINDOW = 1 << 20


@dataclass(frozen=True)
class Member:
    name: str
    offset: int  # of its content
    size: int
    ours: bool
    kind: str

    @property
    def regular(self) -> bool:
        return self.kind in "0\0"

    @property
    def end(self) -> int:
        return self.offset + padded(self.size)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def header(name: str, size: int, mtime: int) -> bytes:
    encoded = name.encode()
    assert len(encoded) <= MAX_NAME
    block = bytearray(BLOCK)
    block[: len(encoded)] = encoded
    block[100:124] = b"0000644\0" + b"0000000\0" * 2
    block[124:136] = b"%011o\0" % size if size < 8**11 else b"\x80" + size.to_bytes(11, "big")
    block[136:157] = b"%011o\0        0" % mtime
    block[257 : 265 + len(OWNER)] = b"ustar\x0000" + OWNER
    block[148:156] = b"%06o\0 " % sum(block)
    return bytes(block)


def parse(block: bytes, offset: int) -> Member | None:
    """Parse `block` as the tar header at `offset`; return None if it is not a valid one."""
    if len(block) < BLOCK or block[257:262] != b"ustar":
        return None
    try:
        stated, large = int(_field(block, 148, 8) or b"0", 8), int.from_bytes(block[125:136], "big")
        size = large if block[124] == 0x80 else int(_field(block, 124, 12) or b"0", 8)
    except ValueError:
        return None
    unsigned = sum(block) - sum(block[148:156]) + 8 * ord(" ")
    # gtar sums signed chars, which differs for names that are not ASCII.
    if size < 0 or stated not in (unsigned, unsigned - 256 * sum(byte > 127 for byte in block)):
        return None
    name, prefix = _field(block, 0, 100), _field(block, 345, 155)
    if prefix and block[262] == 0:
        # gtar cuts a long name anywhere, and leaves the owner's ids empty; others cut at a slash.
        name = prefix + (b"/" if block[108] else b"") + name
    return Member(
        name.decode("utf-8", "surrogateescape"),
        offset + BLOCK,
        size,
        ours=_field(block, 265, 32) == OWNER,
        kind=chr(block[156]),
    )


def members(source: Source, offset: int = 0) -> Iterator[Member]:
    """Yield the whole members from `offset` on, up to the end marker or any other non-member."""
    end, size = source.size(), None
    while member := parse(source.read(offset, BLOCK), offset):
        member = member if size is None else replace(member, size=size)
        if member.end > end:
            return
        if member.kind == "x":  # PAX's header for the next one, which is where a large size goes
            found = _PAX_SIZE.search(source.read(member.offset, min(member.size, _WINDOW)))
            size = int(found[1]) if found else None
        elif member.kind not in "LK":  # GNU's long names belong to the next one too
            size = None
            yield member
        offset = member.end


def is_blank(source: Source, start: int, stop: int) -> bool:
    pieces = (source.read(at, min(_WINDOW, stop - at)) for at in range(start, stop, _WINDOW))
    return all(piece.count(0) == len(piece) for piece in pieces)


def looks_padded(end: int) -> bool:
    """Return whether a file whose members stop at `end` has the size that tar would pad it to."""
    return (end + len(END_MARKER)) % RECORD == 0


def is_padding(end: int, size: int, *, after_foreign: bool) -> bool:
    """Return whether a tar program would leave the zeros from `end` to `size`.

    One that added a member may have chosen a record size of its own.
    """
    records = (RECORD, *(BLOCK << n for n in range(1, 12) if after_foreign))
    return any(size % one == 0 and size - end - len(END_MARKER) < one for one in records)


def end_cleanly(sink: Sink, source: Source, end: int, *, keep_zeros: bool = False) -> int:
    """Leave only the end marker after the members that stop at `end`, and return its offset.

    Anything else that lies there might be data, so it becomes a member's content, where it is.
    The block that the member's header replaces moves to the end of that content.
    """
    if (size := source.size()) > end and (keep_zeros or not is_blank(source, end, size)):
        first, stop = source.read(end, BLOCK).ljust(BLOCK, b"\0"), padded(size)
        sink.write(stop, first + END_MARKER)
        sink.sync()
        sink.write(end, header(f"{SET_ASIDE}{end}", stop - end, int(time.time())))
        sink.sync()
        return stop + BLOCK
    if size != end + len(END_MARKER):
        sink.truncate(end + len(END_MARKER))
    return end


def _field(block: bytes, start: int, length: int) -> bytes:
    return block[start : start + length].partition(b"\0")[0]
