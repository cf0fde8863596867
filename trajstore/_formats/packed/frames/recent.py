"""The decoded values that a reader or writer keeps, so that the next frame need not decode them."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from trajstore._base import memory_use
from trajstore._base.buffers import Buffers

# Which chunks, then the table, slot and bytes of a record, and perhaps those of its newest base.
Entry = tuple[Any, ...]
# Of tensors that were read once. Nothing shows yet that their next frames will be read.
ON_TRIAL_BYTES = 64 << 20
_Sizes = dict[Hashable, int]  # by lineage
_Held = dict[tuple["weakref.ref[RecentValues]", Hashable], int]  # sizes, least recently used first


def size_of(entry: Entry) -> int:
    return len(entry[3]) + (len(entry[6]) if len(entry) > 6 else 0)


class Budget:
    """Bounds the values that the decoders of an archive keep, with those of its ranks' parts.

    It takes no lock. Threads that meet here can only make it drop more or less than it might.
    """

    def __init__(self, max_memory: int | None, *, is_shared: bool = False) -> None:
        """With `is_shared`, many files use it, so that even small frames must be counted."""
        self._max_memory, self.is_shared = max_memory, is_shared
        self.is_tight = is_shared or max_memory is not None
        self._on_trial: _Held = {}
        self._in_use: _Held = {}
        self.on_trial_bytes = min(ON_TRIAL_BYTES, (max_memory or 2**62) // 4)

    def note(self, owner: "RecentValues", once: _Sizes, again: _Sizes) -> None:
        """Count entries that a read has made, of tensors that were read `once` or `again`."""
        if memory_use.is_sparing():
            once, again = once | again, {}
        self.drop(owner, once)
        key = weakref.ref(owner)
        for lineage, size in once.items():
            self._on_trial[key, lineage] = size
        for lineage, size in again.items():
            if self._in_use.get(place := (key, lineage)) != size:
                self._on_trial.pop(place, None)
                self._in_use[place] = size

    def drop(self, owner: "RecentValues", lineages: Iterable[Hashable]) -> None:
        key = weakref.ref(owner)
        for lineage in lineages if self._on_trial or self._in_use else ():
            self._on_trial.pop((key, lineage), None)
            self._in_use.pop((key, lineage), None)

    def enforce(self) -> None:
        _shrink(self._on_trial, self.on_trial_bytes, newest_first=False)
        if (size := sum(self._in_use.copy().values())) > self.on_trial_bytes:
            room = memory_use.Allowance.of(self._max_memory, size).for_values - self.on_trial_bytes
            self.is_tight |= size > room
            # Frames are read round and round, so dropping the oldest would leave no use for any.
            _shrink(self._in_use, room, newest_first=True)


def _shrink(held: _Held, room: int, *, newest_first: bool) -> None:
    sizes = held.copy()
    total = sum(sizes.values())
    for key in reversed(sizes) if newest_first else sizes:
        if total <= room:
            return
        total -= sizes[key]
        held.pop(key, None)
        if (owner := key[0]()) is not None:
            owner.entries.pop(key[1], None)


class RecentValues:
    """One decoder's latest values of each tensor. Entries are replaced whole, and never changed."""

    def __init__(self, budget: Budget) -> None:
        self.entries: dict[Hashable, Entry] = {}  # by lineage
        self.budget = budget
        self._last_read: dict[Hashable, range | None] = {}  # which chunks
        self.buffers = Buffers()

    def buffers_for(self, frame_bytes: int) -> Buffers | None:
        """Return the memory of values that were dropped, unless none can be spared."""
        if memory_use.is_sparing() or self.budget.is_tight:
            self.buffers.close()
            return None
        self.buffers.most_bytes = frame_bytes
        return self.buffers

    def were_read(self, lineages: Iterable[Hashable]) -> None:
        """Count the entries that a read has made, and drop what exceeds the budget."""
        once: _Sizes = {}
        again: _Sizes = {}
        for lineage in lineages:
            if entry := self.entries.get(lineage):
                is_again = self._last_read.get(lineage, False) == entry[0]
                self._last_read[lineage] = entry[0]
                (again if is_again else once)[lineage] = size_of(entry)
        self.budget.note(self, once, again)
        self.budget.enforce()

    def were_written(self, entries: dict[Hashable, Entry]) -> None:
        """Keep values outside the budget, since a writer has its own."""
        self.budget.drop(self, entries)
        self.entries.update(entries)

    def forget(self, lineages: Iterable[Hashable]) -> None:
        self.budget.drop(self, lineages := list(lineages))
        for lineage in lineages:
            self.entries.pop(lineage, None)

    def keep_only(self, lineages: set[Hashable]) -> None:
        self.forget(self.entries.copy().keys() - lineages)
        self.buffers.close()

    def size(self) -> int:
        return sum(map(size_of, self.entries.copy().values()))
