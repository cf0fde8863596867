"""Keras's quantized kernels as the floats that it computes with. No Keras is needed."""

import math
from collections.abc import Mapping

import numpy as np

from trajstore._base import dtypes

Shape = tuple[int, ...]


def dequantize(
    mode: str, name: str, tensors: Mapping[str, np.ndarray], shape: Shape | None, equation: str
) -> np.ndarray:
    """Return the kernel `name` of a layer's `tensors` as floats, or raise a ValueError.

    `shape` is the kernel's shape before it was packed, and `equation` is that of an EinsumDense.
    """
    if mode not in ("int8", "int4", "float8"):
        raise ValueError(f"it is quantized as {mode!r}, and only int8, int4 and float8 are known")
    if f"{name}_scale" not in tensors:
        raise ValueError(f"the frame lacks its {name}_scale")
    codes, scale = tensors[name], tensors[f"{name}_scale"].astype(np.float32)
    if mode == "float8":
        rounded = np.clip(codes.astype(np.float32) / scale, -448, 448)
        return np.asarray(
            rounded.astype(dtypes.resolve("float8_e4m3fn")).astype(np.float32) * scale
        )
    if codes.dtype != np.int8:
        raise ValueError(f"expected int8 codes, found {codes.dtype}")
    if mode == "int8":
        return np.asarray(codes / _aligned(scale, codes.shape, name, equation))
    if shape is None:
        raise ValueError("the shape that it had before it was packed was not stored")
    zero, groups = tensors.get(f"{name}_zero", tensors.get("zero_point")), tensors.get("g_idx")
    if name == "kernel":
        return _int4(_unpack(codes, scale.shape[-1], shape), scale, zero, groups).reshape(shape)
    # A table has a scale for each of its rows, where a kernel has one for each column.
    if name == "embeddings":
        zero = None if zero is None else zero.T
        return _int4(_unpack(codes, shape[1], shape).T, scale.T, zero, groups).T
    return _int4(_unpack(codes.T, shape[1], shape).T, scale, zero, groups)


def _aligned(scale: np.ndarray, shape: Shape, name: str, equation: str) -> np.ndarray:
    if name == "embeddings" and scale.shape == shape[:1]:
        return scale[:, None]
    if not equation:
        if len(shape) == 2 and scale.shape == shape[1:]:
            return scale
        raise ValueError("the equation that says which axes its scale is for was not stored")
    # An EinsumDense lays its scale out like its output.
    kernel, _, output = equation.partition(",")[2].partition("->")
    sizes = dict(zip(kernel, shape, strict=True))
    kept = [axis for axis in output if axis in sizes]
    scale = scale.reshape([sizes[axis] for axis in kept])
    scale = scale.transpose([kept.index(axis) for axis in kernel if axis in kept])
    return scale.reshape([sizes[axis] if axis in kept else 1 for axis in kernel])


def _unpack(packed: np.ndarray, columns: int, shape: Shape) -> np.ndarray:
    """Unpack two signed values from each byte along the last axis, the low half first."""
    if packed.shape[1:] != ((columns + 1) // 2,) or len(packed) * columns != math.prod(shape):
        raise ValueError(f"its int4 values are packed as {packed.shape}, in an unknown layout")
    both = np.stack([(packed << 4) >> 4, packed >> 4], axis=-1)
    return both.reshape(len(packed), -1)[:, :columns].astype(np.float32)


def _int4(
    codes: np.ndarray, scale: np.ndarray, zero: np.ndarray | None, groups: np.ndarray | None
) -> np.ndarray:
    """Scale int4 codes: by a divisor per column, or a factor and zero point per group of rows."""
    if scale.shape == codes.shape[1:]:
        return np.asarray(codes / scale)
    if zero is None or groups is None:
        raise ValueError("the frame lacks its zero points or its g_idx")
    rows = groups.astype(np.intp)
    return np.asarray((codes - zero[rows]) * scale[rows])
