"""A snapshot into a commit: its chunks, its schema and its table."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, moments
from trajstore._base.types import UNTRAINED, WEIGHT, NewFrame, TensorSpec
from trajstore._codec import survey
from trajstore._codec.encoding import Tensor, encode_frame
from trajstore._codec.kinds import CHUNK_BYTES, RAW
from trajstore._formats import frame_json
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.bases import choose_bases
from trajstore._formats.packed.frames.decoder import Decoder, lineage
from trajstore._formats.packed.frames.plans import Request
from trajstore._formats.packed.frames.tables import ALIAS, SAME, Place, Table, Tables, TensorRecord
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore.errors import DamageError

# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 384


def _tolerance(frame: NewFrame, spec: TensorSpec) -> float:
    # The elements of a statistic or a table can differ by orders of magnitude.
    if frame.tolerance and spec.role == WEIGHT and not UNTRAINED.search(spec.name):
        return frame.tolerance
    return 0.0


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
        self.records = [TensorRecord(ALIAS)] * len(specs)
        self._survey(frame)
        wanted = [
            (spec, self.records[slot], slot in self._tensors and self._tensors[slot].allowed > 0)
            for slot, spec in enumerate(specs)
        ]
        self._since_keyframe, chosen = choose_bases(
            known, self._previous, frame.keyframe_interval, wanted
        )
        for slot, (record, old) in enumerate(chosen):
            if old:
                with contextlib.suppress(DamageError):  # then it stands alone
                    self._read_past(slot, specs[slot], record, old)
                    self.records[slot] = record

    def _survey(self, frame: NewFrame) -> None:
        """Make each record as it would be with no frame before it."""
        specs, arrays = self._schema.tensors, frame.snapshot.arrays
        slots = [slot for slot, spec in enumerate(specs) if spec.alias_of is None]
        given = [
            (spec.dtype, dtypes.to_bytes(arrays[slot], spec.dtype), _tolerance(frame, spec))
            for slot in slots
            for spec in [specs[slot]]
        ]
        for slot, (dtype, data, _), found in zip(slots, given, survey.survey(given), strict=True):
            spec, (digest, codec, allowed) = specs[slot], found
            if not allowed and (data.size <= _RAW_BYTES or not frame.compress):
                codec = RAW
            measure = spec.role == WEIGHT and dtypes.is_number(dtype)
            self._tensors[slot] = Tensor(codec, dtype, spec.shape, data, (), allowed, measure)
            bound = allowed + (frame.inherited_bounds[slot] if frame.inherited_bounds else 0.0)
            self.records[slot] = TensorRecord(
                codec, (), 0, CHUNK_BYTES, 0, data.size, digest, 0, bound
            )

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
        chunks: list[Ref] = []
        first, used = [0] * len(self._tensors), [0] * len(self._tensors)
        pieces: list[list[moments.Piece]] = [[] for _ in self._tensors]
        current = None
        for data, coded in encode_frame([*self._tensors.values()]):
            offset = commit.place(data)
            for number, length, digest, bases_used, parts in coded:
                if number != current:
                    current, first[number] = number, len(chunks)
                chunks.append(Ref(offset, length, digest))
                offset += length
                pieces[number] += parts
                used[number] = max(used[number], bases_used)
        decoded = iter(survey.digests([one.data for one in self._tensors.values() if one.allowed]))
        measured = [moments.Moments()] * len(self.records)
        for number, (slot, tensor) in enumerate(self._tensors.items()):
            codec, bases, depth, chunk_bytes, _, size, given, _, bound = self.records[slot]
            digests = (next(decoded), given) if tensor.allowed else (given, 0)
            bases, depth = bases[: used[number]], depth if used[number] else 0
            self.records[slot] = TensorRecord(
                codec, bases, depth, chunk_bytes, first[number], size, *digests, bound
            )
            if pieces[number]:
                measured[slot] = moments.merge(pieces[number])
        return chunks, measured

    def committed(self, where: Ref) -> None:
        specs = self._schema.tensors
        for slot, tensor in self._tensors.items():
            if tensor.codec != RAW:
                bases = self.records[slot].bases
                base = (bases[0][0].offset, bases[0][1]) if bases else None
                self._decoder.remember(
                    lineage(specs[slot]), (where.offset, slot), base, tensor.data
                )
        if not self._same_schema:
            self._decoder.keep_only({lineage(spec) for spec in specs})
