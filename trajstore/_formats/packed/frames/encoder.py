"""Encoding a snapshot into a commit: its chunks, its schema and its table.

The records are worked out as arrays, since a frame can have 100,000 of them.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, moments, on_disk
from trajstore._base.types import NewFrame, weights_digest
from trajstore._formats import frame_json
from trajstore._formats.codec import survey
from trajstore._formats.codec.encoding import CODED, Tensor, encode_frame
from trajstore._formats.codec.kinds import CHUNK_BYTES, RAW
from trajstore._formats.packed.frames import bases, tables
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.frames.plans import Request
from trajstore._formats.packed.frames.tables import ALIAS, CHUNK, RECORD, SAME, Table, Tables
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore.errors import DamageError

# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 128


class FrameEncoder:
    """Writes one frame, as a delta of the frame whose table is at `base`."""

    def __init__(
        self, known: Tables, decoder: Decoder, base: Ref | None, frame: NewFrame, outline: Outline
    ) -> None:
        self._tables, self._decoder, self._outline = known, decoder, outline
        self._previous: Table | None = None
        self._schema_page: Ref | None = None
        old_slots = np.array(outline.slots, int)
        with contextlib.suppress(DamageError):  # then the history goes on with a keyframe
            if base:
                table = known.table(base)
                is_known = (table.schema_ref, table.record_count) == outline.page
                if is_known or (old := known.schema(table)) == outline.schema:
                    self._schema_page = table.schema_ref
                else:
                    old_slots = bases.matching_slots(old.tensors, outline.specs)
                self._previous = table
        self._is_new_schema = not self._schema_page
        self._since_keyframe = bases.next_distance(self._previous, frame.keyframe_interval)
        self._past = bases.find_past(known, self._previous, old_slots)
        self._records = np.zeros(len(outline.slots), RECORD)
        self._measured = np.empty((len(outline.slots), len(moments.Moments._fields)), "<f8")
        self._measured[:] = moments.Moments()
        self._frame, self._chunks = frame, list[np.ndarray]()
        self._may_have_two = outline.starts >= frame.spared_bytes
        self._tensors: list[Tensor] = []  # those of the last batch that got chunks
        self._coded: list[int] = []  # and their positions

    @property
    def has_error(self) -> bool:
        return bool(self._records["bound"].any())

    def digests(self) -> tuple[int, int]:
        """Return two digests of the written weights: as they are read, and as they were given."""
        records, specs = self._records[self._outline.positions], self._outline.schema.tensors
        decoded, given = records["digest"], tables.given_digests(records)
        first = weights_digest(specs, decoded.tolist())
        return first, weights_digest(specs, given.tolist()) if (decoded != given).any() else first

    def _survey(self, some: slice) -> tuple[list[np.ndarray], np.ndarray]:
        """Fill in records as if no frame came before. Return their bytes and allowed errors."""
        frame, outline, records = self._frame, self._outline, self._records[some]
        arrays = map(frame.snapshot.arrays.__getitem__, outline.slots[some])
        data = list(map(dtypes.to_bytes, arrays, outline.dtypes[some]))
        tolerances = outline.is_trained[some] * (frame.tolerance or 0.0)
        if frame.scales:
            tolerances = tolerances * np.array(frame.scales)[outline.slots[some]]
        records["digest"], codecs, allowed = survey.survey(outline.dtypes[some], data, tolerances)
        records["size"], records["chunk_bytes"] = [one.size for one in data], CHUNK_BYTES
        is_plain = (records["size"] <= _RAW_BYTES) | (not frame.compress)
        records["codec"], records["bound"] = (
            np.where(is_plain & (allowed == 0), RAW, codecs),
            allowed,
        )
        if frame.inherited_bounds:
            records["bound"] += np.array(frame.inherited_bounds)[outline.slots[some]]
        return data, allowed

    def _prepare(self, some: slice, data: list[np.ndarray], allowed: np.ndarray) -> None:
        outline, records, old = self._outline, self._records[some], self._past.records[some]
        most_depth = self._frame.keyframe_interval if self._since_keyframe else 0
        found, same, delta = bases.choose_bases(records, allowed, old, most_depth)
        wanted = (found & (same | np.array(outline.is_measured[some], bool))) | delta
        counts = wanted.astype(int) + (delta & (old["base_count"] > 0) & self._may_have_two[some])
        columns = self._past.places[some], counts, same, delta, records["codec"], allowed
        rows = zip(*(column.tolist() for column in columns), strict=True)
        for at, ((table, slot), count, is_same, is_delta, codec, error) in enumerate(
            rows, some.start
        ):
            # An unchanged one is read too, to know that it is still sound.
            past = self._read_past(at, table, slot, count) if count else ()
            if is_same and past:
                continue
            spec, own = outline.specs[at], data[at - some.start]
            # The decoded values take the given ones' place, to be the next frame's base.
            own = own.copy() if error and not own.flags.writeable else own
            rest = (
                past if is_delta else (),
                error,
                outline.is_measured[at],
                past[0] if past else None,
            )
            self._tensors.append(Tensor(codec, spec.dtype, spec.shape, own, *rest))
            self._coded.append(at)
        same[np.array(self._coded, int) - some.start] = False
        # The error that the old values were given takes the place of the allowed one.
        added = np.where(old["digest"] == records["digest"], 0, np.minimum(old["bound"], allowed))
        np.copyto(
            records["bound"], records["bound"] - allowed + added, where=same & (added != allowed)
        )
        for field in ("digest", "source_digest"):
            records[field][same] = old[field][same]
        for field, value in (("codec", SAME), ("base_count", 1), ("chunk_bytes", 0)):
            records[field][same] = value

    def _read_past(self, at: int, table: int, slot: int, count: int) -> Sequence[np.ndarray]:
        """Return a record's values and, if `count` is 2, its newest base's; none if damaged."""
        name, where = self._outline.lineages[at], self._past.tables[table]
        if len(values := self._decoder.at_hand(name, where.offset, slot)) >= count:
            return values[:count]
        try:
            request = Request(name, self._tables.table(where).place(slot), self._outline.dtypes[at])
            if count > 1:
                return self._decoder.value_and_base(request)
            return self._decoder.read([request])
        except DamageError:
            return ()

    def write_values(self, commit: Commit) -> None:
        """Encode the tensors and write their chunks; a few at a time if the snapshot is on disk."""
        specs, is_lazy = self._outline.specs, self._frame.snapshot.is_lazy
        sizes = [one.nbytes for one in specs] if is_lazy else []
        for batch in on_disk.batches(sizes) if is_lazy else [range(len(specs))]:
            some = slice(batch.start, batch.stop)
            self._prepare(some, *self._survey(some))
            coded, chunks = self._write_chunks(commit)
            self._finish_records(coded, sum(map(len, self._chunks)))
            self._chunks.append(chunks)
            if is_lazy:
                self._tensors, self._coded = [], []
                self._decoder.keep_only(set())

    def write_table(self, commit: Commit, head: dict[str, Any]) -> Ref:
        outline, measured = self._outline, self._measured
        chunks = self._chunks[0] if len(self._chunks) == 1 else np.concatenate(self._chunks)
        if not self._schema_page:
            stored = frame_json.schema_json(outline.schema)
            self._schema_page = commit.shared_page(Kind.SCHEMA, stored)
        head = {**head, "schema": self._schema_page, "since_keyframe": self._since_keyframe}
        head["measured"] = self._previous.ref.offset if self._previous else 0
        head["bases"] = bases.name_bases(self._records, self._past)
        records = self._records[outline.positions]
        if outline.tied.size:
            tied = np.zeros(outline.tied.size, RECORD)
            for field in ("digest", "source_digest", "bound"):
                tied[field] = records[field][outline.tied]
            tied["codec"] = ALIAS
            records[outline.tied] = tied
        return commit.add(tables.pack_table(head, records, chunks, measured[outline.positions]))

    def _write_chunks(self, commit: Commit) -> tuple[np.ndarray, np.ndarray]:
        """Write the chunks. Return the codec's report on each, and the table's list of them."""
        batches, offsets = [np.zeros(0, CODED)], [np.zeros(0, "u8")]
        for data, coded in encode_frame(self._tensors):
            batches.append(coded)
            offsets.append(coded["length"].cumsum() - coded["length"] + commit.place(data))
        coded = np.frombuffer(b"".join([one.tobytes() for one in batches]), CODED)
        chunks = np.empty(len(coded), CHUNK)
        chunks["offset"] = np.concatenate(offsets)
        chunks["length"], chunks["checksum"] = coded["length"], coded["checksum"]
        return coded, chunks

    def _finish_records(self, coded: np.ndarray, earlier_chunks: int) -> None:
        records, positions = self._records, np.array(self._coded, int)
        starts = np.ones(len(coded) + 1, bool)
        starts[1:-1] = coded["tensor"][1:] != coded["tensor"][:-1]
        edges = starts.nonzero()[0]
        firsts, counts = edges[:-1], edges[1:] - edges[:-1]
        owners = positions[coded["tensor"][firsts]]
        records["first_chunk"][owners] = firsts + earlier_chunks
        records["base_count"][owners] = np.maximum.reduceat(coded["bases_used"], firsts)
        deltas = positions[records["base_count"][positions] > 0]
        records["depth"][deltas] = self._past.records["depth"][deltas] + 1
        if lossy := [i for i, one in enumerate(self._tensors) if one.allowed]:
            records["source_digest"][positions[lossy]] = records["digest"][positions[lossy]]
            records["digest"][positions[lossy]] = survey.digests(
                [self._tensors[i].data for i in lossy]
            )

        measured = self._measured
        measured[owners] = coded["moments"][firsts]
        for i in np.flatnonzero(counts > 1).tolist():
            if self._outline.is_measured[owners[i]]:
                own = coded[firsts[i] : firsts[i] + counts[i]]
                parts = map(moments.Moments._make, own["moments"].tolist())
                measured[owners[i]] = moments.merge(zip(own["count"].tolist(), parts, strict=True))

    def committed(self, where: Ref) -> None:
        outline, counts = self._outline, self._records["base_count"].tolist()
        places = self._past.places.tolist()
        outline.page = self._schema_page, len(outline.positions)
        for at, tensor in zip(self._coded, self._tensors, strict=True):
            if tensor.codec != RAW or tensor.data.size <= _RAW_BYTES:
                kept: tuple[Any, ...] = where.offset, outline.slots[at], tensor.data
                if counts[at] and self._may_have_two[at]:
                    table, slot = places[at]
                    kept += self._past.tables[table].offset, slot, tensor.bases[0]
                self._decoder.remember(outline.lineages[at], kept)
        if self._is_new_schema:
            self._decoder.keep_only(set(outline.lineages))
