"""Choosing the frames to drop, so that the rest stay spread over the run."""

import heapq
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import islice


def least_missed(
    serials: Sequence[int], removable: Collection[int], stands_on: Mapping[int, int]
) -> Iterator[int]:
    """Yield serials in the order in which to drop them. The run's two ends stay densest.

    A frame comes only after all that stand on it.
    """
    last = max(serials[-1], 1)
    places = [math.acos(1 - 2 * serial / last) for serial in serials]
    return _by_smallest_gap(serials, places, removable, stands_on)


def log_spaced(serials: Sequence[int], count: int) -> set[int]:
    """Return `count` positions whose gaps come nearest to growing by a steady factor."""
    if count == 1:
        return {len(serials) - 1}
    order = _by_smallest_gap(serials, [math.log1p(one) for one in serials], set(serials), {})
    gone = set(islice(order, max(len(serials) - count, 0)))
    return {at for at, serial in enumerate(serials) if serial not in gone}


def _by_smallest_gap(
    serials: Sequence[int],
    places: Sequence[float],
    removable: Collection[int],
    stands_on: Mapping[int, int],
) -> Iterator[int]:
    """Keep yielding the frame whose going leaves the smallest gap between its neighbours."""
    count, position = len(serials), {serial: at for at, serial in enumerate(serials)}
    before, after = list(range(-1, count - 1)), list(range(1, count + 1))
    dependents = Counter(stands_on.values())
    waiting: list[tuple[float, int]] = []
    gone: set[int] = set()

    def offer(at: int) -> None:
        if 0 < at < count - 1 and serials[at] in removable and not dependents[serials[at]]:
            heapq.heappush(waiting, (places[after[at]] - places[before[at]], at))

    for at in range(count):
        offer(at)
    while waiting:
        gap, at = heapq.heappop(waiting)
        if at in gone or gap != places[after[at]] - places[before[at]]:
            continue  # it was offered again when a neighbour went
        yield serials[at]
        gone.add(at)
        after[before[at]], before[after[at]] = after[at], before[at]
        changed = {before[at], after[at]}
        if (base := stands_on.get(serials[at])) in position:
            dependents[base] -= 1
            changed.add(position[base])
        for other in changed - gone:
            offer(other)
