"""Python's numbers, text and nested lists of numbers, which are stored as one array.

A pattern says which types to give back: a type's name, or a container's name with its items'
patterns. Where all items have the same pattern, it stands once.
"""

import collections
import numbers
import sys
from typing import Any

import numpy as np

from trajstore._base import dtypes, limits

_SCALARS = {one.__name__: one for one in (bool, int, float, complex, str, bytes)}
_CONTAINERS = {one.__name__: one for one in (list, tuple, bytearray, collections.deque)}
_NUMPY = "numpy."


def is_numbers(value: Any) -> bool:
    """Return whether a list is a nested list of numbers, as opposed to a list of arrays."""
    for _ in range(limits.RANK):
        if not isinstance(value, list | tuple) or not value or hasattr(value, "_fields"):
            break
        if all(isinstance(item, numbers.Number) for item in value):
            return True
        value = value[0]
    return False


def pattern_of(value: Any) -> Any:
    """Return the pattern of a value's types, or None if it has parts of unsupported types."""
    if isinstance(value, np.generic):
        return _NUMPY + ("text" if value.dtype.kind in "SU" else value.dtype.name)
    if type(value) in _SCALARS.values():
        return type(value).__name__
    kind = next((name for name, one in _CONTAINERS.items() if isinstance(value, one)), None)
    if kind is None or getattr(value, "maxlen", None) is not None:
        return None
    if type(value).__name__ == "Size":
        kind = "Size"
    kinds = set(map(type, value))
    alike = len(kinds) == 1 and issubclass(kinds.pop(), numbers.Number)
    items = [pattern_of(value[0])] if alike else list(map(pattern_of, value))
    if None in items:
        return None
    return {kind: items[:1] if all(one == items[0] for one in items) else items}


def rebuild(array: np.ndarray, pattern: Any) -> Any:
    return _rebuild(array.tolist(), pattern)


def _rebuild(value: Any, pattern: Any) -> Any:
    if isinstance(pattern, str):
        if pattern == _NUMPY + "text":
            return np.array(value)[()]
        if isinstance(value, complex) and "complex" not in pattern:
            value = value.real
        if pattern.startswith(_NUMPY):
            return dtypes.resolve(pattern.removeprefix(_NUMPY)).type(value)
        return value if pattern in ("str", "bytes") else _SCALARS[pattern](value)
    ((kind, items),) = pattern.items()
    patterns = items * len(value) if len(items) == 1 else items
    make = getattr(sys.modules.get("torch"), "Size", tuple) if kind == "Size" else _CONTAINERS[kind]
    return make([_rebuild(*pair) for pair in zip(value, patterns, strict=True)])


def survives(value: Any, pattern: Any) -> bool:
    """Return whether one array can hold a value exactly.

    It cannot if the value is ragged, or has integers that are too large.
    """
    if pattern in ("bool", "float", "complex", "str", "bytes"):
        return True
    try:
        array = np.asarray(value)
    except (ValueError, OverflowError):
        return False
    if array.dtype.kind == "O" or (array.ndim and array.dtype.kind in "SU"):
        return False
    # Only an integer can lose anything, by becoming a float.
    return array.dtype.kind not in "fc" or _integers_fit(value)


def _integers_fit(value: Any) -> bool:
    if isinstance(value, int | np.integer):
        return float(value) == int(value)
    return isinstance(value, numbers.Number | np.generic) or all(map(_integers_fit, value))
