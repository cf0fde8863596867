"""Weights anywhere in the plane of a path's two main components."""

import numpy as np

from trajstore._analysis import average, pca, selection
from trajstore._analysis.frame_list import FrameList
from trajstore._analysis.tensor_diff import widen
from trajstore._base import progress as progress_bar
from trajstore._base.types import new_info
from trajstore._history import memory
from trajstore._history.stored import StoredFrame
from trajstore.errors import UsageError


class Plane:
    """Makes the weights at any point of the plane through the first run's last finite frame."""

    def __init__(self, frames: FrameList, path: np.ndarray, names: selection.Patterns) -> None:
        rows = np.flatnonzero(np.isfinite(path).all(1))
        with np.errstate(all="ignore"):
            extents = np.ptp(path[rows], axis=0) if len(rows) > 2 else np.zeros(2)
        if not extents[1] > 1e-6 * extents[0]:
            raise UsageError(
                f"{frames.title}: a plane needs three finite frames that are not on one line. "
                "`plot.interpolation` draws the score along a line."
            )
        in_first = rows[rows < frames.starts[1]]
        row = int(in_first[-1] if len(in_first) else rows[-1])
        last, self._place = next(frames.frames([row])), path[row]
        self._own_names = {
            name: last.schema.tensors[slot].name for name, slot in last.slots.items()
        }
        self._origin = memory.frame_of(
            frames.title,
            last.info,
            last.snapshot().without_state(),
            locations=last.origin.locations,
        )
        chosen = selection.chosen(frames.title, names, [last])
        own = {name: widen(last[name]) for name in pca.floats(last, chosen)}
        self._directions = {name: np.zeros((2, *one.shape), one.dtype) for name, one in own.items()}
        # The coordinates are centred and orthogonal, so each direction is a sum of the frames.
        shares = path[rows] / np.square(path[rows]).sum(0)
        shown = progress_bar.if_slow(frames.frames(rows.tolist()), len(rows), "plane", True)
        for frame, share in zip(shown, shares, strict=True):
            for name, direction in self._directions.items():
                direction += np.multiply.outer(share, widen(frame[name]) - own[name])

    def at(self, x: float, y: float) -> StoredFrame:
        origin, values = self._origin, {}
        for name, direction in self._directions.items():
            start = origin[own := self._own_names[name]]
            found = widen(start) + np.tensordot((x, y) - self._place, direction, 1)
            if average.VARIANCE.search(name) and (start >= 0).all():  # its root will be taken
                found = np.maximum(found, 0)
            values[own] = np.asarray(found).astype(start.dtype), 0.0
        info = new_info(f"({x:.4g}, {y:.4g})")
        return average.in_place_of(origin, origin.origin.title, info, values, {"x": x, "y": y})
