"""TensorFlow's objects: whatever a `tf.train.Checkpoint` could save, named by its object path."""

import sys
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import optional
from trajstore._base.keys import escape, unescape
from trajstore._base.types import ASSET, WEIGHT
from trajstore._frameworks.binding import Adapter, Binding, Bundle, Place, Recognized, without_value
from trajstore._frameworks.registry import to_array

if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = optional.Later("tensorflow")

# A variant, such as an iterator's position, has no array form; it is stored serialized.
_VARIANT = ".variant"
_SAVE_NOTHING = ("Trackable", "AutoTrackable")


class _TensorFlow(Adapter):
    def find(self, value: Any, place: Place) -> Recognized | None:
        if isinstance(value, Mapping | list | tuple):
            if not place.tracked:  # under a trackable, only what it tracks counts
                return None
        elif _is_variable(value) or not _inherits(value, "Trackable", "PartitionedVariable"):
            return None
        own = _own_values(value, place.key, place.name)
        kind = "tensor" if isinstance(own, Binding) else "module"
        return Recognized(kind, own=own, children=_children(value))

    def to_array(self, value: Any) -> np.ndarray | None:
        if isinstance(value, tf.Variable):
            # Under Keras 2's mixed precision a variable may read as rounded; its dtype is true.
            plain = type(value).__name__ == "ResourceVariable"
            value = value.value() if plain else tf.convert_to_tensor(value, dtype=value.dtype)
            if plain and value.shape.rank and value.dtype.name != "string":
                # No copy is needed: while this tensor lives, TensorFlow updates a copy of its own.
                array: np.ndarray = value._numpy()
                array.flags.writeable = False
                return array
        if not isinstance(value, tf.Tensor):
            return None
        copied = value.numpy()
        return np.asarray(copied, object if isinstance(copied, bytes) else None)

    def cast(self, value: Any, dtype: str) -> np.ndarray | None:
        is_own = isinstance(value, tf.Variable | tf.Tensor)
        return self.to_array(tf.cast(value, dtype)) if is_own else None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        empty = type(value).__name__ == "UninitializedVariable" and not value.is_initialized()
        return without_value(plain) if empty else None

    def like(self, old: Any, array: np.ndarray) -> Any:
        return tf.constant(array, old.dtype) if isinstance(old, tf.Tensor) else None


ADAPTER = _TensorFlow()


def _inherits(value: Any, *names: str) -> bool:
    bases = (base for base in type(value).__mro__ if base.__module__.startswith("tensorflow."))
    return any(base.__name__ in names for base in bases)


def _is_variable(value: Any) -> bool:
    return isinstance(value, (tf.Variable, getattr(sys.modules.get("keras"), "Variable", ())))


def _children(value: Any) -> Iterator[tuple[str | None, Any]]:
    """Yield the children that an object tracks, each with its step.

    The step is None for a checkpoint's root, whose children count as the checkpoint's own.
    """
    if _is_sharded(value):
        return
    checkpoint = _inherits(value, "Checkpoint", "CheckpointV1")
    for step, child in tf.train.TrackableView.children(value).items():
        if checkpoint and step == "root":
            yield None, child
        elif not (checkpoint and step == "save_counter") and not _inherits(child, "Function"):
            yield step, child


def _is_sharded(value: Any) -> bool:
    return _inherits(value, "ShardedVariableMixin", "PartitionedVariable")


def _own_values(value: Any, key: str, name: str) -> Binding | Bundle | None:
    """Bind the values that a trackable saves itself, apart from its children's."""
    if _is_sharded(value):
        shape, dtype = tuple(value.shape), value.dtype.base_dtype.name

        def whole() -> np.ndarray:
            return to_array(tf.convert_to_tensor(value))

        return Binding(key, name, whole, value.assign, WEIGHT, id(value), shape, dtype)
    if _inherits(value, "PythonState"):

        def write(found: Mapping[str, np.ndarray]) -> None:
            value.deserialize(found["state"].item())

        return Bundle(key, name, ASSET, lambda: {"state": to_array(value.serialize())}, write)
    if _inherits(value, "StaticHashTable"):
        return _static_table(value, key, name)
    serialize = getattr(type(value), "_serialize_to_tensors", None)
    if serialize is None or serialize.__qualname__.split(".")[0] in _SAVE_NOTHING:
        return None
    role = ASSET if _inherits(value, "IteratorBase", "LookupInterface") else WEIGHT
    return Bundle(key, name, role, lambda: _save(value), lambda found: _load(value, found))


def _save(value: Any) -> dict[str, np.ndarray]:
    found = {}
    for part, tensor in value._serialize_to_tensors().items():
        tensor = tensor() if callable(tensor) else tensor
        if getattr(tensor, "dtype", None) == tf.variant:
            part, tensor = part + _VARIANT, tf.io.serialize_tensor(tensor)
        found[escape(part)] = to_array(tensor)
    return found


def _load(value: Any, found: Mapping[str, np.ndarray]) -> None:
    tensors = {}
    for step, array in found.items():
        part = unescape(step)
        if part.endswith(_VARIANT):
            tensors[part.removesuffix(_VARIANT)] = tf.io.parse_tensor(array.item(), tf.variant)
        else:
            tensors[part] = tf.constant(array, tf.string if array.dtype == object else None)
    value._restore_from_tensors(tensors)


def _static_table(table: Any, key: str, name: str) -> Bundle:
    """Bind a static hash table. It cannot change, so a restore only checks that it is the same."""

    def read() -> dict[str, np.ndarray]:
        keys, values = map(to_array, table.export())
        order = np.argsort(keys)
        return {"keys": keys[order], "values": values[order]}

    def misfit(found: Mapping[str, np.ndarray]) -> str | None:
        same = all(np.array_equal(found.get(part), own) for part, own in read().items())  # type: ignore[arg-type]
        return None if same else "a static table with other entries, which cannot be changed"

    return Bundle(key, name, ASSET, read, lambda found: None, misfit)
