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


def _holds_tensor(variable: Any) -> bool:
    return hasattr(variable.get_raw_value(), "dtype")


def is_module(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("flax.nnx"), "Module", ()))


def has_optimizer(value: Any) -> bool:
    return any(isinstance(one, nnx.Optimizer) for _, one in nnx.iter_graph(value))


def modules(value: Any) -> Iterator[tuple[str, Any]]:
    """With their paths."""
    for path, one in nnx.iter_graph(value):
        if is_module(one):
            yield ".".join(map(str, path)), one


class _Flax(Adapter):
    def find(self, value: Any, place: Place) -> Recognized | None:
        if isinstance(value, nnx.Pytree):
            through = nnx.state(value), partial(nnx.update, value)
            return Recognized("module", through=through, is_state=isinstance(value, nnx.Optimizer))
        return None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not isinstance(value, nnx.Variable) or not _holds_tensor(value):
            return None
        # A module's random stream is no weight, and as state it would make every frame exact.
        role = ASSET if plain.role == WEIGHT and isinstance(value, nnx.RngState) else plain.role
        return replace(
            registry.bind(value.get_raw_value(), plain.key, plain.name, role), write=None
        )

    def like(self, old: Any, array: np.ndarray) -> Any:
        if not isinstance(old, nnx.Variable):
            return None
        made = old.copy()
        made.set_raw_value(registry.like(old.get_raw_value(), array))
        return made


ADAPTER = _Flax()
