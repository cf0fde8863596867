"""Copying a large array at the memory's full speed."""

import numpy as np

from trajstore._base import buffers, dtypes, threads
from trajstore._formats.codec import native

# A smaller array is better left in the processor's cache, where it is about to be read.
_LARGE_BYTES = 2 << 20


def own_copy(array: np.ndarray) -> np.ndarray:
    """Return a contiguous copy in native byte order, in reused memory if any is being lent."""
    if not array.dtype.isnative or array.dtype.kind == "T":
        return dtypes.own_copy(array)
    if array.nbytes < buffers.LEAST_BYTES or array.dtype.hasobject or not array.flags.c_contiguous:
        return array.copy()
    copy = buffers.empty(array.shape, array.dtype)
    out, data = (one.reshape(-1).view(np.uint8) for one in (copy, array))
    if native.kernel and array.nbytes >= _LARGE_BYTES:
        native.kernel.copy(out, data, threads.thread_count())
    else:
        out[:] = data
    return copy
