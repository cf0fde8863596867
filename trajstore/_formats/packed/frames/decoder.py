"""Records back into bytes, following each one's chain of bases only as far as needed."""

from collections.abc import Hashable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import limits
from trajstore._base.types import TensorSpec, checksum
from trajstore._codec.decoding import Chain, MalformedChunk, Step, decode_frame
from trajstore._codec.encoding import RAW
from trajstore._formats.checked import Fault
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.tables import Place, Tables
from trajstore._formats.packed.log import pages
from trajstore._storage.protocol import Readable

_Key = tuple[int, int]
# Tensors are decoded this much at a time, so that their old bases are freed along the way.
_WAVE_BYTES = 16 << 20
_FETCH_BYTES = 64 << 20


def lineage(spec: TensorSpec) -> tuple[str, str]:
    return spec.role, spec.name


class Request(NamedTuple):
    lineage: Hashable  # equal for the same tensor in different frames
    place: Place  # never a reference
    dtype: str
    chunks: range | None = None  # None for all


class _Plan(NamedTuple):
    request: Request
    chunks: range
    places: list[Place]  # to be decoded, oldest first
    steps: list[Step]
    arrays: dict[_Key, np.ndarray]  # at hand, or to be filled
    kept: list[_Key]


class Decoder:
    """Remembers each tensor's last two values, so reading frames in order decodes each once."""

    def __init__(self, all_tables: Tables) -> None:
        self._tables = all_tables
        self._source = all_tables.source
        self._is_slow = self._source.features.slow_requests
        # Entries are replaced whole, never changed, so threads need no lock.
        self._recent: dict[Hashable, tuple[range | None, dict[_Key, np.ndarray]]] = {}

    def read(self, requests: Sequence[Request]) -> list[np.ndarray]:
        found: dict[_Key, np.ndarray] = {}
        wave: dict[_Key, _Plan] = {}
        size = 0
        for request in requests:
            key, record = request.place.key, request.place.record
            if key in found or key in wave:  # tied tensors
                continue
            if record.codec == RAW and 0 < record.size <= record.chunk_bytes and not self._is_slow:
                found[key] = self._read_raw(request.place)
            elif (known := self._known(request.lineage, request.chunks).get(key)) is not None:
                found[key] = known
            else:
                wave[key] = self._plan(request)
                size += record.size
            if size >= _WAVE_BYTES:
                found |= self._run(wave)
                wave, size = {}, 0
        found |= self._run(wave)
        return [found[request.place.key] for request in requests]

    def _read_raw(self, place: Place) -> np.ndarray:
        data, record = self._chunk(self._source, place, 0), place.record
        if len(data) != record.size or place.chunk(0).checksum != record.digest:
            raise self._fault(place, "the values do not match their digest")
        return np.frombuffer(data, np.uint8)

    def remember(self, lineage: Hashable, place: Place, data: np.ndarray) -> None:
        """Take a value that was just written, to spare decoding it as the next one's base."""
        bases = [(where.offset, slot) for where, slot in place.record.bases[:1]]
        known = self._known(lineage, None)
        data.flags.writeable = False
        kept = {key: known[key] for key in bases if key in known}
        self._recent[lineage] = (None, {**kept, place.key: data})

    def keep_only(self, lineages: set[Hashable]) -> None:
        self._recent = {key: kept for key, kept in self._recent.copy().items() if key in lineages}

    def value_and_base(self, request: Request) -> list[np.ndarray]:
        """A record's bytes, then those of its newest base if it has one."""
        known, bases = self._known(request.lineage, None), request.place.record.bases[:1]
        keys = [request.place.key, *((where.offset, slot) for where, slot in bases)]
        if all(key in known for key in keys):
            return [known[key] for key in keys]
        plan = self._plan(request)
        self._run({request.place.key: plan})
        return [plan.arrays[key] for key in plan.kept]

    def _known(self, lineage: Hashable, chunks: range | None) -> dict[_Key, np.ndarray]:
        known_chunks, arrays = self._recent.get(lineage, (chunks, {}))
        return arrays if known_chunks == chunks else {}

    def _run(self, plans: dict[_Key, _Plan]) -> dict[_Key, np.ndarray]:
        batch, size = [], 0
        for plan in plans.values():
            for number in plan.chunks:
                batch.append((plan, number))
                size += sum(one.chunk(number).length for one in plan.places) if self._is_slow else 0
                if size >= _FETCH_BYTES:
                    self._decode(batch)
                    batch, size = [], 0
        self._decode(batch)
        for plan in plans.values():
            self._check(plan)
            kept = {key: plan.arrays[key] for key in plan.kept}
            self._recent[plan.request.lineage] = (plan.request.chunks, kept)
        return {key: plan.arrays[key] for key, plan in plans.items()}

    def _plan(self, request: Request) -> _Plan:
        target = request.place.record
        chunks = request.chunks or range(target.chunk_count)
        arrays = dict(self._known(request.lineage, request.chunks))
        wanted = [request.place, *self._tables.bases(request.place)[:1]]
        kept = [place.key for place in wanted]
        found: dict[_Key, tuple[Place, list[_Key]]] = {}
        while wanted:
            place = wanted.pop()
            if place.key in found or place.key in arrays:
                continue
            record = place.record
            alike = (record.size, record.chunk_bytes) == (target.size, target.chunk_bytes)
            if record.codec <= tables.SAME or not alike or len(found) > limits.CHAIN:
                raise self._fault(place, "its chain of base frames is impossible")
            bases = self._tables.bases(place)
            found[place.key] = (place, [base.key for base in bases])
            wanted += bases
        chain = [found[key] for key in sorted(found)]
        last_use = {base: place.key for place, keys in chain for base in keys}
        steps = [
            Step(one.key, one.record.codec, keys, [key for key in keys if last_use[key] == one.key])
            for one, keys in chain
        ]
        start, stop = (
            min(n * target.chunk_bytes, target.size) for n in (chunks.start, chunks.stop)
        )
        arrays |= {key: np.empty(stop - start, np.uint8) for key in kept if key in found}
        return _Plan(request, chunks, [place for place, _ in chain], steps, arrays, kept)

    def _decode(self, batch: list[tuple[_Plan, int]]) -> None:
        """Each plan comes with the number of a chunk."""
        source = self._source.fetch(one.chunk(n)[:2] for plan, n in batch for one in plan.places)
        chains = []
        for plan, number in batch:
            target = plan.request.place.record
            start = (number - plan.chunks.start) * target.chunk_bytes
            size = min(target.chunk_bytes, target.size - number * target.chunk_bytes)
            values: Any = {key: array[start : start + size] for key, array in plan.arrays.items()}
            chunks = map(self._chunk, repeat(source), plan.places, repeat(number))
            chains.append(Chain(plan.request.dtype, size, plan.steps, chunks, values))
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

    def _check(self, plan: _Plan) -> None:
        place = plan.request.place
        for key in plan.kept:
            plan.arrays[key].flags.writeable = False
        if len(plan.chunks) == place.record.chunk_count:
            for step in plan.places:
                if step.key in plan.kept and checksum(plan.arrays[step.key]) != step.record.digest:
                    raise self._fault(step, "the decoded values do not match their digest")

    def _fault(self, place: Place, reason: str) -> Fault:
        fault = Fault(self._source.name, reason)
        fault.place = place.key
        return fault
