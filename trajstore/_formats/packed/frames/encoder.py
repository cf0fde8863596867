"""A snapshot into a commit: its chunks, its schema and its table."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, moments
from trajstore._base.types import UNTRAINED, WEIGHT, NewFrame, TensorSpec, checksum
from trajstore._codec.encoding import BOUNDED, CHUNK_BYTES, LOSSLESS, RAW, Tensor, encode_frame
from trajstore._codec.reference.bounded import allowed_error
from trajstore._formats import frame_json
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.bases import choose_bases
from trajstore._formats.packed.frames.decoder import Decoder, Request, lineage
from trajstore._formats.packed.frames.tables import ALIAS, SAME, Place, Table, Tables, TensorRecord
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore.errors import DamageError

# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 384


class FrameEncoder:
    """Writes one frame, on the table at `base`. `records` are final once it is written."""

    def __init__(self, known: Tables, decoder: Decoder, base: Ref | None, frame: NewFrame) -> None:
        self._tables, self._decoder, self._schema = known, decoder, frame.snapshot.schema
        self._previous: Table | None = None
        self._same_schema = False
        with contextlib.suppress(DamageError):  # then the history goes on with a keyframe
            if base:
                self._same_schema = known.schema(table := known.table(base)) == self._schema
                self._previous = table
        specs = self._schema.tensors
        self._tensors: dict[int, Tensor] = {}  # by slot: those that get chunks
        self.records = [self._alone(frame, slot) for slot in range(len(specs))]
        wanted = list(zip(specs, self.records, strict=True))
        self._since_keyframe, chosen = choose_bases(
            known, self._previous, frame.keyframe_interval, wanted
        )
        for slot, (record, old) in enumerate(chosen):
            if old:
                with contextlib.suppress(DamageError):  # then it stands alone
                    self._read_past(slot, specs[slot], record, old)
                    self.records[slot] = record

    def _alone(self, frame: NewFrame, slot: int) -> TensorRecord:
        spec, array = self._schema.tensors[slot], frame.snapshot.arrays[slot]
        if spec.alias_of is not None:
            return TensorRecord(ALIAS)
        data, allowed = dtypes.to_bytes(array, spec.dtype), 0.0
        # The elements of a statistic or a table can differ by orders of magnitude.
        if frame.tolerance and spec.role == WEIGHT and not UNTRAINED.search(spec.name):
            allowed = allowed_error(array, spec.dtype, frame.tolerance)
        exact = LOSSLESS if data.size > _RAW_BYTES and frame.compress else RAW
        measure = spec.role == WEIGHT and dtypes.is_number(spec.dtype)
        codec = BOUNDED if allowed else exact
        self._tensors[slot] = Tensor(codec, spec.dtype, data, (), allowed, measure)
        bound = allowed + (frame.inherited_bounds[slot] if frame.inherited_bounds else 0.0)
        return TensorRecord(codec, (), 0, CHUNK_BYTES, 0, data.size, checksum(data), bound=bound)

    def _read_past(self, slot: int, spec: TensorSpec, record: TensorRecord, old: Place) -> None:
        request, tensor = Request(lineage(spec), old, spec.dtype), self._tensors[slot]
        if record.codec == SAME:
            self._decoder.read([request])  # at hand, except once after opening: is it still sound?
            del self._tensors[slot]
        elif record.bases:
            values = self._decoder.value_and_base(request)
            self._tensors[slot] = tensor._replace(bases=values, before=values[0])
        elif tensor.measure:
            self._tensors[slot] = tensor._replace(before=self._decoder.read([request])[0])

    def write(self, commit: Commit, head: dict[str, Any]) -> Ref:
        chunks, measured = self._write_chunks(commit)
        for slot, spec in enumerate(self._schema.tensors):
            if spec.alias_of is not None:
                self.records[slot] = (
                    self.records[spec.alias_of].without_chunks(ALIAS)._replace(size=0)
                )
                measured[slot] = measured[spec.alias_of]
        if self._previous and self._same_schema:
            schema = self._previous.schema_ref
        else:
            schema = commit.shared_page(Kind.SCHEMA, frame_json.schema_json(self._schema))
        head = {**head, "schema": schema, "since_keyframe": self._since_keyframe}
        head["measured"] = self._previous.ref.offset if self._previous else 0
        return commit.add(tables.pack_table(head, self.records, chunks, measured))

    def _write_chunks(self, commit: Commit) -> tuple[Sequence[Ref], list[moments.Moments]]:
        for slot, tensor in self._tensors.items():
            # The decoded values take the given ones' place, to be the next frame's base.
            if tensor.allowed and not tensor.data.flags.writeable:
                self._tensors[slot] = tensor._replace(data=np.copy(tensor.data))
        coded = encode_frame([*self._tensors.values()])
        measured = [moments.Moments()] * len(self.records)
        chunks: list[Ref] = []
        for slot, tensor in self._tensors.items():
            record, used, pieces = self.records[slot]._replace(first_chunk=len(chunks)), 0, []
            for _ in range(record.chunk_count):
                chunk = next(coded)
                pieces += chunk.measured
                chunks.append(commit.add(chunk.data, chunk.checksum))
                used = max(used, chunk.bases_used)
            if tensor.allowed:
                record = record._replace(digest=checksum(tensor.data), source_digest=record.digest)
            depth = record.depth if used else 0
            self.records[slot] = record._replace(bases=record.bases[:used], depth=depth)
            if pieces:
                measured[slot] = moments.merge(pieces)
        return chunks, measured

    def committed(self, where: Ref) -> None:
        table, specs = self._tables.table(where), self._schema.tensors
        for slot, tensor in self._tensors.items():
            if tensor.codec != RAW:
                self._decoder.remember(lineage(specs[slot]), table.place(slot), tensor.data)
        if not self._same_schema:
            self._decoder.keep_only({lineage(spec) for spec in specs})
