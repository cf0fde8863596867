"""Tensors that are read only when they are needed, so that a frame may be larger than memory."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from trajstore._base import dtypes, memory_use

Read = Callable[[], np.ndarray]
ReadElements = Callable[[int, int], np.ndarray]  # a slice of the flattened tensor


@dataclass(frozen=True, eq=False)
class OnDisk:
    """A tensor that lies in a file or in a live model, or that is computed from such."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Read  # anew each time
    identity: Hashable = None  # equal for tied tensors
    traits: Mapping[str, Any] | None = None  # if it is PyTorch's
    elements: ReadElements | None = None  # if a piece can be read without the rest
    digest: int | None = None  # if it is known without reading
    is_live: bool = False  # training may change it
    stored: Any = None  # the frame's reader and the slot, if it is in an archive

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


Values = np.ndarray | OnDisk


@dataclass(frozen=True)
class LazyArrays(Sequence[np.ndarray]):
    """A stand-in for a snapshot's arrays, which reads some of them on demand and keeps none."""

    values: tuple[Values, ...]

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, slot: Any) -> Any:
        return whole(self.values[slot])


def of_elements(
    dtype: np.dtype, shape: tuple[int, ...], elements: ReadElements, **rest: Any
) -> OnDisk:
    """Describe a tensor by a function that reads any piece of it."""

    def read() -> np.ndarray:
        if len(ranges := spans(count := math.prod(shape), dtype.itemsize)) < 2:
            return elements(0, count).reshape(shape)
        flat = np.empty(count, dtype)
        for start, stop in ranges:
            flat[start:stop] = elements(start, stop)
        return flat.reshape(shape)

    return OnDisk(dtype, shape, read, elements=elements, **rest)


def cast(tensor: OnDisk, dtype: str) -> OnDisk:
    """Return a tensor with its floats rounded to another type."""
    if tensor.dtype == (wanted := dtypes.resolve(dtype)):
        return tensor
    if (elements := tensor.elements) is None:
        return OnDisk(wanted, tensor.shape, lambda: dtypes.cast(tensor.read(), dtype))
    return of_elements(wanted, tensor.shape, lambda a, b: dtypes.cast(elements(a, b), dtype))


def as_arrays(values: Iterable[Values]) -> Sequence[np.ndarray]:
    every: tuple[Any, ...] = tuple(values)
    return LazyArrays(every) if OnDisk in map(type, every) else every


def whole(values: Values) -> np.ndarray:
    return values.read() if isinstance(values, OnDisk) else values


def elements_of(values: Values) -> ReadElements:
    """Return a function that reads pieces. A tensor that has no such way is read whole, once."""
    if isinstance(values, OnDisk) and values.elements:
        return values.elements
    flat = whole(values).reshape(-1)
    return lambda start, stop: flat[start:stop]


def spans(count: int, item_size: int, most_bytes: int = 0) -> list[tuple[int, int]]:
    """Cut so many elements into ranges that may be in memory."""
    step = max((most_bytes or memory_use.BATCH_BYTES) // item_size, 1)
    return [(start, min(start + step, count)) for start in range(0, count, step)]


def pieces(values: Values, most_bytes: int = 0) -> Iterator[np.ndarray]:
    """Yield a tensor's elements as flat arrays."""
    ranges = spans(values.size, values.dtype.itemsize, most_bytes)
    if len(ranges) < 2 or values.dtype.hasobject:
        yield whole(values).reshape(-1)
    else:
        read = elements_of(values)
        yield from (read(start, stop) for start, stop in ranges)


def in_step(a: Values, b: Values) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the same pieces of two tensors of one shape."""
    read_a, read_b = elements_of(a), None if b is a else elements_of(b)
    for start, stop in spans(a.size, max(a.dtype.itemsize, b.dtype.itemsize)):
        first = read_a(start, stop)
        yield first, read_b(start, stop) if read_b else first


def digest_of(values: Values, dtype: str) -> int:
    if isinstance(values, OnDisk) and values.digest is not None:
        return values.digest
    digest = xxhash.xxh3_64()
    for piece in pieces(values):
        digest.update(dtypes.to_bytes(piece, dtype))  # type: ignore[arg-type]
    return digest.intdigest()


def batches(sizes: Sequence[int], most_bytes: int = 0) -> Iterator[range]:
    """Split tensors of these sizes into consecutive ranges that may be in memory together."""
    start = total = 0
    for at, size in enumerate(sizes):
        if total and total + size > (most_bytes or memory_use.BATCH_BYTES):
            yield range(start, at)
            start, total = at, 0
        total += size
    yield range(start, len(sizes))
