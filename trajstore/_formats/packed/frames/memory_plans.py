"""Which earlier values a writer holds for the next frame, and how much it codes at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trajstore._base import memory_use
from trajstore._base.types import NewFrame

# Up to here it holds two frames, which predict the next better than one. Beyond, about one.
_TWO_FRAMES_BYTES = 512 << 20
_SHARE_WITH_TWO = 0.03


class MemoryPlan(NamedTuple):
    """Masks with an item for each tensor."""

    last: np.ndarray  # its values are held; the others' are read back from the file
    before: np.ndarray  # so are those of the frame before
    batch_bytes: int | None  # None if the whole frame is coded at once

    @property
    def may_have_two(self) -> np.ndarray:
        """Reading back gives the values of both frames."""
        return self.before | ~self.last


def plan(
    frame: NewFrame, sizes: np.ndarray, is_unread: np.ndarray, held_now: Callable[[], int]
) -> MemoryPlan:
    """Divide a writer's memory among tensors of these sizes. One of size 0 is never held."""
    is_lazy, total = frame.snapshot.is_lazy, int(sizes.sum())
    is_spared = sizes.cumsum() - sizes < frame.spared_bytes
    if not is_lazy and frame.max_memory is None and 2 * total < memory_use.LEAST:
        return MemoryPlan(np.ones(len(sizes), bool), ~is_spared, None)
    snapshot = frame.snapshot.held_bytes + frame.other_bytes
    allowance = memory_use.Allowance.of(frame.max_memory, held_now() + snapshot)
    # One that is read in pieces is never in memory whole.
    sizes = np.where(is_unread & (sizes > allowance.batch_bytes), 0, sizes)
    room, ends, total = allowance.for_values - snapshot, sizes.cumsum(), int(sizes.sum())
    if frame.max_memory is None:
        room = min(room, max(_TWO_FRAMES_BYTES, int(total * (1 + _SHARE_WITH_TWO))))
    is_whole = not is_lazy and 2 * total <= room
    last = (ends <= room) & (sizes > 0) & (not frame.is_the_last)
    before = last & (ends <= room - total) & ~is_spared
    return MemoryPlan(last, before, None if is_whole else allowance.batch_bytes)
