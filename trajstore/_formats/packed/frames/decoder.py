"""Decoding records into bytes, following each one's chain of bases only as far as needed."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from trajstore._base import limits
from trajstore._base.types import Schema
from trajstore._formats.checked import Fault
from trajstore._formats.codec import native, survey
from trajstore._formats.codec.decoding import Chain, ChainLink, MalformedChunk, decode_frame
from trajstore._formats.codec.kinds import RAW
from trajstore._formats.packed.frames import in_kernel
from trajstore._formats.packed.frames.plans import DecodePlan, Request, fault_at, make_plan
from trajstore._formats.packed.frames.recent import RecentValues
from trajstore._formats.packed.frames.tables import Key, RecordPlace, Table, Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.protocol import Patched
from trajstore._storage.protocol import Readable

_WAVE_BYTES = 32 << 20


class Decoder:
    """Decodes records into bytes.

    It remembers each tensor's last two values, so reading frames in order decodes each once.
    """

    def __init__(self, all_tables: Tables) -> None:
        self._tables = all_tables
        self._source = all_tables.source
        self._is_slow = self._source.features.slow_requests
        self._fault = functools.partial(fault_at, all_tables)
        self.recent = RecentValues(all_tables.budget)
        self._layout: in_kernel.KernelSchema | None = None

    def read_in_kernel(
        self, table: Table, schema: Schema, slots: Sequence[int]
    ) -> list[np.ndarray | None]:
        """Decode tensors with the compiled kernel, giving None for each that `read` must do."""
        if (layout := self._layout_for_kernel(table, schema)) is None:
            return [None] * len(slots)
        return in_kernel.read(self._tables, table.ref, layout, slots, self.recent)

    def patch_in_kernel(
        self, table: Table, schema: Schema, tensors: list[Patched]
    ) -> list[Patched]:
        """Patch tensors with the compiled kernel, and return those that it leaves."""
        if (layout := self._layout_for_kernel(table, schema, has_memory=True)) is None:
            return tensors
        return in_kernel.patch(self._tables, table.ref, layout, tensors)

    def _layout_for_kernel(
        self, table: Table, schema: Schema, *, has_memory: bool = False
    ) -> in_kernel.KernelSchema | None:
        if not native.kernel or self._source.descriptor() is None:
            return None
        if not (layout := self._layout) or layout.schema is not schema:
            layout = self._layout = in_kernel.KernelSchema(schema)
        # Before memory is taken for more than that, a base must vouch for its size.
        return (
            layout if has_memory or layout.nbytes <= limits.EXPANSION * table.ref.offset else None
        )

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        found: dict[Key, np.ndarray] = {}
        wanted: dict[Key, Request] = {}
        for request in requests:
            key, record = request.place.key, request.place.record
            if key in found or key in wanted:  # tied tensors
                continue
            if not record.size:
                found[key] = np.frombuffer(b"", np.uint8)
            elif (known := self._known(request.lineage, request.chunks).get(key)) is not None:
                found[key] = known
            elif record.codec == RAW and record.size <= record.chunk_bytes and not self._is_slow:
                found[key] = self._read_raw(request.place)
            else:
                wanted[key] = request
        if wanted:
            unnoted, size = list[Hashable](), 0
            for plan in self._run(wanted.values()):
                kept = (field for key in plan.kept for field in (*key, plan.arrays[key]))
                self.recent.entries[plan.request.lineage] = (plan.request.chunks, *kept)
                found[plan.kept[0]] = plan.arrays[plan.kept[0]]
                unnoted.append(plan.request.lineage)
                if (size := size + plan.request.place.record.size) > _WAVE_BYTES:
                    self.recent.were_read(unnoted)
                    unnoted, size = [], 0
            self.recent.were_read(unnoted)
        return [found[request.place.key] for request in requests]

    def _read_raw(self, place: RecordPlace) -> np.ndarray:
        data, record = self.chunk(self._source, place, 0), place.record
        if len(data) != record.size or place.chunk(0).checksum != record.digest:
            raise self._fault(place, "the values do not match their digest")
        return np.frombuffer(data, np.uint8)

    def at_hand(self, lineage: Hashable, table: int, slot: int) -> Sequence[np.ndarray]:
        """Return a record's cached values and its newest base's, without decoding anything.

        The result is empty unless this record is the tensor's most recently used.
        """
        entry = self.recent.entries.get(lineage)
        if not entry or entry[1] != table or entry[2] != slot or entry[0] is not None:
            return ()
        values = entry[3::3]
        if type(values[0]) is bytes or type(values[-1]) is bytes:
            return [np.frombuffer(one, np.uint8) for one in values]
        return values

    def value_and_base(self, request: Request) -> list[np.ndarray]:
        """Return a record's decoded bytes, then those of its newest base if it has one.

        They are not kept, since a writer is about to replace them.
        """
        if not request.place.record.size:
            return self.read([request])
        known = self._known(request.lineage, request.chunks)
        keys = request.place.key, *request.place.base_keys[:1]
        if keys[0] not in known or keys[-1] not in known:
            (plan,) = self._run([request])
            known = plan.arrays
        return [known[key] for key in keys]

    def _known(self, lineage: Hashable, chunks: range | None) -> dict[Key, np.ndarray]:
        entry = self.recent.entries.get(lineage)
        if not entry or entry[0] != chunks:
            return {}
        return {
            entry[at - 2 : at]: np.frombuffer(entry[at], np.uint8) for at in range(3, len(entry), 3)
        }

    def _run(self, requests: Iterable[Request]) -> Iterator[DecodePlan]:
        """Decode the requests and yield their plans, in waves so that old bases are freed."""
        for wave in self._waves(requests):
            ranges = (one.chunk(number)[:2] for plan, number in wave for one in plan.places)
            self.decode(self._source.fetch(ranges), wave)
            done = [plan for plan, number in wave if number == plan.chunks[-1]]
            self._check(done)
            yield from done

    def _waves(self, requests: Iterable[Request]) -> Iterator[list[tuple[DecodePlan, int]]]:
        wave, size = [], 0
        for request in requests:
            plan = make_plan(self._tables, request, self._known(request.lineage, request.chunks))
            record = request.place.record
            for number in plan.chunks:
                wave.append((plan, number))
                if self._is_slow:
                    size += sum(one.chunk(number).length for one in plan.places)
                else:
                    size += min(record.size, record.chunk_bytes)
                if size >= _WAVE_BYTES:
                    yield wave
                    wave, size = [], 0
        if wave:
            yield wave

    def decode(self, source: Readable, batch: list[tuple[DecodePlan, int]]) -> None:
        """Decode a batch of (plan, chunk number) pairs, mending a bad chunk or naming its fault."""
        chains = []
        for plan, number in batch:
            values: Any
            size, values = plan.part(range(number, number + 1))
            chunks = map(self.chunk, repeat(source), plan.places, repeat(number))
            chains.append(Chain(plan.request.dtype, size, _steps(plan), chunks, values))
        try:
            decode_frame(chains)
        except MalformedChunk as error:
            chain, step, reason = error.args
            plan, number = batch[list(map(id, chains)).index(id(chain))]
            where = f"at byte {plan.places[step].chunk(number).offset}"
            raise self._fault(plan.places[step], f"malformed values {where} ({reason})") from None

    def chunk(self, source: Readable, place: RecordPlace, number: int) -> bytes:
        try:
            where = place.chunk(number)
            if where.matches(data := source.read(where.offset, where.length)):
                return data
            return pages.read_bytes(self._source, where, "values")  # which tries to mend them
        except Fault as fault:
            raise self._fault(place, fault.reason) from None

    def _check(self, plans: list[DecodePlan]) -> None:
        whole = []
        for plan in plans:
            for place in plan.places:
                if place.key in plan.kept:
                    plan.arrays[place.key].flags.writeable = False
                    if len(plan.chunks) == place.record.chunk_count:
                        whole.append((place, plan.arrays[place.key]))
        digests = survey.digests([array for _, array in whole])
        for (place, _), digest in zip(whole, digests, strict=True):
            if digest != place.record.digest:
                raise self._fault(place, "the decoded values do not match their digest")


def _steps(plan: DecodePlan) -> list[ChainLink]:
    last_use = {base: one.key for one in plan.places for base in one.base_keys}
    return [
        ChainLink(key, record.codec, bases, [base for base in bases if last_use[base] == key])
        for _, _, key, bases, record, _ in plan.places
    ]
