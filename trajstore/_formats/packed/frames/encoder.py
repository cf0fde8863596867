"""A snapshot into records: a reference if a tensor is unchanged, else a delta, else alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, moments, threads
from trajstore._base.types import UNTRAINED, WEIGHT, Snapshot, TensorSpec, checksum
from trajstore._codec.reference import bounded, lossless
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.decoder import Decoder, Request
from trajstore._formats.packed.frames.tables import Table, Tables, TensorRecord
from trajstore._formats.packed.log.appender import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore.errors import DamageError

CHUNK_BYTES = 512 << 10
# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 384


def lineage(spec: TensorSpec) -> tuple[str, str]:
    return spec.role, spec.name


@dataclass
class _Tensor:
    spec: TensorSpec
    record: TensorRecord
    data: np.ndarray | None = None  # None if there is nothing to store
    bases: list[np.ndarray] = field(default_factory=list)
    allowed: float = 0.0
    before: np.ndarray | None = None  # its bytes in the frame before, to measure the update
    measured: moments.Moments = field(default_factory=moments.Moments)

    @property
    def is_measured(self) -> bool:
        return self.spec.role == WEIGHT and dtypes.is_number(self.spec.dtype)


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

    def prepare(
        self,
        snapshot: Snapshot,
        tolerance: float | None = None,
        inherited: Sequence[float] = (),
        compress: bool = True,
    ) -> None:
        """Choose each tensor's record."""
        self._schema, self._compress = snapshot.schema, compress
        for slot, spec in enumerate(snapshot.schema.tensors):
            tensor = _Tensor(spec, TensorRecord(tables.ALIAS))
            if spec.alias_of is None:
                bound = inherited[slot] if inherited else 0.0
                tensor = self._choose(spec, snapshot.arrays[slot], tolerance, bound)
            self._tensors.append(tensor)

    @property
    def records(self) -> list[TensorRecord]:
        """Each slot's, once written. An alias has the digests of the slot that it is tied to."""
        records = [tensor.record for tensor in self._tensors]
        for slot, spec in enumerate(self._schema.tensors):
            if spec.alias_of is not None:
                records[slot] = _like(tables.ALIAS, records[spec.alias_of])._replace(size=0)
        return records

    @property
    def is_inexact(self) -> bool:
        return any(tensor.record.bound for tensor in self._tensors)

    def _choose(
        self, spec: TensorSpec, array: np.ndarray, tolerance: float | None, inherited: float
    ) -> _Tensor:
        data = dtypes.to_bytes(array, spec.dtype)
        allowed = 0.0
        # The elements of a statistic or a table can differ by orders of magnitude.
        if tolerance and spec.role == WEIGHT and not UNTRAINED.search(spec.name):
            allowed = bounded.allowed_error(array, spec.dtype, tolerance)
        codec = tables.RAW if data.size <= _RAW_BYTES or not self._compress else tables.LOSSLESS
        record = TensorRecord(
            tables.BOUNDED if allowed else codec,
            chunk_bytes=CHUNK_BYTES,
            size=data.size,
            digest=checksum(data),
            bound=inherited + allowed,
        )
        tensor = _Tensor(spec, record, data, allowed=allowed)
        try:
            return self._choose_bases(tensor)
        except DamageError:
            return tensor  # old damage must not spread to new frames

    def _choose_bases(self, tensor: _Tensor) -> _Tensor:
        spec, record = tensor.spec, tensor.record
        old_spec, slot = self._old.get(lineage(spec), (None, 0))
        if not (self._previous and old_spec):
            return tensor
        old = self._tables.origin(self._previous.place(slot))
        if (old_spec.dtype, old_spec.shape, old.record.size) != (
            spec.dtype,
            spec.shape,
            record.size,
        ):
            return tensor
        request = Request(lineage(spec), old, spec.dtype)
        if old.record.given_digest == record.digest and old.record.bound <= record.bound:
            self._decoder.read([request])  # at hand, except once after opening: is it still sound?
            same = _like(tables.SAME, old.record)._replace(bases=(old.address,))
            if not tensor.allowed:
                same = same._replace(bound=record.bound)
            return _Tensor(spec, same)
        if (
            record.codec == tables.RAW
            or self._since_keyframe == 0
            or old.record.depth + 1 >= self._interval
            or old.record.chunk_bytes != CHUNK_BYTES
        ):
            if tensor.is_measured:
                (tensor.before,) = self._decoder.read([request])
            return tensor
        bases = (old.address, *old.record.bases[:1])
        delta = record._replace(bases=bases, depth=old.record.depth + 1)
        values = self._decoder.value_and_base(request)
        return replace(tensor, record=delta, bases=values, before=values[0])

    def write(self, commit: Commit, head: dict[str, Any]) -> Ref:
        for tensor in self._tensors:
            # The decoded values take the given ones' place, to be the next frame's base.
            if tensor.allowed and tensor.data is not None and not tensor.data.flags.writeable:
                tensor.data = tensor.data.copy()
        tasks = [
            (tensor, start)
            for tensor in self._tensors
            for start in range(0, 0 if tensor.data is None else tensor.data.size, CHUNK_BYTES)
        ]
        sizes = [min(CHUNK_BYTES, tensor.record.size - start) for tensor, start in tasks]
        coded = threads.ordered_map(_encode_chunk, tasks, sizes)
        chunks: list[Ref] = []
        for tensor in self._tensors:
            if tensor.data is None:
                continue
            record, used, pieces = tensor.record._replace(first_chunk=len(chunks)), 0, []
            for _ in range(record.chunk_count):
                chunk, digest, bases, measured = next(coded)
                pieces += measured
                chunks.append(commit.add(chunk, digest))
                used = max(used, bases)
            if tensor.allowed:
                record = record._replace(digest=checksum(tensor.data), source_digest=record.digest)
            depth = record.depth if used else 0
            tensor.record = record._replace(bases=record.bases[:used], depth=depth)
            tensor.bases, tensor.before = [], None
            if pieces:
                tensor.measured = moments.merge(pieces)
        if self._previous and self._schema == self._old_schema:
            schema = self._previous.schema_ref
        else:
            schema = commit.shared_page(Kind.SCHEMA, tables.schema_json(self._schema))
        head = {**head, "schema": schema, "since_keyframe": self._since_keyframe}
        head["measured"] = self._previous.ref.offset if self._previous else 0
        holders = (
            tensor if tensor.spec.alias_of is None else self._tensors[tensor.spec.alias_of]
            for tensor in self._tensors
        )
        rows = [tensor.measured for tensor in holders]
        return commit.add(tables.pack_table(head, self.records, chunks, rows))

    def committed(self, where: Ref) -> None:
        table = self._tables.table(where)
        for slot, tensor in enumerate(self._tensors):
            if tensor.data is not None and tensor.record.codec != tables.RAW:
                self._decoder.remember(lineage(tensor.spec), table.place(slot), tensor.data)
        if self._schema != self._old_schema:
            self._decoder.keep_only({lineage(spec) for spec in self._schema.tensors})


def _like(codec: int, other: TensorRecord) -> TensorRecord:
    """A record without chunks, for the same values as another."""
    return TensorRecord(
        codec,
        size=other.size,
        digest=other.digest,
        source_digest=other.source_digest,
        bound=other.bound,
    )


def _encode_chunk(task: tuple[_Tensor, int]) -> tuple[bytes, int, int, list[moments.Piece]]:
    tensor, start = task
    assert tensor.data is not None
    data, *bases = (whole[start : start + CHUNK_BYTES] for whole in (tensor.data, *tensor.bases))
    if tensor.record.codec == tables.RAW:
        chunk, used = data.tobytes(), 0
    elif tensor.allowed:
        chunk, used = bounded.encode(data, tensor.spec.dtype, bases, tensor.allowed)
    else:
        chunk, used = lossless.encode(data, tensor.spec.dtype, bases)
    if not used:
        # Padding lets a reader refuse any size that the file is too small to hold.
        chunk = chunk.ljust(-(-data.size // limits.EXPANSION), b"\0")
    measured = []
    if tensor.is_measured:  # only now: under a tolerance, `data` has become what a reader gets
        dtype, old = dtypes.resolve(tensor.spec.dtype), tensor.before
        before = None if old is None else old[start : start + CHUNK_BYTES].view(dtype)
        measured = moments.pieces(data.view(dtype), before)
    return chunk, checksum(chunk), used, measured
