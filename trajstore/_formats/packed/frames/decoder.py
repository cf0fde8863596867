"""Records back into bytes, following each one's chain of bases only as far as needed."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from trajstore._base import limits, threads
from trajstore._base.types import checksum
from trajstore._codec.reference import bounded, lossless
from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.tables import Place, Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.pages import Fault

_Key = tuple[int, int]
# Tensors are decoded this much at a time, so that their old bases are freed along the way.
_WAVE_BYTES = 16 << 20
_FETCH_BYTES = 64 << 20


class Request(NamedTuple):
    lineage: Hashable  # equal for the same tensor in different frames
    place: Place  # never a reference
    dtype: str
    chunks: range | None = None  # None for all


@dataclass
class _Plan:
    request: Request
    chunks: range
    steps: list[tuple[Place, list[_Key]]] = field(default_factory=list)  # oldest first
    arrays: dict[_Key, np.ndarray] = field(default_factory=dict)  # at hand, or to be filled
    kept: list[_Key] = field(default_factory=list)
    last_use: dict[_Key, _Key] = field(default_factory=dict)


_Task = tuple[_Plan, int]  # with the number of a chunk


class Decoder:
    """Remembers each tensor's last two values, so reading frames in order decodes each once."""

    def __init__(self, all_tables: Tables) -> None:
        self._tables = all_tables
        self._source = all_tables.source
        # A remote file's: each request is slow, so they are made many at once.
        self._fetch = getattr(self._source, "fetch", None)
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
            if (
                not self._fetch
                and record.codec == tables.RAW
                and 0 < record.size <= record.chunk_bytes
            ):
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
        where, record = place.chunks[place.record.first_chunk], place.record
        data = self._source.read(where.offset, where.length)
        if len(data) != record.size or not checksum(data) == where.checksum == record.digest:
            raise self._fault(place, f"checksum mismatch in the values at byte {where.offset}")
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
        tasks = [(plan, chunk) for plan in plans.values() for chunk in plan.chunks]
        for batch, source in self._fetched(tasks) if self._fetch else [(tasks, self._source)]:
            records = ((plan.request.place.record, chunk) for plan, chunk in batch)
            sizes = [min(r.chunk_bytes, r.size - chunk * r.chunk_bytes) for r, chunk in records]
            for _ in threads.ordered_map(
                functools.partial(self._decode_chunk, source), batch, sizes
            ):
                pass
        for plan in plans.values():
            self._check(plan)
            kept = {key: plan.arrays[key] for key in plan.kept}
            self._recent[plan.request.lineage] = (plan.request.chunks, kept)
        return {key: plan.arrays[key] for key, plan in plans.items()}

    def _fetched(self, tasks: list[_Task]) -> Iterator[tuple[list[_Task], pages.Readable]]:
        """Batches of tasks, each with all the stored bytes that it needs."""
        assert self._fetch
        start, size, ranges = 0, 0, []
        for stop, (plan, number) in enumerate(tasks, 1):
            for place, _ in plan.steps:
                where = place.chunks[place.record.first_chunk + number]
                ranges.append((where.offset, where.length))
                size += where.length
            if size >= _FETCH_BYTES or stop == len(tasks):
                yield tasks[start:stop], self._fetch(ranges)
                start, size, ranges = stop, 0, []

    def _plan(self, request: Request) -> _Plan:
        target = request.place.record
        plan = _Plan(request, request.chunks or range(target.chunk_count))
        plan.arrays = dict(self._known(request.lineage, request.chunks))
        wanted = [request.place, *self._tables.bases(request.place)[:1]]
        plan.kept = [place.key for place in wanted]
        found: dict[_Key, tuple[Place, list[_Key]]] = {}
        while wanted:
            place = wanted.pop()
            if place.key in found or place.key in plan.arrays:
                continue
            record = place.record
            alike = (record.size, record.chunk_bytes) == (target.size, target.chunk_bytes)
            if record.codec <= tables.SAME or not alike or len(found) > limits.CHAIN:
                raise self._fault(place, "its chain of base frames is impossible")
            bases = self._tables.bases(place)
            found[place.key] = (place, [base.key for base in bases])
            wanted += bases
        plan.steps = [found[key] for key in sorted(found)]
        plan.last_use = {base: place.key for place, bases in plan.steps for base in bases}
        stop = min(plan.chunks.stop * target.chunk_bytes, target.size)
        for key in plan.kept:
            if key in found:
                plan.arrays[key] = np.empty(stop - plan.chunks.start * target.chunk_bytes, np.uint8)
        return plan

    def _decode_chunk(self, source: pages.Readable, task: _Task) -> None:
        """One chunk through the whole chain, while it is in the processor's cache."""
        plan, number = task
        target = plan.request.place.record
        start = (number - plan.chunks.start) * target.chunk_bytes
        size = min(target.chunk_bytes, target.size - number * target.chunk_bytes)
        values = {key: array[start : start + size] for key, array in plan.arrays.items()}
        for place, bases in plan.steps:
            if place.key not in values:
                values[place.key] = np.empty(size, np.uint8)
            self._decode(
                source,
                place,
                number,
                plan.request.dtype,
                [values[key] for key in bases],
                values[place.key],
            )
            for key in bases:
                if plan.last_use[key] == place.key:
                    values.pop(key, None)

    def _decode(
        self,
        source: pages.Readable,
        place: Place,
        number: int,
        dtype: str,
        bases: list[np.ndarray],
        out: np.ndarray,
    ) -> None:
        record = place.record
        where = place.chunks[record.first_chunk + number]
        try:
            chunk = pages.read_bytes(source, where, "values")
            if record.codec == tables.RAW:
                out.data[:] = chunk
            else:
                codec = lossless if record.codec == tables.LOSSLESS else bounded
                codec.decode(chunk, dtype, bases, out)
        except Fault as fault:
            raise self._fault(place, fault.reason) from None
        except ValueError as error:
            raise self._fault(place, f"malformed values at byte {where.offset} ({error})") from None

    def _check(self, plan: _Plan) -> None:
        place = plan.request.place
        for key in plan.kept:
            plan.arrays[key].flags.writeable = False
        if len(plan.chunks) == place.record.chunk_count:
            for step, _ in plan.steps:
                if step.key in plan.kept and checksum(plan.arrays[step.key]) != step.record.digest:
                    raise self._fault(step, "the decoded values do not match their digest")

    def _fault(self, place: Place, reason: str) -> Fault:
        fault = Fault(self._source.name, reason)
        fault.place = place.key
        return fault
