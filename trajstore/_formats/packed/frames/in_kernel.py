"""Reading a frame's tensors in a few calls of the kernel, with little Python for each."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits, threads
from trajstore._base.types import Schema
from trajstore._formats.codec import native
from trajstore._formats.codec.kinds import NO_FLOAT, kind_of
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.frames.recent import RecentValues
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.log.pages import Ref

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
        self.nbytes = sum(one.nbytes for one in specs if one.alias_of is None)


class _Parts(dict[Ref, Any]):
    """A cache, by reference, of the table parts that the kernel asks for during one read."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables

    def __missing__(self, where: Ref) -> Any:
        self[where] = self._tables.table(where).parts
        return self[where]


def read(
    tables: Tables, where: Ref, layout: KernelSchema, slots: Sequence[int], recent: RecentValues
) -> list[np.ndarray | None]:
    """Decode the tensors at these slots with the kernel, giving None for each that it cannot.

    It leaves out those of another codec, and those with a chunk that fails its checks.
    """
    assert native.kernel
    descriptor, parts = tables.source.descriptor(), _Parts(tables)
    owners = [layout.owners[slot] for slot in slots]
    found: dict[int, Any] = {}
    for batch in _batches([layout.wanted[slot] for slot in dict.fromkeys(owners)]):
        values = native.kernel.read(
            batch, where, parts, recent.entries, descriptor, limits.CHAIN, threads.thread_count()
        )
        found.update(zip([one[0] for one in batch], values, strict=True))
        if 2 * layout.nbytes > recent.budget.on_trial_bytes or recent.budget.is_shared:
            recent.were_read([one[1] for one in batch])
    return [
        None if (data := found[owner]) is None else np.ndarray(*layout.types[slot], data)
        for slot, owner in zip(slots, owners, strict=True)
    ]


def _batches(wanted: list[_Wanted]) -> Iterator[list[_Wanted]]:
    """Split a large frame's tensors into batches, so that old bases are freed along the way."""
    sizes = [one[3] for one in wanted]
    start, filled, most = 0, 0, max(min(sum(sizes) // 2, _MOST_BYTES), threads.wave_bytes())
    for stop, size in enumerate(sizes, 1):
        if (filled := filled + size) > most:
            yield wanted[start:stop]
            start, filled = stop, 0
    if wanted[start:]:
        yield wanted[start:]
