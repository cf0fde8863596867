"""Looking at the calls that are under way, for what a framework does not tell its callbacks."""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType


def callers() -> Iterator[FrameType]:
    """Yield this thread's calls, from the innermost outwards."""
    return _outwards(inspect.currentframe())


def calls_of_all_threads() -> Iterator[FrameType]:
    for innermost in sys._current_frames().values():
        yield from _outwards(innermost)


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back
