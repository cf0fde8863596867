"""Keras's models, optimizers and variables."""

import sys
import typing
from typing import Any

import numpy as np

from trajstore._frameworks import registry
from trajstore._frameworks.binding import Adapter, Binding, Place, Recognized, without_value
from trajstore._frameworks.keras import state, which_keras
from trajstore._frameworks.keras.structure import Structure


def _is_variable(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("keras"), "Variable", ()))


class _Keras(Adapter):
    def find(self, value: Any, place: Place) -> Recognized | None:
        if which_keras.is_layer(value):
            model = place.known if place.known and place.known.still_is(value) else Structure(value)
            more = state.of_model(model) if place.with_state else []
            return Recognized("model", model.bindings + more, model=model)
        if which_keras.is_optimizer(value):
            return Recognized("optimizer", state.of_optimizer(value))
        return None

    def to_array(self, value: Any) -> np.ndarray | None:
        return registry.to_array(value.value) if _is_variable(value) else None

    def cast(self, value: Any, dtype: str) -> np.ndarray | None:
        found = registry.ask("cast", value.value, dtype) if _is_variable(value) else None
        return typing.cast("np.ndarray | None", found)

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        return without_value(plain) if _is_variable(value) and value._value is None else None


ADAPTER = _Keras()
