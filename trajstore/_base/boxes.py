"""A rectangular part of a tensor, such as one rank holds."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Box(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.start, self.shape, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        pairs = zip(self.slices, other.slices, strict=True)
        spans = [(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs]
        if any(start >= stop for start, stop in spans):
            return None
        return Box(tuple(start for start, _ in spans), tuple(stop - at for at, stop in spans))

    def within(self, outer: "Box") -> "Box":
        return Box(tuple(a - b for a, b in zip(self.start, outer.start, strict=True)), self.shape)


def fill_exactly(boxes: Sequence[Box], shape: Sequence[int]) -> bool:
    """Return whether the boxes cover a tensor of this shape, with no gap and no overlap."""
    whole = Box.whole(shape)
    if sum(one.size for one in boxes) != whole.size or any(b.overlap(whole) != b for b in boxes):
        return False
    starts = np.array([one.start for one in boxes], np.int64)
    stops = starts + np.array([one.shape for one in boxes], np.int64)
    return not any(
        ((starts[:at] < stops[at]) & (starts[at] < stops[:at])).all(axis=1).any()
        for at in range(1, len(boxes))
    )
