"""Turning what a trainer has logged into numbers."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._frameworks.registry import to_array
from trajstore._history import checks

_LONGEST_VECTOR = 100


def numbers(logs: Mapping[str, Any] | None, *, expand: bool = False) -> dict[str, float]:
    """Return the values that are one number each, and leave out the rest.

    With `expand`, a dict or a short vector, such as F1 by class, gives one metric for each item.
    """
    found: dict[str, float] = {}
    for name, value in (logs or {}).items():
        if isinstance(value, float | int):
            found[str(name)] = float(value)
        elif isinstance(value, Mapping | list | tuple) and not expand:
            continue
        elif isinstance(value, Mapping):
            found |= {f"{name}/{inner}": one for inner, one in numbers(value, expand=True).items()}
        elif not isinstance(value, str | bytes) and value is not None:
            with contextlib.suppress(TypeError, ValueError):
                plain = checks.unmasked(value)
                array = plain if isinstance(plain, np.ndarray) else to_array(plain)
                values = array.astype(np.float64)
                if values.size == 1:
                    found[str(name)] = values.item()
                elif expand and values.size <= _LONGEST_VECTOR:
                    found |= {f"{name}/{i}": float(x) for i, x in enumerate(values.flat)}
    return found
