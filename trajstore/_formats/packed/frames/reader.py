"""One opened frame: its table, with whatever supplements add to it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import dtypes, limits
from trajstore._base.base_models import HUB, BaseChoice, BaseName
from trajstore._base.moments import Measures
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT, ModelPart, Schema
from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.codec import native, survey
from trajstore._formats.codec.kinds import MODELLED, RAW
from trajstore._formats.packed.frames import patching
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.models import ModelStore
from trajstore._formats.packed.frames.plans import Request, lineage
from trajstore._formats.packed.frames.tables import (
    IN_BASE,
    SAME,
    RecordPlace,
    Table,
    Tables,
    TensorRecord,
)
from trajstore._formats.protocol import FrameReader, Patched
from trajstore.errors import DamageError


def _slow_bytes(record: TensorRecord) -> int:
    """Estimate how many bytes NumPy must decode for a record.

    It is so slow at codec 5 that a long chain of small frames counts too.
    """
    steps = record.depth + 1 if record.codec == MODELLED else record.codec not in (RAW, IN_BASE)
    return record.size * steps


class StoredDelta(NamedTuple):
    record: TensorRecord
    bases: list[TensorRecord]
    moments: np.ndarray
    chunks: Iterator[bytes]


class PackedFrame(FrameReader):
    has_pieces = True

    def __init__(
        self,
        all_tables: Tables,
        decoder: Decoder,
        models: ModelStore,
        own: Sequence[Table],
        explain: Callable[[Fault], DamageError],
    ) -> None:
        self._tables = all_tables
        self._decoder = decoder
        self._models = models
        self._explain = explain
        self.table, *supplements = self._own = own
        self.metadata: Mapping[str, Any] = self.table.metadata
        self.schema = all_tables.schema(self.table)
        self._moved: dict[int, RecordPlace] = {}
        for supplement in supplements:
            self._add(supplement)

    def _add(self, table: Table) -> None:
        specs = list(self.schema.tensors)
        slots = {(spec.role, spec.key): slot for slot, spec in enumerate(specs)}
        for own_slot, spec in enumerate(self._tables.schema(table).tensors):
            slot = slots.get((spec.role, spec.key), len(specs))
            if slot == len(specs):
                specs.append(replace(spec, alias_of=None))
            self._moved[slot] = table.place(own_slot if spec.alias_of is None else spec.alias_of)
        self.schema = Schema(tuple(specs), self.schema.tree)

    def place(self, slot: int) -> RecordPlace:
        tied = self.schema.tensors[slot].alias_of
        slot = slot if tied is None else tied
        return self._moved.get(slot) or self.table.place(slot)

    def request(self, slot: int) -> Request:
        spec = self.schema.tensors[slot]
        if spec.alias_of is not None:
            spec = self.schema.tensors[spec.alias_of]
        place = self._tables.origin(self.place(slot))
        if place.record.codec <= SAME:
            raise Fault(self._tables.source.name, f"{spec.name!r} refers to no values")
        if place.record.size != spec.nbytes and spec.dtype not in dtypes.VARIABLE:
            raise Fault(self._tables.source.name, f"{spec.name!r} has the wrong size for its shape")
        return Request(lineage(spec), place, spec.dtype)

    def read(self, slots: Sequence[int]) -> list[np.ndarray]:
        if self._moved:
            return self._read_in_python(slots)
        try:
            found: list[Any] = self._decoder.read_in_kernel(self.table, self.schema, slots)
        except Fault as fault:
            raise self._explain(fault) from None
        if left := [at for at, array in enumerate(found) if array is None]:
            for at, array in zip(
                left, self._read_in_python([slots[at] for at in left]), strict=True
            ):
                found[at] = array
        return found

    def _read_in_python(self, slots: Sequence[int]) -> list[np.ndarray]:
        try:
            requests = [self.request(slot) for slot in slots]
            sizes = {request.place.key: request.place.record.size for request in requests}
            self._check_size(sum(sizes.values()))
            if not native.kernel:
                work = sum(_slow_bytes(request.place.record) for request in requests)
                native.warn_if_slow(self._tables.source.name, work)
            data = self._decoder.read(requests)
            with checked.parsing(self._tables.source, "values", self.table.ref.offset):
                specs = map(self.schema.tensors.__getitem__, slots)
                pairs = zip(data, specs, strict=True)
                return [dtypes.from_bytes(one, spec.dtype, spec.shape) for one, spec in pairs]
        except Fault as fault:
            raise self._explain(fault) from None

    def patch(self, tensors: Sequence[Patched], room: int) -> None:
        patching.plan_memory(self.table, self.schema, tensors, room)
        # A model that was loaded from the base, or from a frame, needs only what has come since.
        unknown = [one for one in tensors if not one.digest]
        for one, digest in zip(unknown, survey.digests([one.data for one in unknown]), strict=True):
            one.digest = digest
        try:
            left = list(tensors)
            for _ in range(0 if self._moved else 2):  # a second try starts from the keyframe
                left = left and self._decoder.patch_in_kernel(self.table, self.schema, left)
            pairs = [(one, self.request(one.slot)) for one in left]
            patching.Patcher(self._tables, self._decoder).patch(pairs)
        except Fault as fault:
            raise self._explain(fault) from None

    def lending(self) -> contextlib.AbstractContextManager[None]:
        buffers = self._decoder.recent.buffers_for(self.schema.nbytes)
        return buffers.lending() if buffers else super().lending()

    def _check_size(self, size: int) -> None:
        if (excess := size - limits.EXPANSION * self._tables.source.size()) > 0:
            bases = (self._tables.base_finder.open(name)[1] for name in self.base_models())
            # A byte of a base becomes at most eight, once it is cast.
            if excess > 8 * sum(one.nbytes for base in bases for one in base.values()):
                raise Fault(
                    self._tables.source.name, "it claims more values than the file can hold"
                )

    def unread(self, slot: int) -> OnDisk:
        return replace(super().unread(slot), digest=self.digest(slot), stored=(self, slot))

    def _base_tables(self) -> list[Table]:
        refs = dict.fromkeys(one for table in self._own for one in table.base_models)
        try:
            return list(map(self._tables.table, refs))
        except Fault as fault:
            raise self._explain(fault) from None

    def base_models(self) -> list[BaseName]:
        return list(dict.fromkeys(one.base_name for one in self._base_tables() if one.base_name))

    def open_base_model(self) -> BaseChoice | None:
        for table in (one for one in reversed(self._base_tables()) if one.base_name):
            assert table.base_name
            place, tensors = self._tables.base_finder.open(table.base_name)
            # A Hub model's name holds on any machine, even if this one has it in a folder.
            name = table.base_name if table.base_name.kind == HUB else place
            return BaseChoice(name, tensors, bool(table.head.get("only_frozen")))
        return None

    def is_in_base(self, slot: int) -> bool:
        try:
            return self._tables.origin(self.place(slot)).record.codec == IN_BASE
        except Fault as fault:
            raise self._explain(fault) from None

    def as_delta(self, slot: int) -> StoredDelta | None:
        """Return a tensor's coded chunks, if it is a difference from earlier frames."""
        place = self.place(slot)
        try:
            bases = [one.record for one in self._tables.bases(place)]
            rows = self._tables.table(place.table).moments()
        except Fault as fault:
            raise self._explain(fault) from None
        if place.record.codec <= SAME or not bases or bases[0].codec == IN_BASE or rows is None:
            return None
        return StoredDelta(place.record, bases, rows[place.slot], self._chunks(place))

    def _chunks(self, place: RecordPlace) -> Iterator[bytes]:
        try:
            for number in range(place.record.chunk_count):
                yield self._decoder.chunk(self._tables.source, place, number)
        except Fault as fault:
            raise self._explain(fault) from None

    def read_elements(self, slot: int, start: int, stop: int) -> np.ndarray:
        dtype = dtypes.resolve(self.schema.tensors[slot].dtype)
        if start >= stop:
            return np.empty(0, dtype)
        start, stop = start * dtype.itemsize, stop * dtype.itemsize
        try:
            request = self.request(slot)
            size = request.place.record.chunk_bytes or 1
            chunks = range(start // size, -(-stop // size))
            (data,) = self._decoder.read([request._replace(chunks=chunks)])
        except Fault as fault:
            raise self._explain(fault) from None
        return data[start - chunks.start * size : stop - chunks.start * size].view(dtype)

    def digest(self, slot: int) -> int:
        return self.place(slot).record.digest

    def bound(self, slot: int) -> float:
        return self.place(slot).record.bound

    def given_digest(self, slot: int) -> int:
        return self.place(slot).record.given_digest

    def since_keyframe(self) -> int:
        return self.table.since_keyframe

    def measures(self) -> Measures | None:
        table = self.table
        try:
            rows, (digests, given) = table.moments(), table.digests()
        except Fault as fault:
            raise self._explain(fault) from None
        replaced = (slot for slot in self._moved if slot < table.record_count)
        if rows is None or any(self.digest(slot) != digests[slot] for slot in replaced):
            return None
        if any(spec.role == WEIGHT for spec in self.schema.tensors[table.record_count :]):
            return None
        own, since = map(self._tables.identity, (table.ref.offset, table.head["measured"]))
        return Measures(rows, digests, given, own, since, self._inherited)

    def _inherited(self, slot: int) -> np.ndarray | None:
        try:
            place = self._tables.origin(self.place(slot))
            rows = self._tables.table(place.table).moments()
        except Fault as fault:
            raise self._explain(fault) from None
        return None if rows is None else rows[place.slot]

    def models(self) -> tuple[ModelPart, ...]:
        try:
            return self._models.read(self.table.head.get("models", ()), self.table.ref)
        except Fault as fault:
            raise self._explain(fault) from None

    def frozen(self) -> list[tuple[str, Mapping[str, Any]]]:
        try:
            return self._models.frozen(self.table.head.get("models", ()), self.table.ref)
        except Fault as fault:
            raise self._explain(fault) from None
