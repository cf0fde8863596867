"""Finding tensors that another group has stored already, such as the base of ten fine-tunings."""

import contextlib
from collections.abc import Iterable

import numpy as np

from trajstore._formats.packed.frames import tables
from trajstore._formats.packed.frames.tables import ALIAS, Table, Tables
from trajstore.errors import DamageError

# A smaller tensor saves less than the reference to its table costs.
LEAST_BYTES = 256


class EqualTensors:
    """The records of some frames of other groups, by the digest of their values as given."""

    def __init__(self, known: Tables, frames: Iterable[tuple[str | None, Table]]) -> None:
        self._tables = known
        self._records: dict[int, list[tuple[str | None, Table, int]]] = {}
        self._taken: set[tuple[int, int]] = set()
        self.groups: set[str | None] = set()  # that have had an equal tensor
        for group, table in frames:
            digests = tables.given_digests(table.records).tolist()
            for slot in np.flatnonzero(table.records["codec"] != ALIAS).tolist():
                if table.records["size"][slot] >= LEAST_BYTES:
                    self._records.setdefault(digests[slot], []).append((group, table, slot))

    def __bool__(self) -> bool:
        return bool(self._records)

    def take(self, digest: int, dtype: str, allowed: float) -> tuple[Table, int] | None:
        """Return a record that has these values within the allowed error, and has bytes of its own.

        Each is given out once, so that a frame never holds more values than its file could.
        """
        for group, table, slot in self._records.get(digest, ()):
            with contextlib.suppress(DamageError):
                origin = self._tables.origin(place := table.place(slot))
                is_near = place.record.digest == digest or place.record.bound <= allowed
                # The codecs read words, so a chain of another type would not decode.
                is_alike = self._tables.schema(table).tensors[slot].dtype == dtype
                if is_near and is_alike and origin.key not in self._taken:
                    self._taken.add(origin.key)
                    self.groups.add(group)
                    return self._tables.table(origin.table), origin.slot
        return None
