"""A fit's own state as a few arrays: its JSON, and those arrays that are too large for that."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._frameworks import values
from trajstore._frameworks.torch import torch_values

_TREE = "values"
_SMALL = 16384  # bytes; a smaller array is cheaper in the JSON than as a tensor

Arrays = dict[str, np.ndarray]
ToArray = Callable[[Any], np.ndarray]
ToTensor = Callable[[np.ndarray], Any]


def pack(value: Any, to_array: ToArray = np.asarray) -> Arrays:
    arrays: Arrays = {}
    tree = json.dumps(encode(value, arrays, to_array)).encode()
    return {_TREE: np.frombuffer(tree, np.uint8), **arrays}


def unpack(arrays: Mapping[str, np.ndarray], to_tensor: ToTensor = np.asarray) -> Any:
    """Rebuild the value that `pack` stored, or return None if these arrays are not of one."""
    return (
        decode(json.loads(arrays[_TREE].tobytes()), arrays, to_tensor) if _TREE in arrays else None
    )


def encode(root: Any, arrays: Arrays | None = None, to_array: ToArray = np.asarray) -> Any:
    """Encode a value as JSON data, and raise TypeError for what cannot be stored.

    Large arrays go into `arrays`, if that is given.
    """

    def keep(value: Any, place: str) -> Any:
        array = value if isinstance(value, np.ndarray) else to_array(value)
        if arrays is None or array.nbytes < _SMALL:
            return values.inline(array)
        dtypes.name_of(array)
        arrays[name := str(len(arrays))] = dtypes.own_copy(array)
        return name

    return values.encode(root, keep)


class _ArrayDecoder(values.ValueDecoder):
    def __init__(self, arrays: Mapping[str, np.ndarray], to_tensor: ToTensor) -> None:
        self._arrays, self._to_tensor = arrays, to_tensor

    def array(self, stored: Any) -> np.ndarray:
        return np.array(self._arrays[stored]) if isinstance(stored, str) else super().array(stored)

    def tensor(self, stored: Any, traits: Mapping[str, Any]) -> Any:
        return self._to_tensor(self.array(stored))

    def torch_object(self, kind: str, parts: Any) -> Any:
        return torch_values.put_together(kind, parts)


def decode(tree: Any, arrays: Mapping[str, np.ndarray], to_tensor: ToTensor = np.asarray) -> Any:
    return _ArrayDecoder(arrays, to_tensor).decode(tree)
