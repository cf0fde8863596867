"""Checksummed references to stored bytes, and the pages that hold the archive's own records."""

import contextlib
import enum
import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from trajstore._base import limits
from trajstore._base.types import checksum
from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.codec.reference import streams
from trajstore._storage.protocol import Source
from trajstore.errors import UsageError

_HEAD = struct.Struct("<BBHI")
HEAD_SIZE = _HEAD.size
_ZSTD = 1


class Kind(enum.IntEnum):
    NOTE = 1
    INDEX_ROOT = 2
    INDEX_NODE = 3
    TABLE = 4
    SCHEMA = 5
    DESCRIPTION = 6
    FROZEN = 7
    TRAINING = 8
    TREE_NODE = 9


class Ref(NamedTuple):
    offset: int
    length: int
    checksum: int

    @property
    def end(self) -> int:
        return self.offset + self.length

    def matches(self, data: bytes) -> bool:
        return len(data) == self.length and checksum(data) == self.checksum


NO_REF = Ref(0, 0, 0)


def ref(value: Any, before: int) -> Ref:
    """Parse a stored reference. It must end by `before`, which rules out cycles."""
    offset, length, digest = value
    found = Ref(
        checked.natural(offset), checked.natural(length), checked.natural(digest, 2**64 - 1)
    )
    if found.end > before:
        raise ValueError(f"a reference to byte {found.end} does not point backwards")
    return found


def read_bytes(source: Source, where: Ref, what: str) -> bytes:
    data = source.read(where.offset, where.length)
    if not where.matches(data) and source.mend(where.offset, where.length):
        data = source.read(where.offset, where.length)
    if not where.matches(data):
        raise Fault(source.name, f"checksum mismatch in the {what} at byte {where.offset}")
    return data


def encode(kind: Kind, payload: bytes) -> bytes:
    if len(payload) > limits.PAGE_BYTES:
        raise UsageError(
            f"the {_what(kind)} takes {len(payload):,} bytes, and at most "
            f"{limits.PAGE_BYTES:,} fit. Split the frame over several groups."
        )
    packed = _HEAD.pack(kind, _ZSTD, 0, len(payload)) + streams.compress(payload)
    return packed.ljust(least_length(len(payload)), b"\0")


def least_length(payload_size: int) -> int:
    return payload_size // limits.PAGE_EXPANSION


def read(source: Source, where: Ref, kind: Kind) -> bytes:
    with checked.parsing(source, _what(kind), where.offset):
        checked.natural(where.length, 2 * limits.PAGE_BYTES)
        data = read_bytes(source, where, _what(kind))
        found, method, _, size = _HEAD.unpack_from(data)
        if (found, method) != (kind, _ZSTD) or least_length(size) > len(data):
            raise ValueError(f"page kind {found}, compression {method}, {size} bytes")
        return streams.decompress(data[HEAD_SIZE:], checked.natural(size, limits.PAGE_BYTES))


@contextlib.contextmanager
def json_page(source: Source, where: Ref, kind: Kind) -> Iterator[dict[str, Any]]:
    """Yield a page's JSON object. An error in parsing it in the block is reported as damage."""
    payload = read(source, where, kind)
    with checked.parsing(source, _what(kind), where.offset):
        yield checked.fields(json.loads(payload))


def _what(kind: Kind) -> str:
    return kind.name.lower().replace("_", " ")
