"""Waiting for a writer's frames."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from trajstore._formats.protocol import MovedError
from trajstore._formats.stretches.reading import DroppedError
from trajstore._history.history import History
from trajstore._history.stored import StoredFrame
from trajstore.errors import MissingFileError

# The first pause between two looks, and the longest, in seconds. A request costs time and money.
_PAUSES, _PAUSES_IF_REMOTE = (0.002, 0.1), (0.1, 2.0)


def newest_frames(
    history: History, timeout: float | None, use: Callable[[StoredFrame], object]
) -> Iterator[StoredFrame]:
    """Yield the newest frame whenever there is another, after `use` has been called with it.

    It ends once it has waited for `timeout` seconds in vain.
    """
    shown: object = None
    shortest, longest = _PAUSES_IF_REMOTE if history.location.is_url else _PAUSES
    while True:
        end, pause = time.monotonic() + (math.inf if timeout is None else timeout), shortest
        while (frame := _next(history, shown, use)) is None:
            if (left := end - time.monotonic()) <= 0:
                return
            time.sleep(min(pause, left))
            pause = min(1.5 * pause, longest)
        shown = _identity(frame)
        yield frame


def _next(
    history: History, shown: object, use: Callable[[StoredFrame], object]
) -> StoredFrame | None:
    # A writer is replacing the archive, or has made room in it. The next look will tell more.
    with contextlib.suppress(MissingFileError, MovedError, DroppedError):
        history.refresh()
        if (
            len(history)
            and _identity(frame := history.frame(history.group.last_written())) != shown
        ):
            use(frame)
            return frame
    return None


def _identity(frame: StoredFrame) -> object:
    """A fit's last frame may be made exact at its end, and then counts as a new one."""
    return frame.info.id, frame.info.tolerance is None, frame.info.digests[-1:]
