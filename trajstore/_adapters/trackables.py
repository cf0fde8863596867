"""TensorFlow's objects: whatever a `tf.train.Checkpoint` could save, named by its object path."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._adapters.binding import Binding, Bundle, escape, is_a, to_array
from trajstore._base.types import ASSET, WEIGHT

# A variant, such as an iterator's position, has no array form; it is stored serialized.
_VARIANT = ".variant"


def _tf() -> Any:
    return sys.modules["tensorflow"]


def _inherits(value: Any, *names: str) -> bool:
    bases = (base for base in type(value).__mro__ if base.__module__.startswith("tensorflow."))
    return any(base.__name__ in names for base in bases)


def is_trackable(value: Any) -> bool:
    if "tensorflow" not in sys.modules or isinstance(value, Mapping | list | tuple):
        return False
    variable = is_a(value, "tensorflow", "Variable") or is_a(value, "keras", "Variable")
    return not variable and _inherits(value, "Trackable", "PartitionedVariable")


def children(value: Any) -> Iterator[tuple[str | None, Any]]:
    """What it tracks. The step is None for a checkpoint's root, whose children are its own."""
    if _is_sharded(value):
        return
    checkpoint = _inherits(value, "Checkpoint", "CheckpointV1")
    for step, child in _tf().train.TrackableView.children(value).items():
        if checkpoint and step == "root":
            yield None, child
        elif not (checkpoint and step == "save_counter") and not _inherits(child, "Function"):
            yield step, child


def _is_sharded(value: Any) -> bool:
    return _inherits(value, "ShardedVariableMixin", "PartitionedVariable")


def own_values(value: Any, key: str, name: str) -> Binding | Bundle | None:
    """What it saves itself, apart from its children."""
    if _is_sharded(value):
        shape, dtype = tuple(value.shape), value.dtype.base_dtype.name

        def whole() -> np.ndarray:
            return to_array(_tf().convert_to_tensor(value))

        return Binding(key, name, whole, value.assign, WEIGHT, id(value), shape, dtype)
    if _inherits(value, "PythonState"):
        return Bundle(
            key,
            name,
            ASSET,
            lambda: {"state": to_array(value.serialize())},
            lambda found: value.deserialize(found["state"].item()),
        )
    if _inherits(value, "StaticHashTable"):
        return _static_table(value, key, name)
    serialize = getattr(type(value), "_serialize_to_tensors", None)
    if serialize is None or serialize.__qualname__.split(".")[0] in _SAVE_NOTHING:
        return None
    role = ASSET if _inherits(value, "IteratorBase", "LookupInterface") else WEIGHT
    return Bundle(key, name, role, lambda: _save(value), lambda found: _load(value, found))


_SAVE_NOTHING = ("Trackable", "AutoTrackable")


def _save(value: Any) -> dict[str, np.ndarray]:
    found = {}
    for part, tensor in value._serialize_to_tensors().items():
        tensor = tensor() if callable(tensor) else tensor
        if getattr(tensor, "dtype", None) == _tf().variant:
            part, tensor = part + _VARIANT, _tf().io.serialize_tensor(tensor)
        found[escape(part)] = to_array(tensor)
    return found


def _load(value: Any, found: Mapping[str, np.ndarray]) -> None:
    tf, tensors = _tf(), {}
    for step, array in found.items():
        part = step.replace("%2F", "/").replace("%25", "%") if step != "%" else ""
        if part.endswith(_VARIANT):
            tensors[part.removesuffix(_VARIANT)] = tf.io.parse_tensor(array.item(), tf.variant)
        else:
            tensors[part] = tf.constant(array, tf.string if array.dtype == object else None)
    value._restore_from_tensors(tensors)


def _static_table(table: Any, key: str, name: str) -> Bundle:
    """It can never change, so restoring it means checking that it is the same."""

    def read() -> dict[str, np.ndarray]:
        keys, values = map(to_array, table.export())
        order = np.argsort(keys)
        return {"keys": keys[order], "values": values[order]}

    def misfit(found: Mapping[str, np.ndarray]) -> str | None:
        same = all(np.array_equal(found.get(part), own) for part, own in read().items())  # type: ignore[arg-type]
        return None if same else "a static table with other entries, which cannot be changed"

    return Bundle(key, name, ASSET, read, lambda found: None, misfit)
