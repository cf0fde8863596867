"""A frame's tensors as chunks: floats by the kernel, and the rest by NumPy."""

import functools
import struct
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import dtypes, limits, moments, threads
from trajstore._base.types import checksum
from trajstore._codec import native
from trajstore._codec.kinds import BOUNDED, CHUNK_BYTES, E5, ITEM_SIZES, MODELLED, RAW, kind_of
from trajstore._codec.reference import bounded, lossless

_CODED = struct.Struct("<3Q7d")
_LEAST_ROW = 32


class Tensor(NamedTuple):
    """All arrays are flat bytes."""

    codec: int
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray  # an error leaves in it the values that a reader will get
    bases: Sequence[np.ndarray] = ()  # newest first
    allowed: float = 0.0  # the error
    measure: bool = False
    before: np.ndarray | None = None  # what the update is measured from


class Chunk(NamedTuple):
    tensor: int  # its position
    length: int
    checksum: int
    bases_used: int
    measured: Sequence[moments.Piece]


Batch = tuple[bytes | memoryview, list[Chunk]]  # chunks, end to end
_Part = tuple[int, Tensor, int, int]  # a tensor with its position, and a range of its bytes


def encode_frame(tensors: Sequence[Tensor]) -> Iterator[Batch]:
    """Each tensor's chunks follow each other. They come as they are ready, so few are in memory."""
    waves: list[list[_Part]] = []
    others: list[_Part] = []
    room, wave_bytes = 0, threads.wave_bytes()
    for number, one in enumerate(tensors):
        start, size = 0, one.data.size
        if native.kernel and one.codec in (RAW, MODELLED) and kind_of(one.dtype) is not None:
            while start < size:
                if room <= 0:
                    waves.append([])
                    room = wave_bytes
                stop = min(size, start + room + -room % CHUNK_BYTES)
                waves[-1].append((number, one, start, stop))
                room, start = room - (stop - start), stop
        else:
            starts = range(0, size, CHUNK_BYTES)
            others += [(number, one, at, min(size, at + CHUNK_BYTES)) for at in starts]
    yield from threads.in_waves(_encode_wave, waves)
    if others:
        yield from threads.ordered_map(_encode_chunk, others, [b - a for _, _, a, b in others])


def _encode_wave(parts: list[_Part], thread_count: int) -> Batch:
    assert native.kernel
    asked = [_for_kernel(one, start, stop) for _, one, start, stop in parts]
    size = sum([stop - start for _, _, start, stop in parts])
    out = np.empty(size + size // CHUNK_BYTES + len(parts), np.uint8)
    rows = _CODED.iter_unpack(native.kernel.encode(asked, out, thread_count))
    chunks, end = [], 0
    for number, one, start, stop in parts:
        for at in range(start, stop, CHUNK_BYTES):
            length, digest, used, count, mean, std, low, high, zeros, update = next(rows)
            if count:
                measured = [(int(count), moments.Moments(mean, std, low, high, zeros, 0, update))]
            else:
                measured = _measure(one, at)
            chunks.append(Chunk(number, length, digest, used, measured))
            end += length
    return out.data[:end], chunks


def _for_kernel(one: Tensor, start: int, stop: int) -> tuple[Any, ...]:
    kind = kind_of(one.dtype)
    assert kind is not None
    last, before, *_ = *one.bases, None, None
    arrays = [one.data, last, before, one.before]
    if stop - start < one.data.size:
        arrays = [None if array is None else array[start:stop] for array in arrays]
    place = _row_length(one.shape) * (2 if "complex" in one.dtype else 1), start // ITEM_SIZES[kind]
    floats = _every_value(one.dtype) if kind <= E5 else None
    return kind, *arrays, one.allowed, *place, one.codec == RAW, one.measure, floats


@functools.lru_cache(maxsize=1024)
def _row_length(shape: tuple[int, ...]) -> int:
    """The last axes, of which a convolution's kernel has several short ones."""
    length = 1
    for side in reversed(shape):
        length *= side if length < _LEAST_ROW else 1
    return length


@functools.cache
def _every_value(dtype: str) -> np.ndarray:
    return np.arange(256, dtype=np.uint8).view(dtypes.resolve(dtype)).astype(np.float32)


def _encode_chunk(part: _Part) -> Batch:
    number, tensor, start, stop = part
    data, *bases = (whole[start:stop] for whole in (tensor.data, *tensor.bases))
    if tensor.codec == RAW:
        chunk, used = data.tobytes(), 0
    elif tensor.codec == BOUNDED:
        chunk, used = bounded.encode(data, tensor.dtype, bases, tensor.allowed)
    else:
        chunk, used = lossless.encode(data, tensor.dtype, bases)
    if not used:
        # Padding lets a reader refuse any size that the file is too small to hold.
        chunk = chunk.ljust(-(-data.size // limits.EXPANSION), b"\0")
    return chunk, [Chunk(number, len(chunk), checksum(chunk), used, _measure(tensor, start))]


def _measure(tensor: Tensor, start: int) -> list[moments.Piece]:
    """Only after coding: under a tolerance, the data have then become what a reader gets."""
    if not tensor.measure:
        return []
    dtype, part = dtypes.resolve(tensor.dtype), slice(start, start + CHUNK_BYTES)
    before = None if tensor.before is None else tensor.before[part].view(dtype)
    return moments.pieces(tensor.data[part].view(dtype), before)
