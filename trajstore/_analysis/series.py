"""One tensor, or a part of it, across frames."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import EXTRA
from trajstore._history.stored import StoredFrame
from trajstore.errors import NotFoundError, PositionError, UsageError

_CHOOSE = " Take the series of a slice of the run, such as run[5:], that leaves such frames out."


def series(frames: Iterable[StoredFrame], count: int, name: str, index: Any) -> np.ndarray:
    result = np.empty((0,))
    for row, frame in enumerate(frames):
        extras = frame.of_role(EXTRA)
        tensors = extras if name not in frame and name in extras else frame
        try:
            value = _part(tensors, name, index)
        except NotFoundError as error:
            raise NotFoundError(f"{error}{_CHOOSE}") from None
        if row == 0:
            result = np.empty((count, *value.shape), value.dtype)
        elif value.shape != result.shape[1:]:
            raise UsageError(
                f"{frame.title}: expected {name!r} to give the shape {result.shape[1:]} as "
                f"before, found {value.shape}.{_CHOOSE}"
            )
        elif value.dtype != result.dtype:
            result = result.astype(_common_type(result.dtype, value.dtype), copy=False)
        result[row, ...] = value
    return result


def _common_type(a: np.dtype, b: np.dtype) -> np.dtype:
    try:
        return np.promote_types(a, b)
    except TypeError:  # bfloat16 and float16, say
        return np.dtype(np.float64)


def _part(tensors: StoredFrame, name: str, index: Any) -> np.ndarray:
    slot = tensors.slot(name)
    spec = tensors.schema.tensors[slot]
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    try:
        by_rows = isinstance(first, int | np.integer | slice) and not isinstance(first, bool)
        if by_rows and spec.shape and dtypes.is_number(spec.dtype):
            rows = range(spec.shape[0])[first]
            if isinstance(rows, int):
                return np.asarray(_rows(tensors, slot, rows, rows + 1)[(0, *rest)])
            if rows:
                low, high = sorted((rows[0], rows[-1]))
                return _rows(tensors, slot, low, high + 1)[(slice(None, None, rows.step), *rest)]
        array = tensors[name]
        return np.asarray(array[index], array.dtype)
    except IndexError:
        raise PositionError(
            f"{tensors.title}: the index {index!r} does not fit {name!r}, of shape {spec.shape}."
        ) from None


def _rows(tensors: StoredFrame, slot: int, start: int, stop: int) -> np.ndarray:
    shape = tensors.schema.tensors[slot].shape[1:]
    width = math.prod(shape)
    flat = tensors.reader.read_elements(slot, start * width, stop * width)
    return flat.reshape(stop - start, *shape)
