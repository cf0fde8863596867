"""Encoding a snapshot into a commit: its chunks, its schema and its table.

The records are worked out as arrays, since a frame can have 100,000 of them.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xxhash

from trajstore._base import dtypes, moments, on_disk
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.types import NewFrame, weights_digest_of
from trajstore._formats import frame_json
from trajstore._formats.codec import survey
from trajstore._formats.codec.encoding import CODED, Tensor, encode_frame
from trajstore._formats.codec.kinds import CHUNK_BYTES, MODELLED, RAW, SPARSE
from trajstore._formats.packed.frames import bases, keyframes, memory_plans, tables
from trajstore._formats.packed.frames.choices import Chooser, Coding, Earlier
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.frames.reader import StoredDelta
from trajstore._formats.packed.frames.recent import Entry
from trajstore._formats.packed.frames.tables import ALIAS, BASE_MODELS, CHUNK, RECORD, SAME, Tables
from trajstore._formats.packed.log.commit_writer import Commit
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore.errors import DamageError

# Coding less than this saves fewer bytes than the time it takes is worth.
_RAW_BYTES = 128
# More would make objects that live long enough to set off full garbage collections.
_BATCH_TENSORS = 1024


class FrameEncoder:
    """Writes one frame, as a delta of what is `earlier`."""

    def __init__(
        self, known: Tables, decoder: Decoder, earlier: Earlier, frame: NewFrame, outline: Outline
    ) -> None:
        self._tables, self._decoder, self._outline, self._frame = known, decoder, outline, frame
        self._chooser = Chooser(known, decoder, earlier, frame, outline)
        self._past, self._schema_page = self._chooser.past, self._chooser.schema_page
        self._is_own = earlier.is_own
        self._may_copy = earlier.is_own and bool(self._chooser.since_keyframe)
        self._values = list(map(frame.snapshot.values.__getitem__, outline.slots))
        self._records = np.zeros(len(outline.slots), RECORD)
        self._measured = np.empty((len(outline.slots), len(moments.Moments._fields)), "<f8")
        self._measured[:] = moments.Moments()
        self._chunks, self._chunk_count = [np.zeros(0, CHUNK)], 0
        self._tolerances = outline.is_trained * (frame.tolerance or 0.0)
        if frame.scales:
            self._tolerances = self._tolerances * np.array(frame.scales)[outline.slots]
        self._to_hold: list[tuple[int, np.ndarray, np.ndarray | None]] = []  # with its base
        self._sparse = keyframes.SparseChunks()

    @property
    def has_error(self) -> bool:
        return bool(self._records["bound"].any())

    def digests(self) -> tuple[int, int]:
        """Return two digests of the written weights: as they are read, and as they were given."""
        records = self._records[self._outline.weights]
        decoded, given = records["digest"], tables.given_digests(records)
        first = weights_digest_of(decoded)
        return first, weights_digest_of(given) if (decoded != given).any() else first

    def write_values(self, commit: Commit) -> None:
        """Encode the tensors and write their chunks; a few at a time if the frame is large."""
        sizes, left = self._outline.sizes.copy(), np.ones(len(self._values), bool)
        is_unread = ~left
        for at, values in enumerate(self._values if self._frame.snapshot.is_lazy else ()):
            if isinstance(values, OnDisk):
                is_unread[at], is_frozen = True, values.is_live and values.digest is not None
                left[at] = not self._write_without_reading(commit, at, values)
                sizes[at] *= left[at] and not is_frozen
        held_now = self._decoder.recent.size
        self._plan = plan = memory_plans.plan(self._frame, sizes, is_unread, held_now)
        todo = np.flatnonzero(left)
        if plan.batch_bytes is None:
            for start in range(0, len(todo), _BATCH_TENSORS):
                self._write_batch(commit, todo[start : start + _BATCH_TENSORS])
            return
        self._forget(np.flatnonzero(~plan.last).tolist())
        for batch in on_disk.batches(self._outline.sizes[todo].tolist(), plan.batch_bytes):
            some = todo[batch.start : batch.stop]
            is_large = len(some) == 1 and self._outline.sizes[some[0]] > plan.batch_bytes
            if is_large and self._outline.dtypes[some[0]] not in dtypes.VARIABLE:
                self._write_in_pieces(commit, int(some[0]), plan.batch_bytes)
            else:
                self._write_batch(commit, some)

    def _forget(self, some: Iterable[int]) -> None:
        self._decoder.recent.forget(map(self._outline.lineages.__getitem__, some))

    def _write_without_reading(self, commit: Commit, at: int, values: OnDisk) -> bool:
        """Store a tensor by its digest, or by another archive's chunks. Return whether it could."""
        if values.digest is None or self._outline.dtypes[at] in dtypes.VARIABLE:
            return False
        some, found = np.array([at]), (np.array([values.digest], "u8"), np.zeros(1, int))
        new = self._new_records(some, survey.Survey(*found, np.zeros(1)), [values.nbytes])
        if self._chooser.is_unchanged(at, values.digest):
            self._note(some, new, np.ones(1, bool), np.zeros(1))
            if self._past.records["digest"][at] != values.digest:
                self._records["bound"][at] = self._past.records["bound"][at]
            return True
        if not (values.stored and self._may_copy) or self._tolerances[at]:
            return False
        reader, slot = values.stored
        if (delta := reader.as_delta(slot)) is None or not self._has_bases_of(at, delta):
            return False
        new["codec"], new["base_count"] = delta.record.codec, len(delta.bases)
        new["depth"], new["first_chunk"] = self._past.records["depth"][at] + 1, self._chunk_count
        self._records[some], self._measured[at] = new, delta.moments
        self._list_chunks(
            np.array(
                [self._copy_chunk(commit, delta, *one) for one in enumerate(delta.chunks)], CHUNK
            )
        )
        self._forget([at])
        return True

    def _copy_chunk(self, commit: Commit, delta: StoredDelta, number: int, chunk: bytes) -> Any:
        if delta.record.codec == MODELLED and chunk[0] == SPARSE:
            self._sparse.add(min(CHUNK_BYTES, delta.record.size - number * CHUNK_BYTES), len(chunk))
        return tuple(commit.add(chunk))

    def _has_bases_of(self, at: int, delta: StoredDelta) -> bool:
        old = self._past.records[at]
        if old["codec"] <= SAME or old["depth"] >= self._chooser.most_depth - 1:
            return False
        where, slot = self._chooser.record_of(at)
        place = self._tables.table(where).place(slot)
        ours = [one.record for one in (place, *self._tables.bases(place)[:1])]
        sizes = {one.chunk_bytes for one in (*ours, delta.record)}
        digests = [[one.digest for one in side] for side in (ours, delta.bases)]
        return sizes == {CHUNK_BYTES} and digests[0][: len(delta.bases)] == digests[1]

    def _new_records(self, some: np.ndarray, found: survey.Survey, sizes: list[int]) -> np.ndarray:
        """Make the records of surveyed tensors, as if no frame came before."""
        frame, records = self._frame, np.zeros(len(some), RECORD)
        records["digest"], records["size"] = found.digests, sizes
        records["chunk_bytes"], records["bound"] = CHUNK_BYTES, found.allowed
        is_plain = (records["size"] <= _RAW_BYTES) | (not frame.compress)
        records["codec"] = np.where(is_plain & (found.allowed == 0), RAW, found.codecs)
        if frame.inherited_bounds:
            records["bound"] += [frame.inherited_bounds[self._outline.slots[at]] for at in some]
        return records

    def _choose(self, some: np.ndarray, found: survey.Survey, sizes: list[int]) -> list[Coding]:
        new, two = self._new_records(some, found, sizes), self._plan.may_have_two[some]
        same, codings = self._chooser.choose(some, new, found.allowed, two)
        self._note(some, new, same, found.allowed)
        return codings

    def _note(
        self, some: np.ndarray, new: np.ndarray, same: np.ndarray, allowed: np.ndarray
    ) -> None:
        """Take these records, and make references of those that are the `same` as their past."""
        if same.any():
            old = self._past.records[some]
            # The error that the old values were given takes the place of the allowed one.
            added = np.where(old["digest"] == new["digest"], 0, np.minimum(old["bound"], allowed))
            np.copyto(new["bound"], new["bound"] - allowed + added, where=same & (added != allowed))
            for field in ("digest", "source_digest"):
                new[field][same] = old[field][same]
            for field, value in (("codec", SAME), ("base_count", 1), ("chunk_bytes", 0)):
                new[field][same] = value
        self._records[some] = new

    def _tensor(self, coding: Coding, data: np.ndarray, span: range | None = None) -> Tensor:
        at, codec, allowed, before, base, count = coding
        past = self._chooser.read(at, base, count, span) if base else ()
        measured = past if before is base or not before else self._chooser.read(at, before, 1, span)
        if allowed and not data.flags.writeable:
            data = data.copy()  # the decoded values take their place, to be the next frame's base
        outline, offset = self._outline, span.start if span else 0
        spec, old = outline.specs[at], measured[0] if before and measured else None
        known = None
        if at in outline.chunk_moments.known:
            known = outline.chunk_moments.of(at, self._past.records["digest"][at], span)
        return Tensor(
            codec,
            spec.dtype,
            spec.shape,
            data,
            past,
            allowed,
            outline.is_measured[at],
            old,
            offset,
            known,
        )

    def _write_batch(self, commit: Commit, some: np.ndarray) -> None:
        positions, is_lazy = some.tolist(), self._frame.snapshot.is_lazy
        names = list(map(self._outline.dtypes.__getitem__, positions))
        values: Iterable[Any] = map(self._values.__getitem__, positions)
        flat = list(map(dtypes.to_bytes, map(on_disk.whole, values) if is_lazy else values, names))
        found = survey.survey(names, flat, self._tolerances[some])
        if is_lazy:
            for at, digest in zip(positions, found.digests.tolist(), strict=True):
                self._check_digest(at, digest)
        codings, data = (
            self._choose(some, found, list(map(len, flat))),
            dict(zip(positions, flat, strict=True)),
        )
        tensors = [self._tensor(one, data[one.at]) for one in codings]
        coded = np.array([one.at for one in codings], int)
        self._finish_records(coded, *self._write_chunks(commit, tensors))
        if lossy := [i for i, one in enumerate(tensors) if one.allowed]:
            self._note_decoded(coded[lossy], survey.digests([tensors[i].data for i in lossy]))
        self._hold(coded.tolist(), tensors)

    def _write_in_pieces(self, commit: Commit, at: int, piece_bytes: int) -> None:
        spec, values, some = self._outline.specs[at], self._values[at], np.array([at])
        if isinstance(values, OnDisk) and not values.elements:
            values = values.read()
        elif not isinstance(values, OnDisk):
            values = dtypes.to_bytes(values, spec.dtype).view(values.dtype)
        found = survey.survey_in_pieces(
            spec.dtype, on_disk.pieces(values, piece_bytes), float(self._tolerances[at])
        )
        self._check_digest(at, int(found.digests[0]))
        for coding in self._choose(some, found, [spec.nbytes]):
            self._code_pieces(commit, self._with_sound_base(coding), values, piece_bytes)

    def _with_sound_base(self, coding: Coding) -> Coding:
        """Check all of a base first, since a tensor's pieces must all stand on it, or none."""
        if (
            coding.base
            and not self._is_own
            and not self._chooser.can_be_read(coding.at, coding.base)
        ):
            return coding._replace(base=None, base_count=0)
        return coding

    def _code_pieces(self, commit: Commit, coding: Coding, values: Values, size: int) -> None:
        at, read, item = coding.at, on_disk.elements_of(values), values.dtype.itemsize
        given, decoded, written = xxhash.xxh3_64(), xxhash.xxh3_64(), []
        is_held = self._plan.last[at] and coding.codec != RAW and not isinstance(values, OnDisk)
        held = (
            np.empty(0, np.uint8)
            if isinstance(values, OnDisk)
            else values.reshape(-1).view(np.uint8)
        )
        if is_held and coding.allowed and not held.flags.writeable:
            held = held.copy()
        for start, stop in on_disk.spans(values.nbytes, 1, size):
            if held.size:
                data = held[start:stop]
            else:  # an element of text may straddle two pieces
                data = read(start // item, -(-stop // item)).view(np.uint8)[start % item :][
                    : stop - start
                ]
            given.update(data.data)
            tensor = self._tensor(coding, data, range(start, stop))
            if coding.base and not tensor.bases:
                name = self._outline.specs[at].name
                raise DamageError(f"the earlier values of {name!r} changed while they were read")
            written.append(self._write_chunks(commit, [tensor]))
            if coding.allowed:
                decoded.update(tensor.data.data)
            del data, tensor  # before the next are read
        some = np.array([at])
        self._check_digest(at, given.intdigest())
        self._records["digest"][at] = given.intdigest()  # of what was coded, whatever was surveyed
        self._finish_records(some, *map(np.concatenate, zip(*written, strict=True)))
        if coding.allowed:
            self._note_decoded(some, [decoded.intdigest()])
        base = self._chooser.at_hand(at, coding.base)[:1] if coding.base else ()
        self._forget([at])
        if is_held:
            self._to_hold.append((at, held, base[0] if base and self._plan.before[at] else None))

    def _check_digest(self, at: int, digest: int) -> None:
        values = self._values[at]
        if isinstance(values, OnDisk) and values.digest not in (None, digest):
            raise DamageError(f"{self._outline.specs[at].name!r} changed while it was being read")

    def _note_decoded(self, some: np.ndarray, digests: list[int]) -> None:
        self._records["source_digest"][some] = self._records["digest"][some]
        self._records["digest"][some] = digests

    def _hold(self, positions: list[int], tensors: list[Tensor]) -> None:
        """Set values aside for the next frame, and free those that they replace."""
        if self._plan.batch_bytes is not None:
            self._forget(positions)
        is_held, has_two = (mask[positions].tolist() for mask in self._plan[:2])
        self._to_hold += [
            (at, one.data, one.bases[0] if one.bases and keeps_base else None)
            for at, one, keeps, keeps_base in zip(positions, tensors, is_held, has_two, strict=True)
            if keeps and (one.codec != RAW or one.data.size <= _RAW_BYTES)
        ]

    def write_table(self, commit: Commit, head: dict[str, Any], has_base_models: bool) -> Ref:
        outline, previous = self._outline, self._chooser.previous
        if not self._schema_page:
            stored = frame_json.schema_json(outline.schema)
            self._schema_page = commit.shared_page(Kind.SCHEMA, stored)
        head = {**head, "schema": self._schema_page, "since_keyframe": self._chooser.since_keyframe}
        if (cost := self._chain_cost()) < self._chooser.since_keyframe:
            head["chain_cost"] = cost
        head["measured"] = previous.ref.offset if previous else 0
        head["bases"] = bases.name_bases(self._records, self._past)
        under = map(self._tables.table, head["bases"] if has_base_models else ())
        if base_models := sorted({one for table in under for one in table.base_models}):
            head[BASE_MODELS] = base_models
        records = self._records[outline.positions]
        if outline.tied.size:
            tied = np.zeros(outline.tied.size, RECORD)
            for field in ("digest", "source_digest", "bound"):
                tied[field] = records[field][outline.tied]
            tied["codec"] = ALIAS
            records[outline.tied] = tied
        chunks = self._chunks[1] if len(self._chunks) == 2 else np.concatenate(self._chunks)
        measured = self._measured[outline.positions]
        return commit.add(tables.pack_table(head, records, chunks, measured))

    def _chain_cost(self) -> float:
        if not (self._chooser.since_keyframe and (previous := self._chooser.previous)):
            return 0
        is_slow = self._tables.source.features.slow_requests
        return round(previous.chain_cost + self._sparse.step_cost(self._records, is_slow), 3)

    def _list_chunks(self, chunks: np.ndarray) -> None:
        self._chunks.append(chunks)
        self._chunk_count += len(chunks)

    def _write_chunks(self, commit: Commit, tensors: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """Write the chunks. Return the codec's report on each, and the table's list of them."""
        batches, offsets = [np.zeros(0, CODED)], [np.zeros(0, "u8")]
        for data, coded in encode_frame(tensors):
            batches.append(coded)
            offsets.append(coded["length"].cumsum() - coded["length"] + commit.place(data))
        coded = np.frombuffer(b"".join([one.tobytes() for one in batches]), CODED)
        chunks = np.empty(len(coded), CHUNK)
        chunks["offset"] = np.concatenate(offsets)
        chunks["length"], chunks["checksum"] = coded["length"], coded["checksum"]
        return coded, chunks

    def _finish_records(self, positions: np.ndarray, coded: np.ndarray, chunks: np.ndarray) -> None:
        records, measured = self._records, self._measured
        starts = np.ones(len(coded) + 1, bool)
        starts[1:-1] = coded["tensor"][1:] != coded["tensor"][:-1]
        edges = starts.nonzero()[0]
        firsts, counts = edges[:-1], edges[1:] - edges[:-1]
        owners = positions[coded["tensor"][firsts]]
        records["first_chunk"][owners] = firsts + self._chunk_count
        self._list_chunks(chunks)
        records["base_count"][owners] = np.maximum.reduceat(coded["bases_used"], firsts)
        deltas = positions[records["base_count"][positions] > 0]
        records["depth"][deltas] = self._past.records["depth"][deltas] + 1
        measured[owners] = coded["moments"][firsts]
        if (is_sparse := coded["sparse_bytes"] > 0).any():
            self._sparse.add(
                int(coded["sparse_bytes"].sum()), int(coded["length"][is_sparse].sum())
            )
            self._outline.chunk_moments.keep(owners, records[owners], coded, edges)
        is_cut = (counts > 1) & self._outline.measured_mask[owners]
        if is_cut.any():
            own, lengths = coded[np.repeat(is_cut, counts)], counts[is_cut]
            merged = moments.merge_rows(own["count"], own["moments"], lengths.cumsum() - lengths)
            measured[owners[is_cut]] = merged

    def committed(self, where: Ref) -> None:
        outline, counts = self._outline, self._records["base_count"].tolist()
        offsets = [table.offset for table in self._past.tables]
        numbers, slots = self._past.places.T.tolist()
        outline.page, entries = (self._schema_page, len(outline.positions)), dict[Hashable, Entry]()
        for at, data, base in self._to_hold:
            data.setflags(write=False)
            entry: Entry = None, where.offset, outline.slots[at], data
            if counts[at] and base is not None:
                entry += offsets[numbers[at]], slots[at], base
            entries[outline.lineages[at]] = entry
        self._decoder.recent.were_written(entries)
        if not self._chooser.schema_page:
            self._decoder.recent.keep_only(set(outline.lineages))
