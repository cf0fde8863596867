"""A `Recorder`'s source on resuming: its state may have grown, and the loop holds parts of it."""

import argparse
import collections
import contextlib
import copy
import sys
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from trajstore._base.containers import leaves
from trajstore._base.keys import escape, join
from trajstore._frameworks import stateful
from trajstore._frameworks.marks import State
from trajstore._frameworks.torch import torch_values
from trajstore._frameworks.trees import Absent, Builder


def as_it_grew(source: Any, stored: Builder, key: str = "", is_state: bool = False) -> Any:
    """A target like the source, whose dicts and lists under a `State` have the frame's entries."""
    if isinstance(source, State):
        return State(as_it_grew(source.value, stored, key, True))
    if is_state and key in stored.nodes and is_data(source):
        with contextlib.suppress(Absent):
            return _merged(source, stored.value(key))
    if not isinstance(source, dict) and type(source) not in (list, tuple):
        return source
    steps = source if isinstance(source, dict) else range(len(source))
    new = {at: as_it_grew(source[at], stored, join(key, escape(at)), is_state) for at in steps}
    if all(new[at] is source[at] for at in steps):
        return source
    return refilled(source, new) if isinstance(source, dict) else type(source)(new.values())


def is_data(value: Any) -> bool:
    if isinstance(value, dict) or type(value) in (list, tuple):
        return all(map(is_data, value.values() if isinstance(value, dict) else value))
    is_array = hasattr(value, "dtype") and hasattr(value, "shape") and not stateful.find(value)
    return is_array or value is None or isinstance(value, bool | int | float | str)


def _merged(old: Any, new: Any) -> Any:
    """`new`, with the old arrays where they fit: those are written to, and keep their device."""
    if isinstance(old, dict) and isinstance(new, dict):
        return refilled(old, {key: _merged(old.get(key), one) for key, one in new.items()})
    if type(old) is type(new) and isinstance(old, list | tuple) and len(old) == len(new):
        return type(old)(map(_merged, old, new))
    if not (hasattr(old, "dtype") and hasattr(new, "dtype")):
        return new
    is_same = old.shape == new.shape and (old.dtype == new.dtype or type(old) is not type(new))
    return old if is_same or hasattr(old, "assign") or getattr(old, "requires_grad", 0) else new


def refilled(old: dict[Any, Any], entries: dict[Any, Any]) -> Any:
    made = copy.copy(old)
    _refill(made, entries)
    return made


def _refill(old: dict[Any, Any], entries: dict[Any, Any]) -> None:
    old.clear()
    for key, value in entries.items():  # a Counter's `update` would add
        old[key] = value


def put_back(old: Any, new: Any) -> Any:
    """Into the caller's own containers and marks, as its loop would have."""
    if isinstance(old, State):
        old.value = put_back(old.value, new)
    elif old is new:
        pass
    elif isinstance(old, dict) and isinstance(new, dict):
        _refill(old, {key: put_back(old.get(key), one) for key, one in new.items()})
    elif type(old) is not type(new):
        return new
    elif isinstance(old, argparse.Namespace | types.SimpleNamespace):
        put_back(vars(old), written_into(vars(old), vars(new)))
    elif isinstance(old, list | tuple):
        items = list(map(put_back, old, new)) if len(old) == len(new) else new
        if isinstance(old, tuple):
            return of_same_type(old, items)
        old[:] = items
    elif isinstance(old, set | collections.deque | bytearray):
        old.clear()
        (old.update if isinstance(old, set) else old.extend)(new)
    else:
        return new
    return old


def of_same_type(old: Any, items: Iterable[Any]) -> Any:
    """Return a list, a tuple or a named tuple like `old`, with other items."""
    return type(old)(*items) if hasattr(old, "_fields") else type(old)(items)


def written_into(old: Any, new: Any) -> Any:
    """Return `new`, with its arrays copied into the old ones that fit: the loop may hold those."""
    if isinstance(old, dict) and isinstance(new, dict):
        return refilled(old, {key: written_into(old.get(key), one) for key, one in new.items()})
    if type(old) is type(new) and isinstance(old, list | tuple) and len(old) == len(new):
        return of_same_type(old, map(written_into, old, new))
    is_alike = hasattr(old, "dtype") and hasattr(new, "dtype") and old.shape == new.shape
    if torch_values.is_tensor(old) and torch_values.is_tensor(new):
        if not (is_alike and old.dtype == new.dtype):
            return new.to(old.device)
        old.detach().copy_(new)
    elif (
        isinstance(old, np.ndarray) and is_alike and old.dtype == new.dtype and old.flags.writeable
    ):
        old[...] = new
    else:
        return new
    return old


def optimizers_in(source: Any) -> list[Any]:
    """List the PyTorch optimizers in a source, marked or not."""
    kind = getattr(sys.modules.get("torch.optim"), "Optimizer", ())
    found = []
    for leaf in leaves(source):
        found += (
            optimizers_in(leaf.value)
            if isinstance(leaf, State)
            else [leaf] * isinstance(leaf, kind)
        )
    return found
