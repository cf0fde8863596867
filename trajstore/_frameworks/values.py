"""Nested Python values as JSON, and back with the same types. Nothing is pickled."""

import argparse
import base64
import collections
import pathlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits
from trajstore._base.keys import escape, join
from trajstore._base.nesting import Reference
from trajstore._base.on_disk import OnDisk
from trajstore._frameworks.torch import torch_values

_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
MAPPINGS: dict[str, Any] = {"OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_NAMESPACES: dict[str, Any] = {
    "Namespace": argparse.Namespace,
    "SimpleNamespace": types.SimpleNamespace,
}
_PATHS: dict[str, Any] = {
    "PurePosixPath": pathlib.PurePosixPath,
    "PureWindowsPath": pathlib.PureWindowsPath,
}
_FACTORIES = {one.__name__: one for one in (int, float, list, dict, set)}

ABSENT = object()
# Takes an array or a tensor with its place in the value, and returns JSON that stands for it.
Keep = Callable[[Any, str], Any]


class Unsupported(TypeError):
    def __init__(self, value: Any, place: str) -> None:
        where = f" at {place!r}" if place else ""
        super().__init__(f"it holds a value of type {type(value).__name__}{where}")


def inline(array: Any, place: str = "") -> Any:
    array = dtypes.own_copy(array)
    dtype = dtypes.name_of(array)
    return [dtype, array.shape, base64.b64encode(dtypes.to_bytes(array, dtype).data).decode()]


def from_inline(stored: Any) -> np.ndarray:
    data = np.frombuffer(base64.b64decode(stored[2]), np.uint8)
    return np.array(dtypes.from_bytes(data, stored[0], tuple(stored[1])))


def encode(root: Any, keep: Keep = inline) -> Any:
    """Encode a nested value as JSON data. Raise `Unsupported` for a class not named here."""

    def node(value: Any, at: str) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if at.count("/") > limits.NESTING:
            raise TypeError(f"it nests over {limits.NESTING} levels deep")
        return container(value, at) if _is_container(value) else leaf(value, at)

    def items(value: Any, at: str) -> list[Any]:
        return [node(item, join(at, str(i))) for i, item in enumerate(value)]

    def pairs(value: Any, at: str) -> list[Any]:
        return [[node(key, at), node(item, join(at, escape(key)))] for key, item in value.items()]

    def container(value: Any, at: str) -> Any:
        kind = type(value).__name__
        if isinstance(value, list):
            return items(value, at)
        if isinstance(value, collections.deque):
            return {"deque": [items(value, at), value.maxlen]}
        if kind in _NAMESPACES:
            return {kind: pairs(vars(value), at)}
        if not isinstance(value, Mapping):
            return {kind: items(value, at)}
        found = {kind if kind in MAPPINGS else "dict": pairs(value, at)}
        if isinstance(value, collections.defaultdict) and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise Unsupported(value.default_factory, at)
            found["default"] = value.default_factory.__name__  # type: ignore[assignment]
        if isinstance(value, collections.OrderedDict) and hasattr(value, "_metadata"):
            found["metadata"] = node(value._metadata, at)  # a state_dict's versions
        return found

    def leaf(value: Any, at: str) -> Any:
        if isinstance(value, Reference):
            return {"part": value.key}
        if isinstance(value, np.generic):
            return {"scalar": inline(np.asarray(value))}
        if type(value) is complex:
            return {"complex": [value.real, value.imag]}
        if type(value) in (bytes, bytearray):
            return {type(value).__name__: keep(np.frombuffer(value, np.uint8), at)}
        if isinstance(value, pathlib.PurePath):
            return {"path" if isinstance(value, pathlib.Path) else type(value).__name__: str(value)}
        if isinstance(value, np.dtype):
            return {"dtype": dtypes.name_of(np.empty(0, value))}
        if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
            return {"array": keep(value, at)}
        if "torch" in sys.modules and (found := torch_values.take_apart(value)):
            return {"torch": [found[0], node(found[1], at)]}
        if hasattr(value, "shape") and hasattr(value, "dtype"):
            return {"tensor": keep(value, at), **_traits(value)}
        raise Unsupported(value, at)

    return node(root, "")


def _traits(tensor: Any) -> dict[str, Any]:
    if isinstance(tensor, OnDisk):
        return {} if tensor.traits is None else {"of": "torch", **tensor.traits}
    if torch_values.is_tensor(tensor):
        return {"of": "torch", **torch_values.traits(tensor)}
    return {"of": "jax"} if type(tensor).__module__.startswith("jax") else {}


def _is_container(value: Any) -> bool:
    exact = (*_COLLECTIONS.values(), *_NAMESPACES.values())
    return type(value) in exact or isinstance(value, list | Mapping | collections.deque)


class ValueDecoder:
    """Decodes what `encode` wrote, with NumPy arrays for tensors.

    A subclass fetches what is not inline, or makes a framework's tensors.
    """

    def array(self, stored: Any) -> np.ndarray:
        return from_inline(stored)

    def tensor(self, stored: Any, traits: Mapping[str, Any]) -> Any:
        return self.array(stored)

    def part(self, key: str) -> Any:
        """Return the value that a `Reference` stands for. ABSENT leaves it out of its dict."""
        return ABSENT

    def torch_object(self, kind: str, parts: Any) -> Any:
        return parts

    def decode(self, node: Any) -> Any:
        if isinstance(node, list):
            return list(map(self.decode, node))
        if not isinstance(node, dict):
            return node
        kind, stored = next(iter(node.items()))
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](map(self.decode, stored))
        if kind in _NAMESPACES:
            return _NAMESPACES[kind](**dict(map(self.decode, stored)))
        if kind == "dict" or kind in MAPPINGS:
            pairs = map(self.decode, stored)
            made = MAPPINGS.get(kind, dict)({key: one for key, one in pairs if one is not ABSENT})
            if "metadata" in node:
                made._metadata = self.decode(node["metadata"])
            factory = node.get("default")
            return collections.defaultdict(_FACTORIES[factory], made) if factory else made
        if kind == "tensor":
            return self.tensor(stored, node)
        if kind == "torch":
            return self.torch_object(stored[0], self.decode(stored[1]))
        if kind in ("bytes", "bytearray"):
            return (bytes if kind == "bytes" else bytearray)(self.array(stored).tobytes())
        leaves: dict[str, Callable[[Any], Any]] = {
            **_PATHS,
            "part": self.part,
            "path": pathlib.Path,
            "deque": lambda stored: collections.deque(*self.decode(stored)),
            "scalar": lambda stored: from_inline(stored)[()],
            "complex": lambda stored: complex(*stored),
            "dtype": dtypes.resolve,
            "array": self.array,
        }
        return leaves[kind](stored)


def decode(node: Any) -> Any:
    return ValueDecoder().decode(node)
