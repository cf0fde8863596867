"""TensorFlow's checkpoints, and the one inside a SavedModel."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes, optional
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import ASSET, STATE, TF_CHECKPOINT, WEIGHT
from trajstore._checkpoints.formats.arrays import natural_order
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Tensor, of_tensors, old_training
from trajstore._formats import keras_files
from trajstore._frameworks.keras.imported import OBJECT_GRAPH, VARIABLE_SUFFIX, object_graph

# Keras 3's optimizer also holds the model's weights, and a checkpoint may reach them through it.
_STATE = re.compile(
    r"\.OPTIMIZER_SLOT|(^|/)(save_counter$|keras_api/|_?seed_generator|_?metrics/|_loss_tracker/"
    r"|\w*optimizer\w*/(?!_trainable_variables/))"
)
_OLD_STATE = re.compile(
    r"(^|/)(beta[12]_power|global_step|Ada[a-z]+W?|Nadam|Momentum|RMS[pP]rop|Ftrl|SGD)(_[0-9]+)?(/|$)"
)
_OPTIMIZER_PARTS = {"_iterations", "iter", "beta1_power"}


def read_checkpoint(files: Sequence[Path]) -> Checkpoint:
    return _with_state(of_tensors(_tensors(files[0].with_suffix("")), TF_CHECKPOINT))


def read_saved_model(files: Sequence[Path]) -> Checkpoint:
    folder = files[0].parent
    description = training = None
    if root := _keras_metadata(folder / "keras_metadata.pb"):
        config = root.get("model_config") or {k: root.get(k) for k in ("class_name", "config")}
        version = root.get("keras_version", "2")
        description = keras_files.describe(json.dumps(config), version=version, upgrade=False)
        training = old_training(root.get("training_config"))
    tensors = _tensors(folder / "variables" / "variables")
    return _with_state(of_tensors(tensors, TF_CHECKPOINT, description, training))


def _with_state(found: Checkpoint) -> Checkpoint:
    found.state += ["optimizer and counters"] * any(one.role == STATE for one in found.bindings)
    return found


def _tensors(prefix: Path) -> Iterator[Tensor]:
    tf = optional.load("tensorflow", f"{prefix}: reading it")
    reader = tf.train.load_checkpoint(str(prefix))
    shapes, kinds = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    names = sorted(shapes, key=natural_order)
    if OBJECT_GRAPH in shapes:
        nodes = object_graph(reader.get_tensor(OBJECT_GRAPH)).nodes
        weights, state = _by_graph(nodes)
        every = (one for node in nodes for one in node.attributes)
        state |= {one.checkpoint_key for one in every if "seed_generator" in one.full_name}
        names = list(dict.fromkeys([*(one for one in weights if one in shapes), *names]))
    else:
        state = {name for name in names if _is_slot(name, shapes)}
    for stored in names:
        key = stored.removesuffix(VARIABLE_SUFFIX)
        role = STATE if stored in state or _STATE.search(key) else WEIGHT
        if key == OBJECT_GRAPH or "/.ATTRIBUTES/" in key:
            role = ASSET
        kind, read = kinds[stored], partial(_read, reader, stored)
        is_number = kind.is_floating or kind.is_integer
        own = OnDisk(dtypes.resolve(kind.name), tuple(shapes[stored]), read) if is_number else None
        yield role, key, key, own or reader.get_tensor(stored)


def _read(reader: Any, name: str) -> np.ndarray:
    return np.asarray(reader.get_tensor(name))


def _by_graph(nodes: Any) -> tuple[list[str], set[str]]:
    """Split the variables into weights, in the model's order, and the optimizers' state.

    A weight is a variable that the object graph reaches without passing through an optimizer.
    """
    seen: set[int] = set()
    weights: list[str] = []
    optimizers, waiting = [], [0]
    while waiting:
        if (number := waiting.pop()) in seen:
            continue
        seen.add(number)
        children = {one.local_name: one.node_id for one in nodes[number].children}
        if nodes[number].slot_variables or children.keys() & _OPTIMIZER_PARTS:
            optimizers.append(children)
            continue
        weights += [one.checkpoint_key for one in nodes[number].attributes]
        # A SavedModel lists its variables. Otherwise a layer's own come before its sublayers'.
        ranks = {
            name: (name != "variables", not nodes[at].attributes) for name, at in children.items()
        }
        waiting += [children[name] for name in sorted(children, key=ranks.__getitem__)[::-1]]
    state: set[str] = set()
    waiting = [
        at for one in optimizers for name, at in one.items() if name != "_trainable_variables"
    ]
    while waiting:
        if (number := waiting.pop()) not in seen:
            seen.add(number)
            state.update(one.checkpoint_key for one in nodes[number].attributes)
            waiting += [one.node_id for one in nodes[number].children]
    return weights, state


def _is_slot(name: str, shapes: Mapping[str, Any]) -> bool:
    """Return whether a name is a TensorFlow 1 optimizer slot, such as "dense/kernel/Adam"."""
    owner, _, last = name.rpartition("/")
    if last == "ExponentialMovingAverage":
        return False
    return shapes.get(owner) == shapes[name] or bool(_OLD_STATE.search(name))


def _keras_metadata(path: Path) -> dict[str, Any] | None:
    """Return the JSON that Keras 2 wrote about the root model in a protocol buffer, or None."""
    if not path.exists():
        return None
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.unknown_fields import UnknownFieldSet

    def fields(data: bytes) -> list[Any]:
        return list(UnknownFieldSet(Empty.FromString(data)))

    node_path, metadata = 3, 5
    for node in fields(path.read_bytes()):
        found = {field.field_number: field.data for field in fields(node.data)}
        if found.get(node_path) == b"root":
            root = json.loads(found[metadata])
            return root if root.get("config") or root.get("model_config") else None
    return None
