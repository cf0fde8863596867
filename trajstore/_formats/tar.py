"""USTAR headers. `tarfile` cannot append by offset or go on past a torn member, so this does."""

from collections.abc import Iterator
from dataclasses import dataclass

from trajstore._storage.protocol import Source

BLOCK = 512
END_MARKER = bytes(2 * BLOCK)
MAX_NAME = 99
# The owner's name in each header that we write: it tells our members from other programs'.
OWNER = b"trajstore"


@dataclass(frozen=True)
class Member:
    name: str
    offset: int  # of its content
    size: int
    ours: bool
    regular: bool

    @property
    def end(self) -> int:
        return self.offset + padded(self.size)


def padded(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def header(name: str, size: int, mtime: int) -> bytes:
    encoded = name.encode()
    assert len(encoded) <= MAX_NAME and size < 8**11
    block = bytearray(BLOCK)
    block[: len(encoded)] = encoded
    block[100:124] = b"0000644\0" + b"0000000\0" * 2
    block[124:157] = b"%011o\0%011o\0        0" % (size, mtime)
    block[257 : 265 + len(OWNER)] = b"ustar\x0000" + OWNER
    block[148:156] = b"%06o\0 " % sum(block)
    return bytes(block)


def parse(block: bytes, offset: int) -> Member | None:
    """The member whose header is `block`, at `offset`; None if that is no valid header."""
    if len(block) < BLOCK or block[257:262] != b"ustar":
        return None
    try:
        size, stated = (int(_field(block, *span) or b"0", 8) for span in ((124, 12), (148, 8)))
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
        regular=block[156] in b"0\0",
    )


def members(source: Source, offset: int = 0) -> Iterator[Member]:
    """Whole members from `offset` on, up to the end marker or anything else that is not one."""
    size = source.size()
    while (member := parse(source.read(offset, BLOCK), offset)) and member.end <= size:
        yield member
        offset = member.end


def _field(block: bytes, start: int, length: int) -> bytes:
    return block[start : start + length].partition(b"\0")[0]
