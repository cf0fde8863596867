"""Tensors that are read only when they are needed, so that a frame may be larger than memory."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Read = Callable[[], np.ndarray]
BATCH_BYTES = 32 << 20


@dataclass(frozen=True, eq=False)
class OnDisk:
    dtype: np.dtype
    shape: tuple[int, ...]
    read: Read  # anew each time
    identity: Hashable = None  # equal for tied tensors
    traits: Mapping[str, Any] | None = None  # if it is PyTorch's

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class LazyArrays(Sequence[np.ndarray]):
    """A stand-in for a snapshot's arrays, which reads each on demand and keeps none."""

    reads: tuple[Read, ...]

    def __len__(self) -> int:
        return len(self.reads)

    def __getitem__(self, slot: Any) -> Any:
        return self.reads[slot]()


def batches(sizes: Sequence[int]) -> Iterator[range]:
    """Split tensors of these sizes into consecutive ranges that may be in memory together."""
    start = total = 0
    for at, size in enumerate(sizes):
        if total and total + size > BATCH_BYTES:
            yield range(start, at)
            start, total = at, 0
        total += size
    yield range(start, len(sizes))
