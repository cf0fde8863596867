"""Flax NNX's modules and optimizers, which change in place, and the variables of their states."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import optional
from trajstore._base.types import ASSET, WEIGHT
from trajstore._frameworks import registry
from trajstore._frameworks.binding import Adapter, Binding, Place, Recognized

if TYPE_CHECKING:
    from flax import nnx
else:
    nnx = optional.Later("flax.nnx")


def _raw_value(variable: Any) -> Any:
    has_method = hasattr(nnx.Variable, "get_raw_value")  # since Flax 0.12
    return variable.get_raw_value() if has_method else variable.raw_value


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def has_optimizer(value: Any) -> bool:
    return any(isinstance(one, nnx.Optimizer) for _, one in nnx.iter_graph(value))


def modules(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield each module in an object, with its path."""
    for path, one in nnx.iter_graph(value):
        if is_module(one):
            yield ".".join(map(str, path)), one


class _Flax(Adapter):
    def find(self, value: Any, place: Place) -> Recognized | None:
        # Flax 0.10, the last release for Python 3.10, calls this class Object.
        if isinstance(value, nnx.Pytree if hasattr(nnx, "Pytree") else nnx.Object):
            through: tuple[Any, Any] = nnx.state(value), partial(nnx.update, value)
            return Recognized("module", through=through, is_state=isinstance(value, nnx.Optimizer))
        if type(value).__name__ == "VariableState":  # which a state of Flax 0.10 is made of
            through = value.to_variable(), lambda made: setattr(value, "value", made.raw_value)
            return Recognized("module", through=through)
        return None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not isinstance(value, nnx.Variable) or not hasattr(_raw_value(value), "dtype"):
            return None
        # A module's random stream is no weight, and as state it would make every frame exact.
        is_random = isinstance(value, nnx.RngState)
        role = ASSET if plain.role == WEIGHT and is_random else plain.role
        return replace(registry.bind(_raw_value(value), plain.key, plain.name, role), write=None)

    def like(self, old: Any, array: np.ndarray) -> Any:
        if not isinstance(old, nnx.Variable):
            return None
        made = old.copy()
        new = registry.like(_raw_value(old), array)
        if hasattr(nnx.Variable, "set_raw_value"):
            made.set_raw_value(new)
        else:
            made.raw_value = new
        return made


ADAPTER = _Flax()
