"""Deciding how each tensor of a new frame is stored: as a reference, a difference, or whole."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trajstore._base import dtypes, memory_use, on_disk
from trajstore._base.types import NewFrame
from trajstore._formats.codec.kinds import CHUNK_BYTES, RAW
from trajstore._formats.packed.frames import bases, keyframes
from trajstore._formats.packed.frames.base_tables import BaseTable
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.equal_tensors import EqualTensors
from trajstore._formats.packed.frames.outline import Outline
from trajstore._formats.packed.frames.plans import Request
from trajstore._formats.packed.frames.tables import SAME, Table, Tables, given_digests
from trajstore._formats.packed.log.pages import Ref
from trajstore.errors import BaseModelError, DamageError

_Record = tuple[Ref, int]  # a table, and a slot in it


@dataclass(frozen=True)
class Earlier:
    """All that is stored already, and that a new frame may stand on."""

    previous: Ref | None = None  # the table of the frame before
    is_own: bool = False  # this writer wrote that, and so has checked all that it stands on
    has_same_tolerance: bool = False  # and wrote it with this frame's
    base: BaseTable | None = None
    equal: EqualTensors | None = None


class Coding(NamedTuple):
    """How to code a tensor that has changed."""

    at: int  # its position in the outline
    codec: int
    allowed: float
    before: _Record | None  # what its update is measured from
    base: _Record | None
    base_count: int


class Chooser:
    def __init__(
        self, known: Tables, decoder: Decoder, earlier: Earlier, frame: NewFrame, outline: Outline
    ) -> None:
        self._tables, self._decoder, self._outline = known, decoder, outline
        self._earlier, self._frame = earlier, frame
        self.previous: Table | None = None
        self.schema_page: Ref | None = None  # if the frame before has the same schema
        old_slots = np.array(outline.slots, int)
        with contextlib.suppress(DamageError):  # then the history goes on with a keyframe
            table = known.table(earlier.previous) if earlier.previous else None
            if table and not (frame.is_self_contained and table.base_models):
                is_known = (table.schema_ref, table.record_count) == outline.page
                if is_known or (old := known.schema(table)) == outline.schema:
                    self.schema_page = table.schema_ref
                else:
                    old_slots = bases.matching_slots(old.tensors, outline.specs)
                self.previous = table
        self.since_keyframe = keyframes.next_distance(self.previous, frame.keyframe_interval)
        self.past = bases.find_past(known, self.previous, old_slots)
        self.most_depth = keyframes.most_depth(self.since_keyframe, frame.keyframe_interval)
        self._leans_on_base = bool(earlier.base and not earlier.base.choice.only_frozen)

    def record_of(self, at: int) -> _Record:
        table, slot = self.past.places[at].tolist()
        return self.past.tables[table], slot

    def is_unchanged(self, at: int, digest: int) -> bool:
        """Tell by a digest alone whether a tensor is stored. If so, that becomes its past."""
        old, size = self.past.records[at : at + 1], self._outline.sizes[at]
        if old["codec"][0] > SAME and old["size"][0] == size and given_digests(old)[0] == digest:
            is_near = self._earlier.has_same_tolerance and not self._frame.inherited_bounds
            if (old["digest"][0] == digest or is_near) and self._is_sound(at):
                return True
        return self._find_elsewhere(at, digest, 0.0)

    def choose(
        self, some: np.ndarray, new: np.ndarray, allowed: np.ndarray, may_have_two: np.ndarray
    ) -> tuple[np.ndarray, list[Coding]]:
        """Return a mask of the tensors that are stored already, and how to code the rest."""
        old, earlier = self.past.records[some], self._earlier
        found, same, delta = bases.choose_bases(
            new, allowed, old, self.most_depth, self._leans_on_base
        )
        if not earlier.is_own:
            for i in np.flatnonzero(same).tolist():
                same[i] = found[i] = self._is_sound(int(some[i]))
        if earlier.base or earlier.equal:
            for i in np.flatnonzero(~same).tolist():
                same[i] = self._find_elsewhere(int(some[i]), int(new["digest"][i]), allowed[i])
        counts = delta.astype(int) + (delta & (old["base_count"] > 0) & may_have_two)
        columns = some, new["codec"], allowed, found, counts, *self.past.places[some].T
        codings = []
        for at, codec, error, has_past, count, table, slot in zip(
            *(column[~same].tolist() for column in columns), strict=True
        ):
            past = (self.past.tables[table], slot) if has_past else None
            before = past if self._outline.is_measured[at] else None
            base = past if count else None
            if self._leans_on_base and not count and codec != RAW and self._start_from_base(at):
                base, count = self.record_of(at), 1
            codings.append(Coding(at, codec, error, before, base, count))
        return same, codings

    def _start_from_base(self, at: int) -> bool:
        base, spec = self._earlier.base, self._outline.specs[at]
        if not base or not self._outline.is_measured[at] or spec.name not in base.starts:
            return False
        bases.stand_on(self.past, at, base.table, base.starts[spec.name])
        return True

    def _find_elsewhere(self, at: int, digest: int, allowed: float) -> bool:
        """Look for a tensor's values in the base model and in other groups."""
        base, equal, spec = self._earlier.base, self._earlier.equal, self._outline.specs[at]
        if base and self._outline.is_measured[at]:
            unnamed = base.by_digest.get(digest) if spec.name in base.unnamed else None
            slot = base.starts.get(spec.name, unnamed)
            if slot is not None and base.table.place(slot).record.digest == digest:
                bases.stand_on(self.past, at, base.table, slot)
                return True
        if equal and (found := equal.take(digest, spec.dtype, allowed)):
            table, slot = found
            # A run must not come to need a base model only because another group has one.
            is_at_hand = {*table.base_models} <= {base and base.table.ref} and not table.base_name
            if is_at_hand and self.can_be_read(at, (table.ref, slot)):
                bases.stand_on(self.past, at, table, slot)
                return True
        return False

    def _is_sound(self, at: int) -> bool:
        """Whether a tensor's past can still be read. Old damage must not spread to new frames."""
        record, base = self.record_of(at), self._earlier.base
        is_checked = self._earlier.is_own or (base and record[0] == base.table.ref)
        return bool(is_checked) or self.can_be_read(at, record)

    def can_be_read(self, at: int, record: _Record) -> bool:
        if self.at_hand(at, record):
            return True
        size = int(self._outline.sizes[at])
        ranges = on_disk.spans(size, 1, memory_use.BATCH_BYTES // 4)
        is_cut = len(ranges) > 1 and self._outline.dtypes[at] not in dtypes.VARIABLE
        spans: list[range | None] = [range(*one) for one in ranges] if is_cut else [None]
        return all(self.read(at, record, 1, span) for span in spans)

    def at_hand(self, at: int, record: _Record) -> Sequence[np.ndarray]:
        return self._decoder.at_hand(self._outline.lineages[at], record[0].offset, record[1])

    def read(
        self, at: int, record: _Record, count: int, span: range | None = None
    ) -> Sequence[np.ndarray]:
        """Return a record's bytes and, if `count` is 2, its newest base's; none if they are lost.

        `span` may name a range of whole chunks, in bytes.
        """
        name, (where, slot) = self._outline.lineages[at], record
        if len(values := self._decoder.at_hand(name, where.offset, slot)[:count]) == count:
            return values if span is None else [one[span.start : span.stop] for one in values]
        try:
            place = self._tables.table(where).place(slot)
            if span is not None and place.record.chunk_bytes != CHUNK_BYTES:
                return ()
            chunks = span and range(span.start // CHUNK_BYTES, -(-span.stop // CHUNK_BYTES))
            request = Request(name, place, self._outline.dtypes[at], chunks)
            return self._decoder.value_and_base(request)[:count]
        except (DamageError, BaseModelError):
            return ()
