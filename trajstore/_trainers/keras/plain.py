"""Keras's objects and their settings as JSON values that are the same in every process."""

import contextlib
import functools
import inspect
import types
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._frameworks.keras import which_keras

SCALARS = (bool, int, float, str, type(None))
# These differ from process to process, or from back end to back end.
_UNSTABLE = frozenset(
    ("name", "seed", "module", "registered_name", "shared_object_id", "build_config", "code")
)
_LONGEST = 64  # of a longer list, such as a vocabulary, only the length counts


def config(thing: Any) -> dict[str, Any]:
    """Return an object's settings, even if its class has no `get_config` of its own."""
    found: dict[str, Any] = {}
    if not which_keras.is_keras_own(type(thing)):
        attributes = getattr(thing, "__dict__", {})
        with contextlib.suppress(TypeError, ValueError):  # it has no signature
            for name in inspect.signature(type(thing).__init__).parameters:
                value = attributes.get(name, attributes.get(f"_{name}", thing))
                found |= {name: value} if isinstance(value, SCALARS) else {}
    with contextlib.suppress(Exception):
        found |= thing.get_config()
    return {name: value for name, value in found.items() if name not in _UNSTABLE}


def value(thing: Any, depth: int = 0) -> Any:
    if isinstance(thing, np.generic):
        return thing.item()
    if isinstance(thing, SCALARS):
        return thing
    if depth > 8 or (hasattr(thing, "dtype") and hasattr(thing, "shape")):
        return None
    if isinstance(thing, Mapping):
        return {str(k): value(v, depth + 1) for k, v in thing.items() if k not in _UNSTABLE}
    if isinstance(thing, list | tuple):
        return [value(item, depth + 1) for item in thing] if len(thing) <= _LONGEST else len(thing)
    if isinstance(thing, functools.partial):
        return value([thing.func, thing.args, thing.keywords], depth + 1)
    if isinstance(thing, types.FunctionType):  # such as what focal_loss(gamma=2) returns
        bound = list(thing.__defaults__ or ())
        for cell in thing.__closure__ or ():
            with contextlib.suppress(ValueError):  # not assigned yet
                bound.append(cell.cell_contents)
        return [thing.__name__, *(one for one in bound if isinstance(one, int | float))]
    return {"class_name": type(thing).__name__, "config": value(config(thing), depth + 1)}
