"""The variables that training changes, but that are neither weights nor an optimizer's."""

import contextlib
import functools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._base.types import checksum
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import outline
from trajstore._frameworks.registry import to_array

_DEPTH, _WIDTH = 4, 1000
_LARGEST_LASTING = 2**20  # bytes of all of them that the archive keeps for good


def _is_variable(value: Any) -> bool:
    return hasattr(type(value), "assign") and hasattr(value, "dtype") and hasattr(value, "shape")


def of_stateful_layers(model: Any) -> dict[str, Any]:
    """Find the states that recurrent layers carry from one batch to the next."""
    stateful = ((path, one) for path, one in outline(model) if getattr(one, "stateful", False))
    return dict(
        found
        for path, layer in stateful
        for found in _search(f"layer {path}", getattr(layer, "states", None), _DEPTH)
    )


def _search(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
    if _is_variable(value):
        yield path, value
    elif depth:
        for step, inner in list(_inside(value))[:_WIDTH]:
            if not isinstance(inner, int | float | str | None):
                yield from _search(f"{path}/{step}", inner, depth - 1)


def _inside(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from enumerate(value[:_WIDTH])
    elif isinstance(value, functools.partial):
        yield from enumerate((value.func, value.args, value.keywords))
    elif isinstance(value, types.FunctionType):  # as in a LambdaCallback
        code = value.__code__
        yield from ((name, value.__globals__.get(name)) for name in code.co_names)
        yield from enumerate(value.__defaults__ or ())
        for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is not assigned yet
                yield name, cell.cell_contents
    elif which_keras.inherits(value, "Callback", "Loss", "SeedGenerator"):
        yield from ((k, one) for k, one in vars(value).items() if k != "params")


class LooseVariables:
    """Those of stateful layers, and those that a callback or the loss holds.

    Of the latter, only the ones that have changed are stored, so the script still decides the rest.
    """

    def __init__(self, callbacks: Mapping[str, Any], model: Any) -> None:
        self._owners = {**callbacks, "loss": getattr(model, "loss", None)}
        self._first = {path: _digest(one) for path, one in self._held(model).items()}

    def _held(self, model: Any) -> dict[str, Any]:
        found = {
            id(variable): (path, variable)
            for name, owner in reversed(self._owners.items())
            for path, variable in _search(name, owner, _DEPTH)
        }
        weights = {id(one) for one in model.weights} if found and model.built else set()
        return dict(pair for key, pair in found.items() if key not in weights)

    def state(self, model: Any, *, lasting: bool = False) -> dict[str, np.ndarray]:
        """Read them; with `lasting`, only as many as are small enough to keep for good."""
        held = self._held(model).items()
        changed = {path: one for path, one in held if _digest(one) != self._first.get(path)}
        arrays = {k: to_array(one) for k, one in (of_stateful_layers(model) | changed).items()}
        is_large = sum(one.nbytes for one in arrays.values()) > _LARGEST_LASTING
        return (
            {k: one for k, one in arrays.items() if one.size == 1}
            if lasting and is_large
            else arrays
        )

    def load(self, model: Any, stored: Mapping[str, np.ndarray]) -> list[str]:
        """Write the stored values, and return the paths of those that have no variable."""
        live = of_stateful_layers(model) | self._held(model) if stored else {}
        fitting = [k for k in stored if k in live and tuple(live[k].shape) == stored[k].shape]
        for path in fitting:
            live[path].assign(stored[path])
        return [path for path in stored if path not in fitting]


def _digest(variable: Any) -> int:
    return checksum(to_array(variable).tobytes())
