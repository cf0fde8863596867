"""The element types that can be stored, and how an array of each becomes little-endian bytes."""

import functools
import math
import re
from typing import Any

import numpy as np

from trajstore._base.too_new import TooNewError
from trajstore.errors import UsageTypeError

_NUMPY = {
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
}
_ML_DTYPES = re.compile(r"bfloat16|float[468]_[a-z0-9]+|u?int[124]")
_FIXED_TEXT = re.compile(r"[SU][1-9][0-9]{0,7}")
_BYTE = np.dtype(np.uint8)
# Object arrays whose elements are all of this Python type.
VARIABLE = ("bytes", "str")


def name_of(array: np.ndarray) -> str:
    """Return the name under which the array's element type is stored."""
    if array.dtype.kind != "O":
        return _name_of_dtype(array.dtype)
    for kind in (bytes, str):
        if all(isinstance(item, kind) for item in array.flat):
            return kind.__name__
    found = sorted({type(item).__name__ for item in array.flat})
    raise UsageTypeError(f"expected numbers, bytes or text, found objects of type {found}")


@functools.lru_cache(maxsize=256)
def _name_of_dtype(dtype: np.dtype) -> str:
    if dtype.kind in "SU":
        return dtype.str[1:]
    if dtype.name in _NUMPY or _ML_DTYPES.fullmatch(dtype.name):
        return dtype.name
    raise UsageTypeError(f"dtype {dtype} cannot be stored; convert it with astype() first")


@functools.lru_cache(maxsize=256)
def resolve(name: str) -> np.dtype:
    if name in _NUMPY or _FIXED_TEXT.fullmatch(name):
        return np.dtype(name)
    if name in VARIABLE:
        return np.dtype(object)
    if _ML_DTYPES.fullmatch(name):
        import ml_dtypes

        if hasattr(ml_dtypes, name):
            return np.dtype(getattr(ml_dtypes, name))
    raise TooNewError(f"unknown dtype {name!r}; upgrade trajstore and ml_dtypes")


def is_number(name: str) -> bool:
    return name not in VARIABLE and name[0] not in "SU"


def is_float(name: str) -> bool:
    return name.startswith(("float", "bfloat", "complex"))


def byte_size(name: str, shape: tuple[int, ...]) -> int:
    """Return the bytes that an array of this dtype and shape takes; a lower bound for strings."""
    return math.prod(shape) * resolve(name).itemsize


def own_copy(value: Any) -> np.ndarray:
    """Return a contiguous copy in native byte order.

    Bytes are swapped, not cast, which keeps the bits of every NaN.
    """
    array = np.array(value, order="C")
    if array.dtype.kind == "T":
        return array.astype(object)
    if not array.dtype.isnative:
        return array.byteswap(inplace=True).view(array.dtype.newbyteorder("="))
    return array


def cast(values: np.ndarray, name: str) -> np.ndarray:
    """Return a copy in another type, with floats rounded as PyTorch rounds them."""
    wanted = resolve(name)
    with np.errstate(all="ignore"):
        if is_float(name) and min(values.itemsize, wanted.itemsize) < 4:
            values = values.astype(np.float32, copy=False)
        return values.astype(wanted, order="C")


def to_bytes(array: np.ndarray, name: str) -> np.ndarray:
    """Return the array as flat bytes: a view, unless the elements vary in length."""
    if name not in VARIABLE:
        return (array if array.ndim == 1 else array.reshape(-1)).view(_BYTE)
    items: list[Any] = list(array.flat)
    if name == "str":
        items = [item.encode("utf-8", "surrogatepass") for item in items]
    lengths = np.fromiter(map(len, items), np.uint64, len(items))
    return np.frombuffer(lengths.tobytes() + b"".join(items), np.uint8)


def from_bytes(data: np.ndarray, name: str, shape: tuple[int, ...]) -> np.ndarray:
    if name not in VARIABLE:
        return data.view(resolve(name)).reshape(shape)
    count, raw = math.prod(shape), data.tobytes()
    array = np.empty(count, object)
    start = 8 * count
    for i, length in enumerate(np.frombuffer(raw, np.uint64, count).tolist()):
        item = raw[start : start + length]
        array[i] = item if name == "bytes" else item.decode("utf-8", "surrogatepass")
        start += length
    if start != len(raw):
        raise ValueError("the strings' lengths do not add up")
    array.flags.writeable = False
    return array.reshape(shape)
