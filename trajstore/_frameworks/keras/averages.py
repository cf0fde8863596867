"""Frames of a model that is scored with its optimizer's moving averages in place of its weights.

Such a frame has the averages as its weights. The weights that training goes on from are part of
its training state.
"""

from collections.abc import Iterable
from typing import Any

from trajstore._base import on_disk
from trajstore._base.types import FIT, WEIGHT, Snapshot
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras import state
from trajstore._frameworks.keras.structure import Structure
from trajstore._frameworks.registry import to_array
from trajstore._history.stored import StoredFrame

_TRAINED = "trained/"


def in_place_of_weights(snapshot: Snapshot, model: Any) -> Snapshot:
    """Return a model's snapshot with the moving averages as its weights."""
    keys = {id(variable): key for key, variable in Structure(model).variables.items()}
    averages = {
        keys[id(variable)]: average
        for optimizer in _averaging(model)
        for variable, average in zip(
            optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=False
        )
        if id(variable) in keys and average is not None
    }
    snapshot.wait()
    arrays, trained = list(snapshot.values), {}
    for slot, spec in enumerate(snapshot.schema.tensors):
        if spec.alias_of is not None:
            arrays[slot] = arrays[spec.alias_of]
        elif spec.role == WEIGHT and spec.key in averages:
            trained[_TRAINED + spec.key] = on_disk.whole(arrays[slot])
            arrays[slot] = to_array(averages[spec.key]).astype(arrays[slot].dtype, copy=False)
    scored = snapshot.with_values(arrays)
    return scored.with_fit_state(trained) if snapshot.schema.has_state else scored


def _averaging(model: Any) -> list[Any]:
    found = [getattr(one, "inner_optimizer", one) for one in state.optimizers(model).values()]
    found = [inner for one in found for inner in getattr(one, "optimizers", [one])]
    return [one for one in found if getattr(one, "_model_variables_moving_average", None)]


def are_its_weights(frame: StoredFrame) -> bool:
    return any(name.startswith(_TRAINED) for name in frame.of_role(FIT))


def put_trained_weights(bindings: Iterable[Binding], frame: StoredFrame) -> None:
    """Write the weights that training goes on from, where a frame's own are averages."""
    if stored := frame.of_role(FIT):
        for binding in bindings:
            if binding.role == WEIGHT and binding.write and _TRAINED + binding.key in stored:
                binding.write(stored[_TRAINED + binding.key])
