"""A frame's tensors as chunks, on as many threads as are worth it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trajstore._base import dtypes, limits, moments, threads
from trajstore._base.types import checksum
from trajstore._codec.reference import bounded, lossless

RAW, LOSSLESS, BOUNDED = 2, 3, 4
CHUNK_BYTES = 512 << 10


class Tensor(NamedTuple):
    """All arrays are flat bytes."""

    codec: int
    dtype: str
    data: np.ndarray  # BOUNDED leaves in it the values that a reader will get
    bases: Sequence[np.ndarray] = ()  # newest first
    allowed: float = 0.0  # the error of BOUNDED
    measure: bool = False
    before: np.ndarray | None = None  # what the update is measured from


class Chunk(NamedTuple):
    data: bytes
    checksum: int
    bases_used: int
    measured: list[moments.Piece]


def encode_frame(tensors: Sequence[Tensor]) -> Iterator[Chunk]:
    """Each tensor's chunks in turn. They come as they are ready, so few are in memory at once."""
    tasks = [(one, start) for one in tensors for start in range(0, one.data.size, CHUNK_BYTES)]
    sizes = [min(CHUNK_BYTES, one.data.size - start) for one, start in tasks]
    return threads.ordered_map(_encode_chunk, tasks, sizes)


def _encode_chunk(task: tuple[Tensor, int]) -> Chunk:
    tensor, start = task
    data, *bases = (whole[start : start + CHUNK_BYTES] for whole in (tensor.data, *tensor.bases))
    if tensor.codec == RAW:
        chunk, used = data.tobytes(), 0
    elif tensor.codec == BOUNDED:
        chunk, used = bounded.encode(data, tensor.dtype, bases, tensor.allowed)
    else:
        chunk, used = lossless.encode(data, tensor.dtype, bases)
    if not used:
        # Padding lets a reader refuse any size that the file is too small to hold.
        chunk = chunk.ljust(-(-data.size // limits.EXPANSION), b"\0")
    measured = []
    if tensor.measure:  # only now: under a tolerance, `data` has become what a reader gets
        dtype, old = dtypes.resolve(tensor.dtype), tensor.before
        before = None if old is None else old[start : start + CHUNK_BYTES].view(dtype)
        measured = moments.pieces(data.view(dtype), before)
    return Chunk(chunk, checksum(chunk), used, measured)
