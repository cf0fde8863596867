"""Reusing an earlier frame's memory for the next. Fresh pages cost more than copying into them."""

import contextlib
import contextvars
import math
import weakref
from collections.abc import Iterator

import numpy as np

# The allocator keeps smaller blocks for reuse by itself.
LEAST_BYTES = 256 << 10

_lender: contextvars.ContextVar["Buffers | None"] = contextvars.ContextVar("lender", default=None)


class Buffers:
    """Lends memory, and takes it back once the last array that views it is gone."""

    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = {}  # by size
        self.most_bytes = 0  # that it keeps unused
        self._taken = 0

    def take(self, size: int) -> np.ndarray:
        try:
            memory = self._free[size].pop()
        except LookupError:
            memory = np.empty(size, np.uint8)
        self._taken += size
        # Every view of `lent` refers to that, and not to the memory below it.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, _give_back, weakref.ref(self), memory).atexit = False
        return lent

    def free_bytes(self) -> int:
        return sum(size * len(free) for size, free in self._free.copy().items())

    def close(self) -> None:
        """Free what is unused, and take nothing back for now."""
        self._free, self.most_bytes = {}, 0

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Serve `empty` in this block. Afterwards it keeps only enough for another such block."""
        before, self._taken = _lender.set(self), 0
        try:
            yield
        finally:
            _lender.reset(before)
            self._free, self.most_bytes = {}, self._taken


def _give_back(owner: "weakref.ref[Buffers]", memory: np.ndarray) -> None:
    if (buffers := owner()) and buffers.free_bytes() + memory.size <= buffers.most_bytes:
        buffers._free.setdefault(memory.size, []).append(memory)


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return a new array, in reused memory if this is called within `Buffers.lending`."""
    size = math.prod(shape) * dtype.itemsize
    if size < LEAST_BYTES or dtype.hasobject or (lender := _lender.get()) is None:
        return np.empty(shape, dtype)
    return lender.take(size).view(dtype).reshape(shape)
