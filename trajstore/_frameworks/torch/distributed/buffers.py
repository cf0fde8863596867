"""Reusing an earlier frame's memory for the next copy. Fresh pages cost half a copy more."""

import weakref
from collections import defaultdict

import numpy as np

from trajstore._base import dtypes


class Buffers:
    def __init__(self) -> None:
        self._free: dict[int, list[np.ndarray]] = defaultdict(list)

    def empty(self, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
        free = self._free[size := dtypes.byte_size(dtype, shape)]
        memory = free.pop() if free else np.empty(size, np.uint8)
        # Every view of `lent` refers to that, and not to the memory below it.
        lent = np.frombuffer(memory.data, np.uint8)
        weakref.finalize(lent, free.append, memory).atexit = False
        return lent.view(dtypes.resolve(dtype)).reshape(shape)

    def drop_unused(self) -> None:
        for free in self._free.values():
            free.clear()
