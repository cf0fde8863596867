"""Nested Python values as JSON and arrays, and back with the same types. Nothing is pickled."""

import base64
import collections
import json
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trajstore._base import dtypes

_TREE = "values"
_SMALL = 16384  # bytes; a smaller array is cheaper in the JSON than as a tensor
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}

Arrays = dict[str, np.ndarray]
ToArray = Callable[[Any], np.ndarray]
ToTensor = Callable[[np.ndarray], Any]


def pack(value: Any, to_array: ToArray = np.asarray) -> Arrays:
    arrays: Arrays = {}
    tree = json.dumps(encode(value, arrays, to_array)).encode()
    return {_TREE: np.frombuffer(tree, np.uint8), **arrays}


def unpack(arrays: Mapping[str, np.ndarray], to_tensor: ToTensor = np.asarray) -> Any:
    """None if there are no arrays."""
    return decode(json.loads(arrays[_TREE].tobytes()), arrays, to_tensor) if arrays else None


def encode(root: Any, arrays: Arrays | None = None, to_array: ToArray = np.asarray) -> Any:
    """Large arrays go into `arrays`, if given. Raises TypeError for what cannot be stored."""

    def node(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, list):
            return list(map(node, value))
        if isinstance(value, np.generic):
            return {"scalar": _array(np.asarray(value), None)}
        if isinstance(value, bytes):
            return {"bytes": _array(np.frombuffer(value, np.uint8), arrays)}
        if isinstance(value, pathlib.Path):
            return {"path": str(value)}
        if isinstance(value, Mapping):
            kind = type(value).__name__ if type(value).__name__ in _MAPPINGS else "dict"
            return {kind: [[node(key), node(item)] for key, item in value.items()]}
        if isinstance(value, collections.deque):
            return {"deque": [node(list(value)), value.maxlen]}
        if type(value) in _COLLECTIONS.values():
            return {type(value).__name__: list(map(node, value))}
        if isinstance(value, np.ndarray):
            return {"array": _array(value, arrays)}
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            return {"tensor": _array(to_array(value), arrays)}
        raise TypeError(f"it holds a value of type {type(value).__name__}")

    return node(root)


def _array(array: np.ndarray, arrays: Arrays | None) -> Any:
    array = dtypes.own_copy(array)
    dtype = dtypes.name_of(array)
    if arrays is None or array.nbytes < _SMALL:
        return [dtype, array.shape, base64.b64encode(dtypes.to_bytes(array, dtype).data).decode()]
    arrays[name := str(len(arrays))] = array
    return name


def decode(tree: Any, arrays: Mapping[str, np.ndarray], to_tensor: ToTensor = np.asarray) -> Any:
    def array(stored: Any) -> np.ndarray:
        if isinstance(stored, str):
            return np.array(arrays[stored])
        data = np.frombuffer(base64.b64decode(stored[2]), np.uint8)
        return np.array(dtypes.from_bytes(data, stored[0], tuple(stored[1])))

    def value(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(value, node))
        if not isinstance(node, dict):
            return node
        ((kind, stored),) = node.items()
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(value, stored))
        if kind == "dict" or kind in _MAPPINGS:
            return _MAPPINGS.get(kind, dict)(dict(map(value, stored)))
        return leaves[kind](stored)

    leaves: dict[str, Callable[[Any], Any]] = {
        "path": pathlib.Path,
        "deque": lambda stored: collections.deque(*value(stored)),
        "scalar": lambda stored: array(stored)[()],
        "bytes": lambda stored: array(stored).tobytes(),
        "array": array,
        "tensor": lambda stored: to_tensor(array(stored)),
    }
    return value(tree)
