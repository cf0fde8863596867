"""A snapshot into records: a reference if a tensor is unchanged, else a delta, else alone."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, threads
from trajstore._base.records import Snapshot, TensorSpec, checksum
from trajstore._codecs import lossless
from trajstore._layouts.packed import tables
from trajstore._layouts.packed.appender import Commit
from trajstore._layouts.packed.decoder import Decoder, Request
from trajstore._layouts.packed.pages import Kind, Ref
from trajstore._layouts.packed.tables import Place, Record, Table, Tables
from trajstore.errors import DamageError

CHUNK_BYTES = 512 << 10
# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 256


def lineage(spec: TensorSpec) -> tuple[str, str]:
    return spec.role, spec.name


@dataclass
class _Tensor:
    spec: TensorSpec
    record: Record
    data: np.ndarray | None = None  # None if there is nothing to store
    bases: list[np.ndarray] = field(default_factory=list)


class FrameEncoder:
    """Writes one frame into a commit."""

    def __init__(
        self, all_tables: Tables, decoder: Decoder, previous: Table | None, interval: int
    ) -> None:
        self._tables = all_tables
        self._decoder = decoder
        self._previous = previous
        self._interval = interval
        self._since_keyframe = previous.since_keyframe + 1 if previous else 0
        if self._since_keyframe >= interval:
            self._since_keyframe = 0
        self._old_schema = all_tables.schema(previous) if previous else None
        old_specs = self._old_schema.tensors if self._old_schema else ()
        self._old = {
            lineage(spec): (spec, slot if spec.alias_of is None else spec.alias_of)
            for slot, spec in enumerate(old_specs)
        }
        self._tensors: list[_Tensor] = []

    def prepare(self, snapshot: Snapshot) -> list[int]:
        """Choose each tensor's record. Returns their digests."""
        self._schema = snapshot.schema
        for spec, array in zip(snapshot.schema.tensors, snapshot.arrays, strict=True):
            self._tensors.append(self._choose(spec, array))
        return [tensor.record.digest for tensor in self._tensors]

    def _choose(self, spec: TensorSpec, array: np.ndarray) -> _Tensor:
        if spec.alias_of is not None:
            digest = self._tensors[spec.alias_of].record.digest
            return _Tensor(spec, Record(tables.ALIAS, digest=digest))
        data = dtypes.to_bytes(array, spec.dtype)
        codec = tables.RAW if data.size <= _RAW_BYTES else tables.LOSSLESS
        record = Record(codec, chunk_bytes=CHUNK_BYTES, size=data.size, digest=checksum(data))
        tensor = _Tensor(spec, record, data)
        try:
            return self._lean_on_past(tensor)
        except DamageError:
            return tensor  # old damage must not spread to new frames

    def _lean_on_past(self, tensor: _Tensor) -> _Tensor:
        spec, record = tensor.spec, tensor.record
        old_spec, slot = self._old.get(lineage(spec), (None, 0))
        if not (self._previous and old_spec):
            return tensor
        old = self._tables.origin(Place(self._previous, slot))
        if (old_spec.dtype, old_spec.shape, old.record.size) != (
            spec.dtype,
            spec.shape,
            record.size,
        ):
            return tensor
        request = Request(lineage(spec), old, spec.dtype)
        if old.record.digest == record.digest:
            self._decoder.read([request])  # at hand, except once after opening: is it still sound?
            same = Record(tables.SAME, (old.address,), size=record.size, digest=record.digest)
            return _Tensor(spec, same)
        if (
            record.codec == tables.RAW
            or self._since_keyframe == 0
            or old.record.depth + 1 >= self._interval
            or old.record.chunk_bytes != CHUNK_BYTES
        ):
            return tensor
        bases = (old.address, *old.record.bases[:1])
        delta = record._replace(bases=bases, depth=old.record.depth + 1)
        return _Tensor(spec, delta, tensor.data, self._decoder.value_and_base(request))

    def write(self, commit: Commit, head: dict[str, Any]) -> Ref:
        tasks = [
            (tensor, start)
            for tensor in self._tensors
            for start in range(0, 0 if tensor.data is None else tensor.data.size, CHUNK_BYTES)
        ]
        sizes = (min(CHUNK_BYTES, tensor.record.size - start) for tensor, start in tasks)
        coded = threads.ordered_map(_encode_chunk, tasks, sizes)
        chunks: list[Ref] = []
        for tensor in self._tensors:
            if tensor.data is None:
                continue
            record, used = tensor.record._replace(first_chunk=len(chunks)), 0
            for _ in range(record.chunk_count):
                chunk, digest, bases = next(coded)
                chunks.append(commit.add(chunk, digest))
                used = max(used, bases)
            depth = record.depth if used else 0
            tensor.record, tensor.bases = (
                record._replace(bases=record.bases[:used], depth=depth),
                [],
            )
        if self._previous and self._schema == self._old_schema:
            schema = self._previous.schema_ref
        else:
            schema = commit.shared_page(Kind.SCHEMA, tables.schema_json(self._schema))
        head = {**head, "schema": schema, "since_keyframe": self._since_keyframe}
        return commit.add(tables.pack_table(head, [t.record for t in self._tensors], chunks))

    def committed(self, where: Ref) -> None:
        table = self._tables.table(where)
        for slot, tensor in enumerate(self._tensors):
            if tensor.data is not None:
                self._decoder.remember(lineage(tensor.spec), Place(table, slot), tensor.data)
        if self._schema != self._old_schema:
            self._decoder.keep_only({lineage(spec) for spec in self._schema.tensors})


def _encode_chunk(task: tuple[_Tensor, int]) -> tuple[bytes, int, int]:
    tensor, start = task
    assert tensor.data is not None
    data, *bases = (whole[start : start + CHUNK_BYTES] for whole in (tensor.data, *tensor.bases))
    if tensor.record.codec == tables.RAW:
        chunk, used = data.tobytes(), 0
    else:
        chunk, used = lossless.encode(data, tensor.spec.dtype, bases)
    if not used:
        # Padding lets a reader refuse any size that the file is too small to hold.
        chunk = chunk.ljust(-(-data.size // limits.EXPANSION), b"\0")
    return chunk, checksum(chunk), used
