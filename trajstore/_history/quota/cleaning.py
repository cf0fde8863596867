"""Choosing the next step that makes room: fading first, and dropping only after that."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from trajstore._history.quota import fading, spread
from trajstore._history.quota.inventory import Run, Stretch
from trajstore._history.quota.rewriting import Rewrite

# Of the quota. A stretch is rewritten whole, so about this much must always be free.
STRETCH_SHARE = 1 / 8
# Its first frame that stays may grow, as it no longer stands on the one before.
GROWTH = 1.1
# Of an exact frame's size, what it takes at the finest level and at the coarsest, with a margin.
_FINE_SHARE, _COARSE_SHARE = 0.6, 0.3


@dataclass(frozen=True)
class Step:
    run: Run
    stretches: Sequence[Stretch]
    do: Callable[[Rewrite], object]
    drops: bool = False
    is_last_resort: bool = False

    @property
    def name(self) -> tuple[object, ...]:
        """What tells it from other steps, so that one that has failed is not tried again."""
        return self.drops, self.is_last_resort, *(one.name for one in self.stretches)


def working_room(runs: Sequence[Run], max_tolerance: float) -> int:
    """Return the room that a step may need. A stretch of one frame can go without any."""
    alone = _COARSE_SHARE * bool(max_tolerance)
    every = (one for run in runs for one in run.stretches)
    return int(
        max((one.size * (GROWTH if len(one.frames) > 1 else alone) for one in every), default=0)
    )


def steps(runs: Sequence[Run], max_size: int, max_tolerance: float, free: float) -> Iterator[Step]:
    """Yield the steps that would make room, with the one that loses least first."""
    for stretch in to_fade(runs, max_tolerance):
        yield fade(stretch, None, stretch.run.rules.tolerance_within(max_tolerance), free)
    largest_first = sorted(runs, key=lambda run: -run.size)
    for run in largest_first:
        yield from _thinnings(run, STRETCH_SHARE * max_size)
    for run in largest_first:
        yield from _emptyings(run)


def to_fade(runs: Sequence[Run], max_tolerance: float) -> list[Stretch]:
    """List the stretches that can become coarser: the finest first, and of those the oldest."""

    def order(stretch: Stretch) -> tuple[float, float]:
        # Fading the latest frame's stretch takes a copy of that frame, and the next will free it.
        is_latest = next(reversed(stretch.run.frames)) in stretch.frames
        first = stretch.frames[stretch.may_fade[0]]
        return math.inf if is_latest else first.location.level, first.time or 0

    def can_fade(stretch: Stretch) -> bool:
        most = stretch.run.rules.tolerance_within(max_tolerance)
        return not stretch.is_fixed and stretch.level is not None and stretch.level < most

    return sorted(filter(can_fade, (one for run in runs for one in run.stretches)), key=order)


def fade(stretch: Stretch, level: float | None, max_tolerance: float, free: float) -> Step:
    """Return the step that brings a stretch to a level, by default the next."""
    run, own, first = stretch.run, stretch.level or 0.0, stretch.may_fade[0]
    faded = (
        at
        for at, info in run.frames.items()
        if at < first and info.may_move and info.location.level
    )
    after = max(faded, default=None)
    before = 0.0 if after is None else run.frames[after].location.level
    if level is None:
        given = 0.0 if own else max(stretch.frames[at].tolerance or 0 for at in stretch.may_fade)
        level = fading.level_after(own or given, max_tolerance)
        # Where the frames before are coarser already, the levels between would be wasted work.
        level = max(level, min(before, max_tolerance))
        level = level if free >= _FINE_SHARE * stretch.size else max_tolerance
    # What is added to a stretch cannot be taken back, so that must be sure to fit and to pay.
    if after is not None:
        place = run.frames[after].location
        is_its_last = all(
            at <= after for one in run.stretches if one.name == place.name for at in one.frames
        )
        needed = stretch.size * (_COARSE_SHARE if level == max_tolerance and not own else 1)
        is_sure = needed <= free and (own or not stretch.is_lossy)
        after = (
            after
            if is_its_last and is_sure and before == level and place.name != stretch.name
            else None
        )
    return Step(run, [stretch], lambda rewrite: rewrite.fade(stretch, level, max_tolerance, after))


def _drop_order(run: Run, with_bases: bool) -> Iterator[int]:
    free = [one for one in run.stretches if not one.is_fixed]
    lossy = (one.frames.items() for one in free if with_bases and one.is_lossy)
    stands_on = {
        at: info.location.on
        for frames in lossy
        for at, info in frames
        if info.location.on is not None
    }
    removable = {serial for one in free for serial in one.may_go}
    return spread.least_missed(list(run.frames), removable, stands_on) if removable else iter(())


def _thinnings(run: Run, most_bytes: float) -> Iterator[Step]:
    """Yield steps towards a run of half as many frames, with the one that drops most first.

    Dropping fewer at a time would have the others rewritten too often.
    """
    count = max(sum(len(one.may_go) for one in run.stretches) // 2, 1)
    order = {at: turn for turn, at in enumerate(islice(_drop_order(run, True), count))}

    def worth(window: Sequence[Stretch]) -> tuple[float, int]:
        serials = [serial for one in window for serial in one.frames]
        turns = [order[serial] for serial in serials if serial in order]
        return -len(turns) / len(serials), min(turns, default=0)

    whole = [[one] for one in run.stretches if one.frames.keys() <= order.keys()]
    for window in (*sorted(whole, key=worth), *sorted(_windows(run, most_bytes), key=worth)):
        if dropped := {serial for one in window for serial in one.frames if serial in order}:
            yield thin(run, window, dropped)


def thin(run: Run, stretches: Sequence[Stretch], dropped: set[int]) -> Step:
    return Step(run, stretches, lambda rewrite: rewrite.thin(stretches, dropped), bool(dropped))


def _windows(run: Run, most_bytes: float) -> list[list[Stretch]]:
    """Join neighbouring stretches that are alike, for as long as they would fit in one."""
    windows: list[list[Stretch]] = []
    for stretch in (one for one in run.stretches if one.may_go and not one.is_fixed):
        last = windows[-1] if windows else []
        fits = sum(one.size for one in last) + stretch.size <= most_bytes
        if (
            last
            and fits
            and last[0].is_lossy == stretch.is_lossy
            and _has_parts(last[0]) == _has_parts(stretch)
        ):
            last.append(stretch)
        else:
            windows.append([stretch])
    return windows


def _has_parts(stretch: Stretch) -> bool:
    return any(info.location.has_parts for info in stretch.frames.values())


def _emptyings(run: Run) -> Iterator[Step]:
    """Yield the last resort, for when there is no room to thin a stretch: all of it goes."""
    order = {serial: turn for turn, serial in enumerate(_drop_order(run, False))}
    stretches = [one for one in run.stretches if one.may_go and not one.is_fixed]
    for stretch in sorted(stretches, key=lambda one: max(order.get(at, 0) for at in one.may_go)):
        step = thin(run, [stretch], set(stretch.may_go))
        yield replace(step, is_last_resort=True)
