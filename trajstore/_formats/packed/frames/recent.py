"""The decoded values that a reader or writer keeps, so that the next frame need not decode them."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

from trajstore._base import memory_use

# Which chunks, then the table, slot and bytes of a record, and perhaps those of its newest base.
Entry = tuple[Any, ...]
# Of tensors that were read once. Nothing shows yet that their next frames will be read.
ON_TRIAL_BYTES = 64 << 20
_Held = dict[tuple["weakref.ref[RecentValues]", Hashable], int]  # sizes, least recently used first


def size_of(entry: Entry) -> int:
    return sum(map(len, entry[3::3]))


class Budget:
    """Bounds the values that the decoders of an archive keep, with those of its ranks' parts.

    It takes no lock. Threads that meet here can only make it drop more or less than it might.
    """

    def __init__(self, max_memory: int | None, *, is_shared: bool = False) -> None:
        """With `is_shared`, many files use it, so that even small frames must be counted."""
        self._max_memory, self.is_shared = max_memory, is_shared
        self._on_trial: _Held = {}
        self._in_use: _Held = {}
        self.on_trial_bytes = min(ON_TRIAL_BYTES, (max_memory or 2**62) // 4)

    def note(self, owner: "RecentValues", lineage: Hashable, size: int, is_again: bool) -> None:
        self.drop(owner, lineage)
        held = self._in_use if is_again and not memory_use.is_sparing() else self._on_trial
        held[weakref.ref(owner), lineage] = size

    def drop(self, owner: "RecentValues", lineage: Hashable) -> None:
        for held in (self._on_trial, self._in_use):
            held.pop((weakref.ref(owner), lineage), None)

    def enforce(self) -> None:
        _shrink(self._on_trial, self.on_trial_bytes, newest_first=False)
        if (size := sum(self._in_use.copy().values())) > self.on_trial_bytes:
            room = memory_use.Allowance.of(self._max_memory, size).for_values - self.on_trial_bytes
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
        self._last_read: dict[Hashable, Entry] = {}

    def were_read(self, lineages: Iterable[Hashable]) -> None:
        """Count the entries that a read has made, and drop what exceeds the budget."""
        for lineage in lineages:
            if entry := self.entries.get(lineage):
                before, self._last_read[lineage] = self._last_read.get(lineage), entry[:3]
                is_again = before is not None and before[0] == entry[0]
                self.budget.note(self, lineage, size_of(entry), is_again)
        self.budget.enforce()

    def were_written(self, lineage: Hashable, entry: Entry) -> None:
        """Keep values outside the budget, since a writer has its own."""
        self.budget.drop(self, lineage)
        self.entries[lineage] = entry

    def forget(self, lineages: Iterable[Hashable]) -> None:
        for lineage in lineages:
            self.entries.pop(lineage, None)
            self.budget.drop(self, lineage)

    def keep_only(self, lineages: set[Hashable]) -> None:
        self.forget(self.entries.copy().keys() - lineages)

    def size(self) -> int:
        return sum(map(size_of, self.entries.copy().values()))
