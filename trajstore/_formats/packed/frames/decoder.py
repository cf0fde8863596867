"""Records back into bytes, following each one's chain of bases only as far as needed."""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from trajstore._base import threads
from trajstore._base.types import TensorSpec
from trajstore._codec import survey
from trajstore._codec.decoding import Chain, MalformedChunk, Step, decode_frame
from trajstore._codec.kinds import RAW
from trajstore._formats.checked import Fault
from trajstore._formats.packed.frames import in_kernel
from trajstore._formats.packed.frames.plans import Part, Plan, Request, fault_at, make_plan
from trajstore._formats.packed.frames.tables import Key, Place, Tables
from trajstore._formats.packed.log import pages
from trajstore._storage.protocol import Readable

_FETCH_BYTES = 32 << 20


def lineage(spec: TensorSpec) -> tuple[str, str]:
    return spec.role, spec.name


class Decoder:
    """Remembers each tensor's last two values, so reading frames in order decodes each once."""

    def __init__(self, all_tables: Tables) -> None:
        self._tables = all_tables
        self._source = all_tables.source
        self._is_slow = self._source.features.slow_requests
        self._fault = functools.partial(fault_at, all_tables)
        # Entries are replaced whole, never changed, so threads need no lock.
        self._recent: dict[Hashable, tuple[range | None, dict[Key, np.ndarray]]] = {}

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        found: dict[Key, np.ndarray] = {}
        wanted: dict[Key, Request] = {}
        for request in requests:
            key, record = request.place.key, request.place.record
            if key in found or key in wanted:  # tied tensors
                continue
            if record.codec == RAW and 0 < record.size <= record.chunk_bytes and not self._is_slow:
                found[key] = self._read_raw(request.place)
            elif (known := self._known(request.lineage, request.chunks).get(key)) is not None:
                found[key] = known
            else:
                wanted[key] = request
        if wanted:
            for plan in self._run(wanted.values()):
                found[plan.kept[0]] = plan.arrays[plan.kept[0]]
        return [found[request.place.key] for request in requests]

    def _read_raw(self, place: Place) -> np.ndarray:
        data, record = self._chunk(self._source, place, 0), place.record
        if len(data) != record.size or place.chunk(0).checksum != record.digest:
            raise self._fault(place, "the values do not match their digest")
        return np.frombuffer(data, np.uint8)

    def remember(self, lineage: Hashable, key: Key, base: Key | None, data: np.ndarray) -> None:
        """Take a value that was just written, to spare decoding it as the next one's base."""
        known = self._known(lineage, None)
        data.flags.writeable = False
        kept = {base: known[base], key: data} if base and base in known else {key: data}
        self._recent[lineage] = (None, kept)

    def keep_only(self, lineages: set[Hashable]) -> None:
        self._recent = {key: kept for key, kept in self._recent.copy().items() if key in lineages}

    def value_and_base(self, request: Request) -> list[np.ndarray]:
        """A record's bytes, then those of its newest base if it has one."""
        known = self._known(request.lineage, None)
        keys = request.place.key, *request.place.base_keys[:1]
        if keys[0] not in known or keys[-1] not in known:
            (plan,) = self._run([request])
            known = plan.arrays
        return [known[key] for key in keys]

    def _known(self, lineage: Hashable, chunks: range | None) -> dict[Key, np.ndarray]:
        known_chunks, arrays = self._recent.get(lineage, (chunks, {}))
        return arrays if known_chunks == chunks else {}

    def _run(self, requests: Iterable[Request]) -> Iterator[Plan]:
        """A wave at a time, so that old bases are freed along the way."""

        def attempt(parts: list[Part], thread_count: int) -> tuple[list[Part], Any, list[Part]]:
            fetched = self._source.fetch(_ranges(parts))
            return parts, fetched, in_kernel.decode(fetched, parts, thread_count)

        for parts, fetched, left in threads.in_waves(attempt, self._waves(requests)):
            if left:
                self._decode(fetched, [(plan, number) for plan, some in left for number in some])
            done = [plan for plan, chunks in parts if chunks.stop == plan.chunks.stop]
            self._check(done)
            for plan in done:
                kept = {key: plan.arrays[key] for key in plan.kept}
                self._recent[plan.request.lineage] = (plan.request.chunks, kept)
                yield plan

    def _waves(self, requests: Iterable[Request]) -> Iterator[list[Part]]:
        wave: list[Part] = []
        room = whole = _FETCH_BYTES if self._is_slow else threads.wave_bytes()
        for request in requests:
            plan = make_plan(self._tables, request, self._known(request.lineage, request.chunks))
            record, chunks = request.place.record, plan.chunks
            # A long chain has much to read, but each thread must still get a chunk of it.
            cost = min(record.size, record.chunk_bytes) * min(len(plan.places), 8) or 1
            while True:
                count = -(-room // cost)
                wave.append((plan, chunks[:count]))
                room, chunks = room - cost * min(count, len(chunks)), chunks[count:]
                if room <= 0:
                    yield wave
                    wave, room = [], whole
                if not chunks:
                    break
        if wave:
            yield wave

    def _decode(self, source: Readable, batch: list[tuple[Plan, int]]) -> None:
        """Each plan comes with the number of a chunk. This way mends it, or names its fault."""
        chains = []
        for plan, number in batch:
            values: Any
            size, values = plan.part(range(number, number + 1))
            chunks = map(self._chunk, repeat(source), plan.places, repeat(number))
            chains.append(Chain(plan.request.dtype, size, _steps(plan), chunks, values))
        try:
            decode_frame(chains)
        except MalformedChunk as error:
            chain, step, reason = error.args
            plan, number = batch[list(map(id, chains)).index(id(chain))]
            where = f"at byte {plan.places[step].chunk(number).offset}"
            raise self._fault(plan.places[step], f"malformed values {where} ({reason})") from None

    def _chunk(self, source: Readable, place: Place, number: int) -> bytes:
        try:
            where = place.chunk(number)
            if where.matches(data := source.read(where.offset, where.length)):
                return data
            return pages.read_bytes(self._source, where, "values")  # which tries to mend them
        except Fault as fault:
            raise self._fault(place, fault.reason) from None

    def _check(self, plans: list[Plan]) -> None:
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


def _ranges(parts: list[Part]) -> Iterator[tuple[int, int]]:
    for plan, chunks in parts:
        for place in plan.places:
            yield from (place.chunk(number)[:2] for number in chunks)
            if stretch := place.chunks.stretch(
                place.record.first_chunk + chunks.start, len(chunks)
            ):
                yield stretch[:2]  # which may have a member's header in it


def _steps(plan: Plan) -> list[Step]:
    last_use = {base: one.key for one in plan.places for base in one.base_keys}
    return [
        Step(key, record.codec, bases, [base for base in bases if last_use[base] == key])
        for _, _, key, bases, record, _ in plan.places
    ]
