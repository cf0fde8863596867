"""A frame's table of records, and the schema that says which tensor each record is."""

import functools
import json
import struct
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import limits
from trajstore._base.base_models import KINDS, BaseName
from trajstore._base.keys import unescape
from trajstore._base.moments import Moments
from trajstore._base.too_new import TooNewError
from trajstore._base.types import Schema
from trajstore._formats import checked, frame_json
from trajstore._formats.base_models.finding import BaseFinder
from trajstore._formats.checked import Fault
from trajstore._formats.codec.kinds import BOUNDED, CHUNK_BYTES, LOSSLESS, MODELLED, RAW
from trajstore._formats.packed.frames.recent import Budget
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source

ALIAS, SAME = 0, 1  # in place of a codec: a record without chunks
IN_BASE = 6  # likewise: its values are those of a base model
CODECS = (ALIAS, SAME, RAW, LOSSLESS, BOUNDED, MODELLED, IN_BASE)
# In a head: the base model that the table lists; the tables of those that a frame stands on.
BASE_MODEL, BASE_MODELS = "base_model", "base_models"
Key = tuple[int, int]  # a record: its table's offset, and its slot
_COUNTS = struct.Struct("<III")
_RECORD = struct.Struct("<BBHIIIIIIQQQd")
_CHUNK = struct.Struct("<QIQ")
# The same two, for a whole table at once. A base is a table's number in the head, and a slot.
RECORD = np.dtype(
    [
        ("codec", "u1"),
        ("base_count", "u1"),
        ("depth", "<u2"),
        ("bases", "<u4", (2, 2)),
        ("chunk_bytes", "<u4"),
        ("first_chunk", "<u4"),
        ("size", "<u8"),
        ("digest", "<u8"),
        ("source_digest", "<u8"),
        ("bound", "<f8"),
    ]
)
CHUNK = np.dtype([("offset", "<u8"), ("length", "<u4"), ("checksum", "<u8")])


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


def given_digests(records: np.ndarray) -> np.ndarray:
    return np.where(records["source_digest"], records["source_digest"], records["digest"])


def pack_table(
    head: dict[str, Any], records: np.ndarray, chunks: np.ndarray, measured: np.ndarray
) -> bytes:
    text = checked.dump(head)
    counts = _COUNTS.pack(len(text), len(records), len(chunks))
    figures = measured.T.tobytes()  # a figure at a time compresses best
    return pages.encode(Kind.TABLE, counts + text + records.tobytes() + chunks.tobytes() + figures)


class Table:
    def __init__(self, source: Source, where: Ref) -> None:
        self.ref = where
        self._source = source
        data = pages.read(source, where, Kind.TABLE)
        with checked.parsing(source, "table", where.offset):
            length, self.record_count, self.chunk_count = _COUNTS.unpack_from(data)
            records_at = _COUNTS.size + length
            chunks_at = records_at + self.record_count * _RECORD.size
            if len(data) < chunks_at + self.chunk_count * _CHUNK.size:
                raise ValueError("it is shorter than its counts say")
            self.head = checked.fields(json.loads(data[_COUNTS.size : records_at]))
            self.schema_ref = pages.ref(self.head["schema"], where.offset)
            self.since_keyframe = checked.natural(self.head["since_keyframe"])
            self.chain_cost = float(self.head.get("chain_cost", self.since_keyframe))
            self.metadata = checked.json_value(checked.expect(self.head.get("metadata", {}), dict))
            self.bases = [pages.ref(base, where.offset) for base in self.head["bases"]]
            self.base_models = [
                pages.ref(one, where.offset) for one in self.head.get(BASE_MODELS, ())
            ]
            self.base_name = None
            if BASE_MODEL in self.head:
                self.base_name, self.base_models = _parse_name(self.head[BASE_MODEL]), [where]
        listed = data[chunks_at : chunks_at + self.chunk_count * _CHUNK.size]
        self.chunks = Chunks(source.name, listed, where.offset)
        self._records = data[records_at:chunks_at]
        self.records = np.frombuffer(self._records, RECORD)
        self.parts = self._records, listed, self.bases
        self._rest = data[chunks_at + len(listed) :]

    def digests(self) -> tuple[np.ndarray, np.ndarray]:
        """Return two digests for each slot: of its values as decoded, and as they were given."""
        return self.records["digest"], given_digests(self.records)

    def moments(self) -> np.ndarray | None:
        """Return the tensors' statistics, a row for each slot; None if they were not measured."""
        if "measured" not in self.head:
            return None
        width = len(Moments._fields)
        with checked.parsing(self._source, "table", self.ref.offset):
            checked.natural(self.head["measured"])
            flat = np.frombuffer(self._rest, "<f8", width * self.record_count)
        return flat.reshape(width, self.record_count).T

    def place(self, slot: int) -> "RecordPlace":
        try:
            return self._unpack(slot)
        except (ValueError, IndexError, struct.error):
            with checked.parsing(self._source, "table", self.ref.offset):
                raise

    def _unpack(self, slot: int) -> "RecordPlace":
        values = _RECORD.unpack_from(self._records, slot * _RECORD.size)
        codec, count, depth, table_1, slot_1, table_2, slot_2 = values[:7]
        chunk_bytes, first, size = values[7:10]
        if codec not in CODECS:
            raise TooNewError(f"it uses codec {codec}, which needs a newer trajstore. Upgrade it.")
        bases: tuple[tuple[Ref, int], ...] = ()
        keys: tuple[Key, ...] = ()
        if count:
            last = self.bases[table_1]
            bases, keys = ((last, slot_1),), ((last.offset, slot_1),)
        if count > 1:
            before = self.bases[table_2]
            bases, keys = (*bases, (before, slot_2)), (*keys, (before.offset, slot_2))
        if count > 2 or (codec == SAME and count != 1):
            raise ValueError(f"a record of codec {codec} with {count} bases")
        if codec == IN_BASE:
            if count or not self.base_name or chunk_bytes != CHUNK_BYTES:
                raise ValueError("a tensor of a base model that is not named")
        elif codec > SAME and (
            not 0 < chunk_bytes <= limits.CHUNK_BYTES
            or chunk_bytes % 16
            or size > (self.chunk_count - first) * chunk_bytes
            or (size > limits.EXPANSION * self.ref.offset and not (count and self.base_models))
        ):
            raise ValueError(f"{size} bytes in chunks of {chunk_bytes}")
        record = TensorRecord(codec, bases, depth, *values[7:])
        return RecordPlace(self.ref, slot, (self.ref.offset, slot), keys, record, self.chunks)


def _parse_name(stored: Any) -> BaseName:
    fields = checked.fields(stored)
    if fields["kind"] not in KINDS:
        raise TooNewError("its kind of base needs a newer trajstore. Upgrade it.")
    rest = (fields.get(name) for name in ("revision", "label", "relative"))
    texts = (one if one is None else checked.expect(one, str) for one in rest)
    return BaseName(fields["kind"], checked.expect(fields["name"], str), *texts)


class Chunks:
    """A table's list of chunks."""

    def __init__(self, name: str, data: bytes, before: int) -> None:
        self._name, self._data, self._before = name, data, before

    def total_length(self) -> int:
        return int(np.frombuffer(self._data, CHUNK)["length"].sum(dtype=np.int64))

    def __getitem__(self, number: int) -> Ref:
        offset, length, digest = _CHUNK.unpack_from(self._data, number * _CHUNK.size)
        if offset + length > self._before or length > 2 * limits.CHUNK_BYTES:
            raise Fault(self._name, f"a chunk of the table at byte {self._before} strays")
        return Ref(offset, length, digest)


class RecordPlace(NamedTuple):
    """A tensor's record, with the table and the slot where it is stored."""

    table: Ref
    slot: int
    key: Key
    base_keys: tuple[Key, ...]
    record: TensorRecord
    chunks: Chunks

    def chunk(self, number: int) -> Ref:
        return self.chunks[self.record.first_chunk + number]


def _read_schema(source: Source, where: Ref) -> tuple[Schema, int]:
    with pages.json_page(source, where, Kind.SCHEMA) as page:
        schema = frame_json.parse_schema(page)
        return schema, sum(spec.nbytes for spec in schema.tensors if spec.alias_of is None)


class Tables:
    """The tables and schemas of one archive; the recently used stay parsed."""

    def __init__(self, source: Source, base_finder: BaseFinder, budget: Budget) -> None:
        self.source, self.base_finder, self.budget = source, base_finder, budget
        self.stretch: tuple[str, int] | None = None  # its name and start, if these are a stretch's
        self._table = functools.lru_cache(maxsize=256)(functools.partial(Table, source))
        self._schema = functools.lru_cache(maxsize=16)(functools.partial(_read_schema, source))

    def identity(self, offset: int) -> Hashable:
        """Return what tells the table at an offset from those in the archive's other files."""
        return (self.stretch, offset) if self.stretch and offset >= self.stretch[1] else offset

    def table(self, where: Ref) -> Table:
        try:
            return self._table(where)
        except Fault as fault:
            fault.place = (where.offset, None)
            raise

    def schema(self, table: Table) -> Schema:
        schema, total = self._schema(table.schema_ref)
        is_too_large = total > limits.EXPANSION * table.ref.offset and not table.base_models
        if len(schema.tensors) != table.record_count or is_too_large:
            raise Fault(
                self.source.name, f"the table at byte {table.ref.offset} cannot hold its schema"
            )
        return schema

    def read_in_base(self, place: RecordPlace, span: range) -> np.ndarray:
        """Read a range of the bytes that a record of codec IN_BASE stands for."""
        table = self.table(place.table)
        spec = self.schema(table).tensors[place.slot]
        if spec.nbytes != place.record.size or not table.base_name:
            raise Fault(self.source.name, f"the base's {spec.name!r} has the wrong size")
        spec = replace(spec, name=unescape(spec.key.rpartition("/")[0]))
        data = self.base_finder.read(table.base_name, spec, place.record.digest, span)
        data.flags.writeable = False
        return data

    def bases(self, place: RecordPlace) -> list[RecordPlace]:
        return [self.table(where).place(slot) for where, slot in place.record.bases]

    def origin(self, place: RecordPlace) -> RecordPlace:
        """Return the record that holds a record's bytes: itself, or its base if it is `SAME`."""
        return self.bases(place)[0] if place.record.codec == SAME else place
