"""Encoding a frame's tensors as chunks: floats by the kernel, and the rest by NumPy."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import dtypes, limits, moments, threads
from trajstore._base.types import checksum
from trajstore._formats.codec import native
from trajstore._formats.codec.kinds import (
    BOUNDED,
    CHUNK_BYTES,
    E5,
    ITEM_SIZES,
    MODELLED,
    RAW,
    kind_of,
)
from trajstore._formats.codec.reference import bounded, lossless

# A chunk, as in module.c. `tensor` is a position, and `count` that of the finite elements measured.
# `sparse_bytes` is its decoded size if it lists its changes, and else 0.
CODED = np.dtype(
    [
        *((name, "<u8") for name in ("tensor", "length", "checksum", "bases_used", "sparse_bytes")),
        ("count", "<f8"),
        ("moments", "<f8", len(moments.Moments._fields)),
    ]
)
_LEAST_ROW = 32


class Tensor(NamedTuple):
    """A tensor to encode, with its bases and settings. All its arrays are flat bytes."""

    codec: int
    dtype: str
    shape: tuple[int, ...]
    data: np.ndarray  # an error leaves in it the values that a reader will get
    bases: Sequence[np.ndarray] = ()  # newest first
    allowed: float = 0.0  # the error
    measure: bool = False
    before: np.ndarray | None = None  # what the update is measured from
    offset: int = 0  # of these bytes in the tensor, if they are a piece of it
    known: np.ndarray | None = None  # the count and the moments of each chunk of `before`


Batch = tuple[bytes | memoryview, np.ndarray]  # chunks, end to end, and a CODED for each
_Part = tuple[int, Tensor, int, int]  # a tensor with its position, and a range of its bytes


def encode_frame(tensors: Sequence[Tensor]) -> Iterator[Batch]:
    """Yield batches of encoded chunks as they become ready, so that few are in memory.

    Each tensor's chunks follow each other.
    """
    waves: list[list[_Part]] = []
    others: list[_Part] = []
    room, wave_bytes = 0, threads.wave_bytes()
    for number, one in enumerate(tensors):
        start, size = 0, len(one.data)
        if native.kernel and one.codec in (RAW, MODELLED) and kind_of(one.dtype) is not None:
            while start < size:
                if room <= 0:
                    waves.append([])
                    room = wave_bytes
                stop = size if size <= room else min(size, start + room + -room % CHUNK_BYTES)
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
    coded = np.frombuffer(native.kernel.encode(asked, out, thread_count), CODED).copy()
    positions = coded["tensor"].astype(int)
    for i in np.flatnonzero(coded["count"] == 0).tolist():
        _, one, start, _ = parts[positions[i]]
        start += (i - int(positions.searchsorted(positions[i]))) * CHUNK_BYTES
        coded["count"][i], coded["moments"][i] = _measure(one, start)
    coded["tensor"] = np.array([part[0] for part in parts])[positions]
    return out.data[: int(coded["length"].sum())], coded


def _for_kernel(one: Tensor, start: int, stop: int) -> tuple[Any, ...]:
    codec, dtype, shape, data, bases, allowed, measure, past, offset, known = one
    kind, row_length, floats = _describe(dtype, shape)
    last, before = bases[0] if bases else None, bases[1] if len(bases) > 1 else None
    if stop - start < len(data):
        data = data[start:stop]
        last, before, past = (None if it is None else it[start:stop] for it in (last, before, past))
        known = None if known is None else known[start // CHUNK_BYTES : -(-stop // CHUNK_BYTES)]
    first = (offset + start) // ITEM_SIZES[kind]
    return (
        kind,
        data,
        last,
        before,
        past,
        allowed,
        row_length,
        first,
        codec == RAW,
        measure,
        floats,
        known,
    )


@functools.lru_cache(maxsize=1024)
def _describe(dtype: str, shape: tuple[int, ...]) -> tuple[int, int, np.ndarray | None]:
    """Return a tensor's kind of float, its row length, and all 256 values of a one-byte float."""
    kind, length = kind_of(dtype), 1
    assert kind is not None
    for side in reversed(shape):  # a convolution's kernel ends in several short axes
        length *= side if length < _LEAST_ROW else 1
    return (
        kind,
        length * (2 if "complex" in dtype else 1),
        _every_value(dtype) if kind <= E5 else None,
    )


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
    row = number, len(chunk), checksum(chunk), used, 0, *_measure(tensor, start)
    return chunk, np.array([row], CODED)


def _measure(tensor: Tensor, start: int) -> moments.Piece:
    """Return the statistics of the chunk at `start`.

    Call this only after coding: under a tolerance, the data have then become what a reader gets.
    """
    if not tensor.measure:
        return 0, moments.Moments()
    dtype, part = dtypes.resolve(tensor.dtype), slice(start, start + CHUNK_BYTES)
    before = None if tensor.before is None else tensor.before[part].view(dtype)
    pieces = moments.pieces(tensor.data[part].view(dtype), before)
    return sum(count for count, _ in pieces), moments.merge(pieces)
