"""An open file that tensors are read from later, even if a trainer has pruned it by then."""

import os
import threading
import weakref
from pathlib import Path

import numpy as np


class InputFile:
    def __init__(self, path: Path) -> None:
        self._file, self._lock = open(path, "rb"), threading.Lock()  # noqa: SIM115
        self.size = os.fstat(self._file.fileno()).st_size
        weakref.finalize(self, self._file.close)

    def read(self, offset: int, size: int) -> np.ndarray:
        if not 0 <= offset <= offset + size <= self.size:
            raise ValueError(f"it ends at byte {self.size:,}, before {offset + size:,}")
        data = np.empty(size, np.uint8)
        with self._lock:
            self._file.seek(offset)
            if self._file.readinto(data.data) != size:
                raise ValueError("it was cut short while it was read")
        return data
