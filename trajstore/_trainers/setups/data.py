"""A sketch of a dataset: its length, and digests of some of its examples.

A dataset's own code is never run. It may draw random numbers, or open files that a worker must
open itself. So the examples are read from the arrays and lists that it holds.
"""

import contextlib
import itertools
import math
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from trajstore._base.types import checksum
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import torch_values
from trajstore._trainers.setups.weights import spread

EXAMPLES = 512
_COLUMNS, _DEPTH, _VALUES, _MOST_VALUES_READ = 16, 4, 64, 4 << 20


class Sketch(TypedDict):
    length: int | None
    examples: list[int]


# Training may change what a dataset holds, as when it shuffles or caches. A script that resumes
# has left that training out, so both must go by how the dataset was at first.
_first_sketches: dict[int, tuple["weakref.ref[Any]", Sketch]] = {}


def sketch(*columns: Any) -> Sketch:
    """Sketch a dataset or a loader, or several arrays whose rows belong together."""
    columns = tuple(one.dataset if is_loader(one) else one for one in columns if one is not None)
    owner = columns[0] if len(columns) == 1 and _is_an_object(columns[0]) else None
    length = next(map(length_of, columns), None)
    known = _first_sketches.get(id(owner))
    if known and known[0]() is owner and known[1]["length"] == length:
        return known[1]
    positions = spread(range(length or 0), EXAMPLES)
    every = (cells for one in columns for cells in _cells(one, length, positions, _DEPTH))
    rows = itertools.zip_longest(*itertools.islice(every, _COLUMNS), fillvalue=b"")
    found = Sketch(length=length, examples=[checksum(b"".join(row)) >> 32 for row in rows])
    with contextlib.suppress(TypeError):  # it cannot be referred to weakly
        key = id(owner)
        _first_sketches[key] = weakref.ref(owner, lambda _: _first_sketches.pop(key, None)), found
    return found


def is_loader(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.utils.data"), "DataLoader", ()))


def _inherits(value: Any, *names: str) -> bool:
    return any(base.__name__ in names for base in type(value).__mro__)


def _is_array(value: Any) -> bool:
    if torch_values.is_tensor(value):
        return bool(torch_values.is_plain(value) and value.ndim)
    is_known = _inherits(value, "ndarray", "EagerTensor", "ArrayImpl", "DataFrame", "Series")
    return is_known and len(value.shape) > 0 and "variant" not in str(getattr(value, "dtype", ""))


def _is_an_object(value: Any) -> bool:
    """Whether it is of a dataset's class, as opposed to a plain container."""
    return not (_is_array(value) or isinstance(value, Mapping | list | tuple))


def length_of(data: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError):  # it is a stream
        # A PyDataset's length counts batches, so it says nothing of the examples.
        if not _inherits(data, "PyDataset", "Sequence") or isinstance(data, Sequence):
            return len(data)
    return None


def _cells(
    data: Any, length: int | None, positions: Sequence[int], depth: int
) -> Iterator[list[bytes]]:
    """Yield for each column that `data` holds its values at some of its rows.

    A column of this `length` is read at the `positions`, and any other evenly.
    """
    if depth < 0 or isinstance(data, str | bytes):
        return
    is_arrow = _inherits(data, "DatasetInfoMixin") and hasattr(data, "num_rows")
    if _inherits(data, "Subset"):
        own = positions if len(data) == length else spread(range(len(data)), EXAMPLES)
        inner = [int(data.indices[at]) for at in own]
        yield from _cells(data.dataset, length_of(data.dataset), inner, depth - 1)
    elif isinstance(data, list | tuple) and len(data) != length and len(data) <= _COLUMNS:
        for item in data:  # as the tensors of a TensorDataset
            yield from _cells(item, length, positions, depth - 1)
    elif is_arrow or _is_array(data) or isinstance(data, list | tuple):
        own = positions if len(data) == length else spread(range(len(data)), EXAMPLES)
        if is_arrow:  # as it is stored: without transforms, and with no image decoded
            yield list(map(_as_bytes, data.with_format("arrow")[list(own)].to_pylist()))
        elif not _is_array(data):
            yield [_as_bytes(data[at]) for at in own]
        elif len(own) and not (depth < _DEPTH and _is_an_order(data)):
            yield list(map(_as_bytes, _rows(data, own)))
    elif isinstance(data, Mapping):
        for item in itertools.islice(data.values(), _COLUMNS):
            yield from _cells(item, length, positions, depth - 1)
    elif depth == _DEPTH or _inherits(data, "Dataset"):
        for item in list(getattr(data, "__dict__", {}).values()):
            yield from _cells(item, length, positions, depth - 1)


def _is_an_order(array: Any) -> bool:
    """Whether it holds each of its own positions once, as the order of a shuffled epoch does."""
    if not isinstance(array, np.ndarray) or array.ndim != 1 or array.dtype.kind not in "iu":
        return False
    return bool(array.max() == len(array) - 1 and array.sum() == math.comb(len(array), 2))


def _rows(array: Any, positions: Sequence[int]) -> np.ndarray:
    most = _MOST_VALUES_READ // max(math.prod(array.shape[1:]), 1)
    chosen = np.array(spread(positions, max(most, 1)))
    if hasattr(array, "iloc"):
        return np.asarray(array.iloc[chosen])
    if _inherits(array, "EagerTensor"):
        return np.asarray(sys.modules["tensorflow"].gather(array, chosen))
    return np.asarray(array[chosen]) if isinstance(array, np.ndarray) else to_array(array[chosen])


def _as_bytes(value: Any, depth: int = _DEPTH) -> bytes:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):  # a file is the same one in another folder
        return value[:4096] if b" " in value else os.path.basename(value[-4096:])
    if torch_values.is_tensor(value) and torch_values.is_plain(value):
        value = to_array(value.detach().reshape(-1)[:: value.numel() // _VALUES + 1])
    if isinstance(value, np.ndarray | np.generic):
        some = np.asarray(value).reshape(-1)[:: value.size // _VALUES + 1]
        if some.dtype.kind == "f":  # its last bits may differ between machines
            return (some.astype(np.float32).view(np.uint32) >> 12).tobytes()
        return _as_bytes(some.tolist(), depth) if some.dtype.kind in "OSUT" else some.tobytes()
    if depth and isinstance(value, Mapping | list | tuple):
        items = list(value.values()) if isinstance(value, Mapping) else value
        some_items = items[:: len(items) // _VALUES + 1]
        return b",".join(_as_bytes(item, depth - 1) for item in some_items)
    if isinstance(value, float):
        return b"%.4g" % value
    return b"%d" % value if isinstance(value, int) else type(value).__name__.encode()
