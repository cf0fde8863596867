"""Which earlier frame of its stretch a frame is coded as a difference from.

Exact frames each stand on the one before. Frames with an error cannot be coded again without a
further error, so one can be dropped only if no other stands on it. They form a tree in which three
of every four are soon free to go.
"""

from collections.abc import Callable
from typing import NamedTuple

from trajstore._base import limits
from trajstore._base.types import FrameInfo

_BRANCHES = 4
_LONGEST_TREE = _BRANCHES**3


class Link(NamedTuple):
    """The place for a chain's next frame."""

    turn: int
    serial: int  # of the frame that it stands on
    base: FrameInfo


def next_link(
    serial: int, look_up: Callable[[int], FrameInfo | None], is_lossy: bool, interval: int | None
) -> Link | None:
    """Return the place after the frame at `serial`, or None if its chain cannot go on."""
    last = found = look_up(serial)
    if last is None or not last.may_move or last.location.turn is None:
        return None
    turn, step = last.location.turn + 1, 1
    if turn >= (_LONGEST_TREE if is_lossy else (interval or limits.USUAL_KEYFRAME_INTERVAL) - 1):
        return None
    while is_lossy and turn % (step * _BRANCHES) == 0:
        step *= _BRANCHES
    while found and found.may_move and found.location.name == last.location.name:
        if found.location.turn is not None and found.location.turn <= turn - step:
            return Link(turn, serial, found)
        if found.location.on is None or found.location.on >= serial:
            break
        found = look_up(serial := found.location.on)
    return None
