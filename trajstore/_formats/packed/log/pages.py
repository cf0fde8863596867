"""Checksummed references to stored bytes, and the pages that hold the archive's own records."""

import contextlib
import enum
import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

from trajstore._base import limits
from trajstore._base.types import checksum
from trajstore._codec.reference import streams
from trajstore._storage.local import Source
from trajstore.errors import DamageError, FormatError, TrajstoreError, UsageError

T = TypeVar("T")

_HEAD = struct.Struct("<BBHI")
HEAD_SIZE = _HEAD.size
_ZSTD = 1
REQUIRED = "!"


class Named(Protocol):
    name: str


class Readable(Named, Protocol):
    def read(self, offset: int, length: int) -> bytes: ...


class Kind(enum.IntEnum):
    NOTE = 1
    INDEX_ROOT = 2
    INDEX_NODE = 3
    TABLE = 4
    SCHEMA = 5
    DESCRIPTION = 6
    FROZEN = 7
    TRAINING = 8


class Ref(NamedTuple):
    offset: int
    length: int
    checksum: int

    @property
    def end(self) -> int:
        return self.offset + self.length


NO_REF = Ref(0, 0, 0)


class Fault(DamageError):
    """Damage, before it is known which frames it touches."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.reason = reason
        self.place: tuple[int, int | None] | None = None  # a table's offset, and the slot in it

    def __str__(self) -> str:
        name = self.args[0]
        return f"{name}: {self.reason}. 'trajstore recover {name} OUT.tar' saves what can be read."


@contextlib.contextmanager
def parsing(source: Named, what: str, offset: int | None) -> Iterator[None]:
    """Bytes can match their checksum and still be nonsense, if someone made them so."""
    try:
        yield
    except FormatError as error:
        if str(error).startswith(source.name):
            raise
        raise FormatError(f"{source.name}: {error}") from None
    except TrajstoreError:
        raise
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        OverflowError,
        RecursionError,
        struct.error,
    ) as error:
        detail = ascii(str(error)[:200])[1:-1]
        where = "" if offset is None else f" at byte {offset}"
        raise Fault(source.name, f"malformed {what}{where} ({detail})") from None


def expect(value: Any, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def natural(value: Any, most: int = 2**63 - 1) -> int:
    if not 0 <= expect(value, int) <= most:
        raise ValueError(f"expected a number from 0 to {most}, found {value}")
    return int(value)


def fields(value: Any) -> dict[str, Any]:
    """A JSON object of the format, none of whose fields we would be wrong to ignore."""
    for name in expect(value, dict):
        if name.startswith(REQUIRED):
            raise FormatError(f"it uses {name[1:]!r}, which needs a newer trajstore. Upgrade it.")
    return dict(value)


def json_value(value: T) -> T:
    """Free-form JSON, shallow enough for anything to walk."""
    if limits.too_deep(value, 4 * limits.NESTING):
        raise ValueError("it nests too deeply")
    return value


def ref(value: Any, before: int) -> Ref:
    """References point backwards only, which rules out cycles."""
    offset, length, digest = value
    found = Ref(natural(offset), natural(length), natural(digest, 2**64 - 1))
    if found.end > before:
        raise ValueError(f"a reference to byte {found.end} does not point backwards")
    return found


def read_bytes(source: Readable, where: Ref, what: str) -> bytes:
    data = source.read(where.offset, where.length)
    if len(data) != where.length or checksum(data) != where.checksum:
        raise Fault(source.name, f"checksum mismatch in the {what} at byte {where.offset}")
    return data


def dump(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode("ascii")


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
    with parsing(source, _what(kind), where.offset):
        natural(where.length, 2 * limits.PAGE_BYTES)
        data = read_bytes(source, where, _what(kind))
        found, method, _, size = _HEAD.unpack_from(data)
        if (found, method) != (kind, _ZSTD) or least_length(size) > len(data):
            raise ValueError(f"page kind {found}, compression {method}, {size} bytes")
        return streams.decompress(data[HEAD_SIZE:], natural(size, limits.PAGE_BYTES))


@contextlib.contextmanager
def json_page(source: Source, where: Ref, kind: Kind) -> Iterator[dict[str, Any]]:
    """The page's object. Whatever goes wrong in taking it apart is reported as its damage."""
    payload = read(source, where, kind)
    with parsing(source, _what(kind), where.offset):
        yield fields(json.loads(payload))


def _what(kind: Kind) -> str:
    return kind.name.lower().replace("_", " ")
