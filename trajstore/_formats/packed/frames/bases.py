"""Choosing the earlier values that each new tensor is a delta of."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base.types import TensorSpec
from trajstore._formats.codec.kinds import CHUNK_BYTES, RAW
from trajstore._formats.packed.frames.plans import lineage
from trajstore._formats.packed.frames.tables import (
    IN_BASE,
    RECORD,
    SAME,
    Table,
    Tables,
    given_digests,
)
from trajstore._formats.packed.log.pages import Ref
from trajstore.errors import DamageError


class Past(NamedTuple):
    """The record, in the frame before, that holds the values of each of a new frame's tensors."""

    tables: list[Ref]  # what the table numbers in the other two stand for
    places: np.ndarray  # a table's number, and a slot
    records: np.ndarray  # of codec ALIAS or SAME where there is none


def matching_slots(old: Sequence[TensorSpec], new: Sequence[TensorSpec]) -> np.ndarray:
    """Return, for each new tensor, the old slot that holds its previous values, or -1."""
    slots = {
        (lineage(spec), spec.dtype, spec.shape): slot if spec.alias_of is None else spec.alias_of
        for slot, spec in enumerate(old)
    }
    return np.array([slots.get((lineage(one), one.dtype, one.shape), -1) for one in new], int)


def find_past(tables: Tables, previous: Table | None, slots: np.ndarray) -> Past:
    past = Past([], np.zeros((len(slots), 2), int), np.zeros(len(slots), RECORD))
    if previous:
        past.tables.append(previous.ref)
        past.places[:, 1] = slots
        _take(past, previous, slots >= 0)
        unchanged = past.records["codec"] == SAME
        past.places[unchanged] = past.records["bases"][unchanged, 0]
        for number in set(past.places[unchanged, 0].tolist()):
            # Old damage must not spread to new frames.
            with contextlib.suppress(DamageError, IndexError):
                table = tables.table(past.tables[number])
                _take(past, table, unchanged & (past.places[:, 0] == number))
    return past


def _take(past: Past, table: Table, which: np.ndarray) -> None:
    records = table.records[past.places[which, 1]]
    records["bases"][:, :, 0] += len(past.tables)
    past.records[which] = records
    past.tables.extend(table.bases)


def stand_on(past: Past, at: int, table: Table, slot: int) -> None:
    """Let a record of any table take the place of one tensor's past."""
    record = table.place(slot).record
    past.places[at], past.records[at] = (len(past.tables), slot), table.records[slot]
    past.tables.append(table.ref)
    if record.bases:
        past.records["bases"][at, 0, 0] = len(past.tables)
        past.tables.append(record.bases[0][0])


def choose_bases(
    new: np.ndarray, allowed: np.ndarray, old: np.ndarray, most_depth: int, on_base_model: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three masks: the records that have a past, are unchanged, and can be deltas.

    A record's bound is the error that its values came with, plus the one that is `allowed` now.
    """
    found = (old["codec"] > SAME) & (old["size"] == new["size"])
    is_as_given = old["digest"] == new["digest"]
    is_as_near = (old["bound"] <= allowed) | ((old["bound"] == new["bound"]) & (allowed > 0))
    same = found & (given_digests(old) == new["digest"]) & (is_as_given | is_as_near)
    can_lean = (old["depth"] < most_depth - 1) & (old["chunk_bytes"] == CHUNK_BYTES)
    if not on_base_model:
        can_lean &= old["codec"] != IN_BASE
    return found, same, found & ~same & can_lean & (new["codec"] != RAW)


def name_bases(records: np.ndarray, past: Past) -> list[Ref]:
    """Fill in each record's bases, up to its `base_count`. Return the tables that they refer to."""
    bases = np.stack([past.places, past.records["bases"][:, 0]], 1)
    is_used = records["base_count"][:, None] > np.arange(2)
    numbers: dict[Ref, int] = {}
    renumbered = np.zeros(len(past.tables), int)
    for old in sorted(set((used := bases[is_used, 0]).tolist())):
        renumbered[old] = numbers.setdefault(past.tables[old], len(numbers))
    bases[is_used, 0] = renumbered[used]
    records["bases"] = bases * is_used[:, :, None]
    return list(numbers)
