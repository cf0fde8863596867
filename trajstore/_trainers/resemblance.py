"""Whether weights that no frame has exactly were trained on from a run's, or drawn anew.

A fit that Ctrl-C has cut short leaves such weights, and so do pruning and averaging.
"""

import math
from dataclasses import dataclass

import numpy as np

from trajstore._base import dtypes, on_disk
from trajstore._base.types import UNTRAINED, WEIGHT, Snapshot, TensorSpec
from trajstore._formats.sharded import stubs
from trajstore._history.stored import StoredFrame
from trajstore._trainers.setups.weights import spread

_TENSORS, _VALUES = 24, 4096
# Chance gives a correlation of so many standard deviations once in 30,000 times.
_SIGNIFICANT = 4.0


@dataclass(frozen=True)
class Resemblance:
    is_related: bool  # they correlate with the last frame's, which a new random draw does not
    # Unlike the run's own starting point, such as a pretrained model, which correlates too.
    is_nearer_the_last: bool
    # They lie about as near to the last frame as the first does. If the run's start was dropped,
    # only this tells them from that, which is then far from both.
    is_within_reach: bool


def can_compare(start: Snapshot) -> bool:
    return not stubs.is_stub(start.schema)


def measure(first: StoredFrame, last: StoredFrame, start: Snapshot) -> Resemblance:
    """Compare starting weights with a run's last frame, where training has changed that."""
    products = freedom = nearer = moved = near = 0.0
    for at_first, at_last, at_start in spread(_trained_slots(first, last, start), _TENSORS):
        ours = on_disk.elements_of(start.values[at_start])(0, _VALUES).astype(np.float64)
        theirs = _values(last, at_last)
        before = theirs if at_first is None else _values(first, at_first)
        kept = (ours != 0) & np.isfinite(ours + theirs + before)  # pruning leaves zeros
        ours, theirs, before = ours[kept], theirs[kept], before[kept]
        if len(ours) > 1 and ours.std() and theirs.std():
            products += (len(ours) - 1) * np.corrcoef(ours, theirs)[0, 1]
            freedom += len(ours) - 1
        moved += np.count_nonzero(theirs != before)
        nearer += np.count_nonzero(np.abs(ours - theirs) < np.abs(ours - before))
        near += np.count_nonzero(np.abs(ours - theirs) < 2 * np.abs(theirs - before))
    correlation = min(products / freedom, 1 - 1e-12) if freedom > 2 else 0.0
    is_related = correlation > 0.5 and math.atanh(correlation) * (freedom - 2) ** 0.5 > _SIGNIFICANT
    return Resemblance(bool(is_related), not moved or nearer > 0.55 * moved, near > 0.5 * moved)


def _values(frame: StoredFrame, slot: int) -> np.ndarray:
    count = min(math.prod(frame.schema.tensors[slot].shape), _VALUES)
    return frame.reader.read_elements(slot, 0, count).astype(np.float64)


def _trained_slots(
    first: StoredFrame, last: StoredFrame, start: Snapshot
) -> list[tuple[int | None, int, int]]:
    """Pair the tensors that training has changed: their slots in the two frames and the start."""
    of_first, of_last, of_start = (_places(one.schema.tensors) for one in (first, last, start))
    found = []
    for place in (place for place in of_last if place in of_start):
        at_first, at_last = of_first.get(place), of_last[place]
        can_tell = at_first is not None and first.index != last.index and not last.reader.is_sharded
        is_frozen = can_tell and (
            first.reader.given_digest(at_first or 0) == last.reader.given_digest(at_last)
        )
        if not is_frozen:
            found.append((at_first, at_last, of_start[place]))
    return found


def _places(specs: tuple[TensorSpec, ...]) -> dict[tuple[str, tuple[int, ...]], int]:
    return {
        (spec.key, spec.shape): slot
        for slot, spec in enumerate(specs)
        if spec.role == WEIGHT and dtypes.is_float(spec.dtype) and not UNTRAINED.search(spec.name)
    }
