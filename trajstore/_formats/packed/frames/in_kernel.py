"""Reading a frame's tensors in a few calls of the kernel, with little Python for each."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, on_disk, threads
from trajstore._base.buffers import Buffers
from trajstore._base.types import Schema
from trajstore._formats.codec import native
from trajstore._formats.codec.kinds import NO_FLOAT, kind_of
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.frames.recent import RecentValues
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import Patched
from trajstore.errors import BaseModelError, DamageError

_Wanted = tuple[int, Hashable, int, int]  # a slot, its lineage, its kind and its size
_MOST_BYTES = 64 << 20


class KernelSchema:
    """The facts about a schema that the compiled kernel needs in order to read a frame."""

    def __init__(self, schema: Schema) -> None:
        self.schema, specs = schema, schema.tensors
        self.owners = [i if one.alias_of is None else one.alias_of for i, one in enumerate(specs)]
        self.types = [(one.shape, dtypes.resolve(one.dtype)) for one in specs]
        kinds = [NO_FLOAT if (kind := kind_of(one.dtype)) is None else kind for one in specs]
        self.wanted: list[_Wanted] = [
            (slot, lineage(one), kinds[slot], 0 if one.dtype in dtypes.VARIABLE else one.nbytes)
            for slot, one in enumerate(specs)
        ]
        self.nbytes = schema.nbytes


class _Parts(dict[Ref, Any]):
    """What the kernel asks for during one read: tables' parts by reference, bases and memory."""

    def __init__(self, tables: Tables, buffers: Buffers | None = None) -> None:
        self._tables, self._buffers = tables, buffers
        self._new: list[np.ndarray] = []

    def new_values(self, size: int) -> np.ndarray:
        self._new.append(self._buffers.take(size) if self._buffers else np.empty(size, np.uint8))
        return self._new[-1]

    def finish_new_values(self) -> None:
        while self._new:
            self._new.pop().flags.writeable = False

    def __missing__(self, where: Ref) -> Any:
        self[where] = self._tables.table(where).parts
        return self[where]

    def read_in_base(self, where: Ref, slot: int, out: np.ndarray | None) -> np.ndarray | None:
        """Return a base model's tensor, in `out` if given. None leaves a fault to Python."""
        with contextlib.suppress(DamageError, BaseModelError):
            place = self._tables.table(where).place(slot)
            if out is None:
                return self._tables.read_in_base(place, range(place.record.size))
            for start, stop in on_disk.spans(out.size, 1, threads.wave_bytes()):
                out[start:stop] = self._tables.read_in_base(place, range(start, stop))
            return out
        return None


def read(
    tables: Tables, where: Ref, layout: KernelSchema, slots: Sequence[int], recent: RecentValues
) -> list[np.ndarray | None]:
    """Decode the tensors at these slots with the kernel, giving None for each that it cannot.

    It leaves out those of another codec, and those with a chunk that fails its checks.
    """
    assert native.kernel
    descriptor, parts = (
        tables.source.descriptor(),
        _Parts(tables, recent.buffers_for(layout.nbytes)),
    )
    owners = list(map(layout.owners.__getitem__, slots))
    distinct = dict.fromkeys(owners)
    found: list[Any] = []
    for batch in _batches(list(map(layout.wanted.__getitem__, distinct))):
        found += native.kernel.read(
            batch, where, parts, recent.entries, descriptor, limits.CHAIN, threads.thread_count()
        )
        parts.finish_new_values()
        if 2 * layout.nbytes > recent.budget.on_trial_bytes or recent.budget.is_shared:
            recent.were_read([one[1] for one in batch])
    if len(distinct) < len(owners):
        found = list(map(dict(zip(distinct, found, strict=True)).__getitem__, owners))
    return [
        None if data is None else np.ndarray(shape, dtype, data)
        for (shape, dtype), data in zip(map(layout.types.__getitem__, slots), found, strict=True)
    ]


def patch(
    tables: Tables, where: Ref, layout: KernelSchema, tensors: Sequence[Patched]
) -> list[Patched]:
    """Patch tensors with the kernel, and return those that it cannot."""
    assert native.kernel
    asked = [
        (
            slot,
            layout.wanted[slot][2],
            one.data,
            one.digest,
            one.earlier,
            one.earlier_digest,
            one.holds_trend,
        )
        for one in tensors
        for slot in [layout.owners[one.slot]]
    ]
    rest = tables.source.descriptor(), limits.CHAIN, threads.thread_count()
    results = native.kernel.patch(asked, where, _Parts(tables), *rest)
    for one, digests in zip(tensors, results, strict=True):
        if digests is not None:
            one.digest, one.earlier_digest = digests
    return [
        one for one, digests in zip(tensors, results, strict=True) if not (digests and digests[0])
    ]


def _batches(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    """Split a large frame's tensors into batches, so that old bases are freed along the way."""
    sizes = [one[3] for one in wanted]
    if sum(sizes) <= threads.wave_bytes():
        yield wanted
        return
    start, filled, most = 0, 0, max(min(sum(sizes) // 2, _MOST_BYTES), threads.wave_bytes())
    for stop, size in enumerate(sizes, 1):
        if (filled := filled + size) > most:
            yield wanted[start:stop]
            start, filled = stop, 0
    if wanted[start:]:
        yield wanted[start:]
