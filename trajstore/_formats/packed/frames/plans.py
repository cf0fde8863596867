"""Which records must be decoded to get a tensor's values, given those that are at hand."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from trajstore._base import limits
from trajstore._base.types import TensorSpec
from trajstore._formats.checked import Fault
from trajstore._formats.packed.frames.tables import IN_BASE, SAME, Key, RecordPlace, Tables


def lineage(spec: TensorSpec) -> tuple[str, str]:
    return spec.role, spec.name


class Request(NamedTuple):
    lineage: Hashable  # equal for the same tensor in different frames
    place: RecordPlace  # never a reference
    dtype: str
    chunks: range | None = None  # None for all


class DecodePlan(NamedTuple):
    request: Request
    chunks: range
    places: list[RecordPlace]  # to be decoded, oldest first
    arrays: dict[Key, np.ndarray]  # at hand, or to be filled
    kept: tuple[Key, ...]  # the record's own values, and its newest base's

    def part(self, chunks: range) -> tuple[int, Mapping[Key, np.ndarray]]:
        """Return the decoded size of these chunks, and the slice of each array that they cover."""
        record = self.request.place.record
        start = (chunks.start - self.chunks.start) * record.chunk_bytes
        size = _size(self.request.place, chunks)
        if chunks == self.chunks:
            return size, self.arrays
        return size, {key: array[start : start + size] for key, array in self.arrays.items()}


def make_plan(tables: Tables, request: Request, known: Mapping[Key, np.ndarray]) -> DecodePlan:
    target = request.place.record
    chunks = request.chunks or range(target.chunk_count)
    kept = (request.place.key, *request.place.base_keys[:1])
    wanted = [request.place]
    if request.place.key in known and kept[-1] not in known:
        wanted = tables.bases(request.place)[:1]
    found: dict[Key, RecordPlace] = {}
    while wanted:
        place = wanted.pop()
        if place.key in found or place.key in known:
            continue
        record = place.record
        alike = record.size == target.size and record.chunk_bytes == target.chunk_bytes
        if record.codec <= SAME or not alike or len(found) > limits.CHAIN:
            raise fault_at(tables, place, "its chain of base frames is impossible")
        found[place.key] = place
        for key, (where, slot) in zip(place.base_keys, record.bases, strict=True):
            if key not in known:
                wanted.append(tables.table(where).place(slot))
    size, arrays = _size(request.place, chunks), dict(known)
    if any(array.size != size for array in known.values()):  # its name once had another shape
        return make_plan(tables, request, {})
    start = chunks.start * target.chunk_bytes
    for key in [key for key, place in found.items() if place.record.codec == IN_BASE]:
        arrays[key] = tables.read_in_base(found.pop(key), range(start, start + size))
    for key in kept:
        if key in found:
            arrays[key] = np.empty(size, np.uint8)
    return DecodePlan(request, chunks, [found[key] for key in sorted(found)], arrays, kept)


def _size(place: RecordPlace, chunks: range) -> int:
    record = place.record
    return min(chunks.stop * record.chunk_bytes, record.size) - chunks.start * record.chunk_bytes


def fault_at(tables: Tables, place: RecordPlace, reason: str) -> Fault:
    fault = Fault(tables.source.name, reason)
    fault.place = place.key
    return fault
