"""A stripe: bytes of the archive, followed by their parity and a checksum of each block.

The stripe's blocks are dealt in turn into lanes, and the parity makes each lane's XOR zero. There
are enough lanes that a run of bad bytes never meets one twice, even where it ends in the parity.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import xxhash

from trajstore._base.types import checksum
from trajstore._formats import tar
from trajstore._formats.packed.log.commits import TRAILER_SIZE, Trailer
from trajstore._storage.protocol import Source

RUN = 4096  # the least that every stripe can mend
_SHARE = 128  # the parity is this many times smaller than what it protects
_MOST_BLOCKS, _LARGEST_BLOCK, _WIDEST = 1024, 64 << 10, 16 << 20
_SHAPE = struct.Struct("<QII")
_FOOT = struct.Struct("<16sQ")  # the shape, and a checksum of the blocks' checksums and the shape
_WINDOW = 4 << 20


@dataclass(frozen=True)
class Stripe:
    start: int
    parity_at: int
    block: int
    lanes: int

    @property
    def end(self) -> int:
        return self.parity_at + self.block * self.lanes

    @property
    def blocks(self) -> range:
        """The offsets at which the stripe's blocks start. The last block may be short."""
        return range(self.start, self.end, self.block)

    @property
    def member_size(self) -> int:
        rest = 4 * len(self.blocks) + _FOOT.size + TRAILER_SIZE
        return self.end - self.parity_at + tar.padded(rest)


def plan(start: int, parity_at: int) -> Stripe:
    size, block = parity_at - start, tar.BLOCK
    while size > block * _MOST_BLOCKS and block < _LARGEST_BLOCK:
        block *= 2
    lanes = -(-min(size // _SHARE, _WIDEST) // block)
    stripe = Stripe(start, parity_at, block, max(lanes, -(-RUN // block) + 1))
    while tar.looks_padded(parity_at + stripe.member_size):  # no commit may end there
        stripe = replace(stripe, lanes=stripe.lanes + 1)
    return stripe


def block_checksum(data: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(data) & 0xFFFFFFFF


def member_content(stripe: Stripe, source: Source, header: bytes) -> bytes:
    """Compute the bytes of a stripe's parity member, up to its trailer.

    The parity also covers the member's own `header`, which is not in the file yet.
    """
    width, sums, rest = stripe.block * stripe.lanes, [], b""
    total = np.zeros(width // 8, np.uint64)
    for data in _windows(stripe, source, header, width * max(1, _WINDOW // width)):
        rows = np.frombuffer(data.ljust(-(-len(data) // width) * width, b"\0"), np.uint64)
        total ^= np.bitwise_xor.reduce(rows.reshape(-1, total.size))
        whole = len(data) - len(data) % stripe.block
        sums += _checksums(memoryview(data)[:whole], stripe.block)
        rest = data[whole:]
    parity = np.roll(total.view(np.uint8), stripe.start - stripe.parity_at).tobytes()
    table = np.array(sums + _checksums(memoryview(rest + parity), stripe.block), "<u4").tobytes()
    shape = _SHAPE.pack(stripe.start, stripe.block, stripe.lanes)
    foot = _FOOT.pack(shape, checksum(table + shape))
    return (parity + table).ljust(stripe.member_size - TRAILER_SIZE - len(foot), b"\0") + foot


def _windows(stripe: Stripe, source: Source, header: bytes, size: int) -> Iterator[bytes]:
    written = stripe.parity_at - len(header)
    for at in range(stripe.start, stripe.parity_at, size):
        data = source.read(at, min(size, written - at))
        yield data + header if at + size >= stripe.parity_at else data


def _checksums(data: memoryview, block: int) -> list[int]:
    return [block_checksum(data[at : at + block]) for at in range(0, len(data), block)]


def read_stripe(source: Source, trailer: Trailer) -> tuple[Stripe, np.ndarray] | None:
    """Return a parity commit's stripe and its blocks' checksums, or None if those are damaged."""
    foot = source.read(trailer.offset - _FOOT.size, _FOOT.size).ljust(_FOOT.size)
    shape, expected = _FOOT.unpack(foot)
    start, block, lanes = _SHAPE.unpack(shape)
    stripe = Stripe(start, trailer.start + tar.BLOCK, block, lanes)
    if start > trailer.start or not tar.BLOCK <= block <= _LARGEST_BLOCK or not lanes:
        return None
    if stripe.parity_at + stripe.member_size != trailer.end:
        return None
    table = source.read(stripe.end, 4 * len(stripe.blocks))
    return (stripe, np.frombuffer(table, "<u4")) if checksum(table + shape) == expected else None
