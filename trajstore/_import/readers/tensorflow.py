"""TensorFlow's checkpoints, and the one inside a SavedModel."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trajstore._adapters.keras.imported import OBJECT_GRAPH, VARIABLE_SUFFIX
from trajstore._base import optional
from trajstore._base.types import ASSET, STATE, TF_CHECKPOINT, WEIGHT
from trajstore._formats import keras_files
from trajstore._import.readers.arrays import natural_order
from trajstore._import.readers.checkpoint import Checkpoint, Tensor, old_training, snapshot

# Keras 3's optimizer also holds the model's weights, and a checkpoint may reach them through it.
_STATE = re.compile(
    r"\.OPTIMIZER_SLOT|(^|/)(save_counter$|keras_api/|_?seed_generator|_?metrics/|_loss_tracker/"
    r"|\w*optimizer\w*/(?!_trainable_variables/))"
)


def read_checkpoint(files: Sequence[Path]) -> Checkpoint:
    return Checkpoint(snapshot(_tensors(files[0].with_suffix("")), TF_CHECKPOINT))


def read_saved_model(files: Sequence[Path]) -> Checkpoint:
    folder = files[0].parent
    description = training = None
    if root := _keras_metadata(folder / "keras_metadata.pb"):
        config = root.get("model_config") or {k: root.get(k) for k in ("class_name", "config")}
        version = root.get("keras_version", "2")
        description = keras_files.describe(json.dumps(config), version=version, upgrade=False)
        training = old_training(root.get("training_config"))
    tensors = _tensors(folder / "variables" / "variables")
    return Checkpoint(snapshot(tensors, TF_CHECKPOINT, description, training))


def _tensors(prefix: Path) -> Iterator[Tensor]:
    tf = optional.load("tensorflow", f"{prefix}: reading it")
    reader = tf.train.load_checkpoint(str(prefix))
    for stored in sorted(reader.get_variable_to_shape_map(), key=natural_order):
        key = stored.removesuffix(VARIABLE_SUFFIX)
        role = STATE if _STATE.search(key) else WEIGHT
        if key == OBJECT_GRAPH or "/.ATTRIBUTES/" in key:
            role = ASSET
        yield role, key, key, reader.get_tensor(stored)


def _keras_metadata(path: Path) -> dict[str, Any] | None:
    """What Keras 2 noted of the root model: JSON inside a protocol buffer."""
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
