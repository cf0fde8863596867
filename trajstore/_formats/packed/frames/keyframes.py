"""Where keyframes go. Unless an interval is given, that follows from what a chain costs to read.

A step that changes most elements costs as much as a keyframe, and 32 of those make a chain. A
sparse step counts for less. Its chain ends once it has about a keyframe's bytes, or takes as long
to decode as 32 other steps, whichever comes first.
"""

from dataclasses import dataclass

import numpy as np

from trajstore._base.limits import USUAL_KEYFRAME_INTERVAL
from trajstore._formats.packed.frames.tables import SAME, Table

# So that the tables of a whole chain stay in a reader's cache.
_MOST_FRAMES = 240
_KEYFRAME_SHARE = 2 / 3  # of its raw size, that a keyframe takes
# All other costs are in the bytes that can be decoded in the same time.
_SPARSE_SHARE = 1 / 12  # of its size, that a sparse chunk costs
_TABLE_COST, _RECORD_COST, _REQUEST_COST = 256 << 10, 2 << 10, 64 << 20


def next_distance(previous: Table | None, interval: int | None) -> int:
    """Return a new frame's distance from its keyframe, which is 0 if it is to be one."""
    if previous is None or previous.since_keyframe + 1 >= (interval or _MOST_FRAMES):
        return 0
    is_full = interval is None and previous.chain_cost + 1 >= USUAL_KEYFRAME_INTERVAL
    return 0 if is_full else previous.since_keyframe + 1


def most_depth(distance: int, interval: int | None) -> int:
    """Return the length that no tensor's chain may reach.

    A tensor that is unchanged in a keyframe keeps its chain, so keyframes alone do not bound it.
    """
    return distance and (interval or max(USUAL_KEYFRAME_INTERVAL, distance + 2))


@dataclass
class SparseChunks:
    """Those of a frame that is being written."""

    size: int = 0  # as decoded
    stored: int = 0

    def add(self, size: int, stored: int) -> None:
        self.size, self.stored = self.size + size, self.stored + stored

    def step_cost(self, records: np.ndarray, has_slow_requests: bool) -> float:
        """Return what the frame costs to read, as a share of what it would without such chunks."""
        if not self.size:
            return 1
        whole = int(records["size"][records["codec"] > SAME].sum())
        whole += _TABLE_COST + _RECORD_COST * len(records) + _REQUEST_COST * has_slow_requests
        by_bytes = self.stored * USUAL_KEYFRAME_INTERVAL / _KEYFRAME_SHARE
        cost = min(self.size, max(self.size * _SPARSE_SHARE, by_bytes))
        return 1 - (self.size - cost) / whole
