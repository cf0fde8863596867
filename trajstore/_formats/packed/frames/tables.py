"""A frame's table of records, and the schema that says which tensor each record is."""

import functools
import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import limits
from trajstore._base.moments import Moments
from trajstore._base.types import Schema
from trajstore._codec.kinds import BOUNDED, CHUNK_BYTES, LOSSLESS, MODELLED, RAW
from trajstore._formats import checked, frame_json
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source
from trajstore.errors import FormatError

ALIAS, SAME = 0, 1  # in place of a codec: a record without chunks
CODECS = (ALIAS, SAME, RAW, LOSSLESS, BOUNDED, MODELLED)
Key = tuple[int, int]  # a record: its table's offset, and its slot
_COUNTS = struct.Struct("<III")
_RECORD = struct.Struct("<BBHIIIIIIQQQd")
_CHUNK = struct.Struct("<QIQ")
_DIGESTS = np.dtype(
    {"names": ["own", "source"], "formats": ["<u8"] * 2, "offsets": [36, 44], "itemsize": 60}
)


class TensorRecord(NamedTuple):
    codec: int
    bases: tuple[tuple[Ref, int], ...] = ()  # (table, slot), newest first
    depth: int = 0  # how many records stand under this one
    chunk_bytes: int = 0
    first_chunk: int = 0
    size: int = 0
    digest: int = 0  # of the decoded bytes
    source_digest: int = 0  # of the bytes given to the writer, where those differ
    bound: float = 0.0

    @property
    def given_digest(self) -> int:
        return self.source_digest or self.digest

    @property
    def chunk_count(self) -> int:
        return -(-self.size // self.chunk_bytes) if self.chunk_bytes else 0

    def without_chunks(self, codec: int) -> "TensorRecord":
        """For the same values."""
        return TensorRecord(codec, (), 0, 0, 0, *self[5:])


def pack_table(
    head: dict[str, Any],
    records: Sequence[TensorRecord],
    chunks: Sequence[Ref],
    measured: Sequence[Moments] = (),
) -> bytes:
    numbers: dict[Ref, int] = {}
    packed = []
    for record in records:
        bases = [0, 0, 0, 0]
        for i, (table, slot) in enumerate(record.bases):
            bases[2 * i : 2 * i + 2] = numbers.setdefault(table, len(numbers)), slot
        packed.append(
            _RECORD.pack(record.codec, len(record.bases), record.depth, *bases, *record[3:])
        )
    text = checked.dump({**head, "bases": list(numbers)})
    counts = _COUNTS.pack(len(text), len(records), len(chunks))
    parts = [counts, text, *packed, *(_CHUNK.pack(*chunk) for chunk in chunks)]
    parts.append(np.array(measured, "<f8").T.tobytes())  # a figure at a time compresses best
    return pages.encode(Kind.TABLE, b"".join(parts))


class Table:
    def __init__(self, source: Source, where: Ref) -> None:
        self.ref = where
        self._source = source
        self._data = pages.read(source, where, Kind.TABLE)
        with checked.parsing(source, "table", where.offset):
            length, self.record_count, self._chunk_count = _COUNTS.unpack_from(self._data)
            self._records_at = _COUNTS.size + length
            self._chunks_at = self._records_at + self.record_count * _RECORD.size
            if len(self._data) < self._chunks_at + self._chunk_count * _CHUNK.size:
                raise ValueError("it is shorter than its counts say")
            self.head = checked.fields(json.loads(self._data[_COUNTS.size : self._records_at]))
            self.schema_ref = pages.ref(self.head["schema"], where.offset)
            self.since_keyframe = checked.natural(self.head["since_keyframe"])
            self.metadata = checked.json_value(checked.expect(self.head.get("metadata", {}), dict))
            self._bases = [pages.ref(base, where.offset) for base in self.head["bases"]]
        listed = self._data[self._chunks_at : self._chunks_at + self._chunk_count * _CHUNK.size]
        self.chunks = Chunks(source.name, listed, where.offset)
        self._places: list[Place | None] = [None] * self.record_count

    def digests(self) -> tuple[np.ndarray, np.ndarray]:
        """Each slot's: of its values as decoded, and as they were given."""
        both = np.frombuffer(self._data, _DIGESTS, self.record_count, self._records_at)
        return both["own"], np.where(both["source"], both["source"], both["own"])

    def moments(self) -> np.ndarray | None:
        """A row a slot, if the writer measured them."""
        if "measured" not in self.head:
            return None
        start, width = self._chunks_at + self._chunk_count * _CHUNK.size, len(Moments._fields)
        with checked.parsing(self._source, "table", self.ref.offset):
            checked.natural(self.head["measured"])
            flat = np.frombuffer(self._data, "<f8", width * self.record_count, start)
        return flat.reshape(width, self.record_count).T

    def place(self, slot: int) -> "Place":
        try:
            place = self._places[slot]
            if place is None:
                place = self._places[slot] = self._unpack(slot)
        except (ValueError, IndexError):
            with checked.parsing(self._source, "table", self.ref.offset):
                raise
        return place

    def _unpack(self, slot: int) -> "Place":
        values = _RECORD.unpack_from(self._data, self._records_at + slot * _RECORD.size)
        codec, count, depth, table_1, slot_1, table_2, slot_2 = values[:7]
        chunk_bytes, first, size = values[7:10]
        if codec not in CODECS:
            raise FormatError(f"it uses codec {codec}, which needs a newer trajstore. Upgrade it.")
        bases: tuple[tuple[Ref, int], ...] = ()
        keys: tuple[Key, ...] = ()
        if count:
            last = self._bases[table_1]
            bases, keys = ((last, slot_1),), ((last.offset, slot_1),)
        if count > 1:
            before = self._bases[table_2]
            bases, keys = (*bases, (before, slot_2)), (*keys, (before.offset, slot_2))
        if count > 2 or (codec == SAME and count != 1):
            raise ValueError(f"a record of codec {codec} with {count} bases")
        if codec > SAME and (
            not 0 < chunk_bytes <= limits.CHUNK_BYTES
            or chunk_bytes % 16
            or size > (self._chunk_count - first) * chunk_bytes
            or size > limits.EXPANSION * self.ref.offset
        ):
            raise ValueError(f"{size} bytes in chunks of {chunk_bytes}")
        record = TensorRecord(codec, bases, depth, *values[7:])
        return Place(self.ref, slot, (self.ref.offset, slot), keys, record, self.chunks)


class Chunks:
    """A table's list of chunks."""

    def __init__(self, name: str, data: bytes, before: int) -> None:
        self._name, self._data, self._before = name, data, before

    def __getitem__(self, number: int) -> Ref:
        offset, length, digest = _CHUNK.unpack_from(self._data, number * _CHUNK.size)
        if offset + length > self._before or length > 2 * limits.CHUNK_BYTES:
            raise Fault(self._name, f"a chunk of the table at byte {self._before} strays")
        return Ref(offset, length, digest)

    def stretch(self, first: int, count: int) -> tuple[int, int, bytes] | None:
        """The offset and length of chunks that follow each other, and their part of the list."""
        listed = self._data[first * _CHUNK.size : (first + count) * _CHUNK.size]
        if not listed:
            return None
        start = _CHUNK.unpack_from(listed)[0]
        offset, length, _ = _CHUNK.unpack_from(listed, len(listed) - _CHUNK.size)
        if start < offset + length <= min(self._before, start + 2 * count * CHUNK_BYTES):
            return start, offset + length - start, listed
        return None


class Place(NamedTuple):
    """One record of one table."""

    table: Ref
    slot: int
    key: Key
    base_keys: tuple[Key, ...]
    record: TensorRecord
    chunks: Chunks

    @property
    def address(self) -> tuple[Ref, int]:
        return self.table, self.slot

    def chunk(self, number: int) -> Ref:
        return self.chunks[self.record.first_chunk + number]


def _read_schema(source: Source, where: Ref) -> tuple[Schema, int]:
    with pages.json_page(source, where, Kind.SCHEMA) as page:
        schema = frame_json.parse_schema(page)
        return schema, sum(spec.nbytes for spec in schema.tensors if spec.alias_of is None)


class Tables:
    """The tables and schemas of one archive; the recently used stay parsed."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._table = functools.lru_cache(maxsize=256)(functools.partial(Table, source))
        self._schema = functools.lru_cache(maxsize=16)(functools.partial(_read_schema, source))

    def table(self, where: Ref) -> Table:
        try:
            return self._table(where)
        except Fault as fault:
            fault.place = (where.offset, None)
            raise

    def schema(self, table: Table) -> Schema:
        schema, total = self._schema(table.schema_ref)
        if len(schema.tensors) != table.record_count or total > limits.EXPANSION * table.ref.offset:
            raise Fault(
                self.source.name, f"the table at byte {table.ref.offset} cannot hold its schema"
            )
        return schema

    def bases(self, place: Place) -> list[Place]:
        return [self.table(where).place(slot) for where, slot in place.record.bases]

    def origin(self, place: Place) -> Place:
        """The record that holds the bytes: itself, unless it only says "same as that one"."""
        return self.bases(place)[0] if place.record.codec == SAME else place
