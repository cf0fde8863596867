"""What each rank measures of its pieces, and what that gives for whole tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trajstore._base import dtypes, moments
from trajstore._base.moments import UNKNOWN, Moments
from trajstore._base.types import STATE, WEIGHT, Snapshot
from trajstore._formats.protocol import FrameReader
from trajstore._formats.sharded import part_digests
from trajstore._formats.sharded.layouts import ShardLayout

_MEAN, _STD, _MIN, _MAX, _ZEROS, _NON_FINITE, _UPDATE = range(len(Moments._fields))
Report = dict[str, Any]


def norms(snapshot: Snapshot) -> np.ndarray:
    """Return (norm, size) for each tensor but the state. The norm is 0 unless a float weight."""
    rows = [
        (
            moments.norm(array) if one.role == WEIGHT and dtypes.is_float(one.dtype) else 0,
            array.size,
        )
        for one, array in zip(snapshot.schema.tensors, snapshot.arrays, strict=True)
        if one.role != STATE
    ]
    return np.array(rows, np.float64).reshape(-1, 2)


def scales(layout: ShardLayout, each: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return, for each rank's pieces, the whole tensor's RMS divided by the piece's."""
    whole, sizes = np.zeros(len(layout.specs)), np.array([math.prod(s.shape) for s in layout.specs])
    slots = [layout.slots_by_rank.get(rank, np.zeros(0, int)) for rank in range(len(each))]
    for at, rows in zip(slots, each, strict=True):
        whole[at] = np.hypot(whole[at], rows[:, 0])
    with np.errstate(all="ignore"):
        found = [
            whole[at] / rows[:, 0] * np.sqrt(rows[:, 1] / sizes[at])
            for at, rows in zip(slots, each, strict=True)
        ]
    return [np.where(np.isfinite(one), one, 0.0) for one in found]


def report(frame: FrameReader) -> Report:
    """Return the statistics, bounds, sizes and digests of a part's tensors, except its state."""
    measures, specs = frame.measures(), frame.schema.tensors
    assert measures
    slots = [slot for slot, one in enumerate(specs) if one.role != STATE]
    rows = measures.rows.copy()
    for slot in np.flatnonzero(rows[:, _ZEROS] == UNKNOWN).tolist():
        if specs[slot].role == WEIGHT and (row := measures.inherited(slot)) is not None:
            rows[slot], rows[slot, _UPDATE] = row, 0
    sizes = [math.prod(one.shape) * (1 + one.dtype.startswith("complex")) for one in specs]
    columns = np.array(list(map(frame.bound, range(len(specs))))), np.array(sizes)
    digests = np.stack([measures.digests, measures.given], 1)
    return {"rows": np.column_stack([rows, *columns])[slots], "digests": digests[slots]}


def merge(layout: ShardLayout, reports: Sequence[Report]) -> tuple[np.ndarray, np.ndarray]:
    """Merge the ranks' reports into each whole tensor's moments and bound, and its two digests."""
    count = len(layout.specs)
    rows, digests = np.zeros((count, _UPDATE + 2)), np.zeros((count, 2), np.uint64)
    rows[:, _MIN] = rows[:, _MAX] = np.nan
    total, is_unknown = np.zeros(count), np.zeros(rows.shape, bool)
    with np.errstate(all="ignore"):
        for rank, at in layout.slots_by_rank.items():
            own = reports[rank]["rows"]
            digests[at] += part_digests.of_rank(reports[rank]["digests"], rank)
            is_unknown[at] |= own[:, :-1] == UNKNOWN
            rows[at], total[at] = _with_piece(rows[at], total[at], own)
    rows[total == 0, :_MIN] = np.nan
    for column in (_ZEROS, _UPDATE):
        rows[is_unknown[:, column], column] = UNKNOWN
    owners = [at if one.alias_of is None else one.alias_of for at, one in enumerate(layout.specs)]
    return rows[owners], digests[owners]


def _with_piece(old: np.ndarray, count: np.ndarray, new: np.ndarray) -> tuple[Any, Any]:
    """Merge a piece's figures into those so far, and return them with the new `count`.

    `count` is of the finite elements so far. The last column of `new` is the piece's size.
    """
    added = new[:, -1] - new[:, _NON_FINITE]
    share, rows = np.where(added > 0, added / (count + added), 0), old.copy()
    mean, std = (np.where(added > 0, new[:, column], 0) for column in (_MEAN, _STD))
    rows[:, _MEAN] = old[:, _MEAN] * (1 - share) + mean * share
    within = np.hypot(old[:, _STD] * np.sqrt(1 - share), std * np.sqrt(share))
    rows[:, _STD] = np.hypot(within, (mean - old[:, _MEAN]) * np.sqrt(share * (1 - share)))
    ways = {_MIN: np.fmin, _MAX: np.fmax, _ZEROS: np.add, _NON_FINITE: np.add, _UPDATE: np.hypot}
    for column, way in (ways | {_UPDATE + 1: np.maximum}).items():
        rows[:, column] = way(old[:, column], new[:, column])
    return rows, count + added
