"""Putting frames that another program wrote into a model. Their keys are that program's."""

import contextlib
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MethodType
from typing import Any

import numpy as np

from trajstore._base import optional, text, types
from trajstore._base.nesting import is_reserved
from trajstore._base.types import ASSET, STATE, WEIGHT
from trajstore._frameworks.keras import h5_matching, which_keras
from trajstore._frameworks.keras import state as keras_state
from trajstore._frameworks.keras.assets import unpack_files
from trajstore._frameworks.keras.structure import Structure
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError, TrajstoreError

OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
STORE_ASSETS, OPTIMIZER = "assets", "optimizer/"


def positional_keys(frame: StoredFrame, model: Structure) -> dict[str, int] | None:
    """Return the frame's slot for each model key; None unless the frame is keyed by position."""
    schema = frame.schema
    slots = list(frame.slots.values())
    if schema.tree == types.IN_ORDER:
        keys = [one.key for one in model.bindings if one.role == WEIGHT]
    elif schema.tree in (types.BY_LAYER, types.BY_LAYER_H5):
        parts = frame.reader.models()
        native = bool(parts and parts[0].description and _is_keras_3(parts[0].description))
        order = "h5" if schema.tree == types.BY_LAYER_H5 else "own" if native else "keras 2"
        layers = model.by_layer(order)
        if order == "h5":
            layers.append([key for key in model.variables if "/" not in key])
        keys = [key for layer in layers for key in layer]
        if order == "h5" and len(keys) == len(slots):
            return h5_matching.match(frame, model, layers)
        slots.sort(key=lambda slot: types.layer_place(schema.tensors[slot].key))
    else:
        return None
    if len(keys) != len(slots):
        raise ModelError(
            f"{frame.title} has {len(slots)} weights, and the model has {len(keys)}. "
            "It must be built, and have the same layers."
        )
    return dict(zip(keys, slots, strict=True))


def _is_keras_3(description: types.Description) -> bool:
    return description.details.get("framework") == which_keras.KERAS_3


def load_through_file(frame: StoredFrame, model: Structure, part: str | None) -> bool:
    """Load a frame through Keras's or TensorFlow's own file loader, which does the matching.

    Return False if the frame came from neither a Keras weights store nor a TensorFlow checkpoint.
    """
    tree = frame.schema.tree
    if tree not in (types.KERAS_STORE, types.TF_CHECKPOINT):
        return False
    before = [(one, one.read()) for one in model.bindings]
    try:
        with tempfile.TemporaryDirectory(prefix="trajstore-") as folder:
            if tree == types.KERAS_STORE:
                _load_store(frame, model.root, Path(folder))
            else:
                _load_checkpoint(frame, model, Path(folder), part)
    except Exception as error:
        for one, value in before:
            if one.write and value is not None:
                one.write(value)
        if isinstance(error, TrajstoreError):
            raise
        raise ModelError(
            f"{frame.title} does not fit the model, which is unchanged ({text.first_line(error)})."
        ) from error
    model.finalize()
    return True


@contextlib.contextmanager
def loading_optimizer(frame: StoredFrame, model: Any) -> Iterator[None]:
    """Check that the frame's optimizer state suits the model, and assign it after the block."""
    state, optimizer = frame.of_role(STATE), getattr(model, "optimizer", None)
    specs = [one for one in state.specs() if one.key.startswith(OPTIMIZER)]
    if optimizer is None or not specs:
        lacking = "the model is not compiled" if specs else "its file had no optimizer"
        raise ModelError(f"{frame.title}: cannot restore the training state, as {lacking}.")
    if hasattr(optimizer, "_create_all_weights"):  # one of Keras 2's first kind
        optimizer._create_all_weights(model.trainable_variables)
    elif not (
        getattr(optimizer, "built", False)
        or getattr(optimizer, "_built", False)
        or _was_idle(model, specs)
    ):
        optimizer.build(model.trainable_variables)
    variables = (
        optimizer.variables()
        if isinstance(optimizer.variables, MethodType)
        else optimizer.variables
    )
    # A loss scale's own variables come first, and Keras's file has them all again for that.
    shallow = [one for one in specs if one.key.count("/") == min(s.key.count("/") for s in specs)]
    specs = shallow if len(shallow) == len(variables) else specs
    if [one.shape for one in specs] != [tuple(one.shape) for one in variables]:
        raise ModelError(
            f"{frame.title}: its optimizer has {len(specs)} variables, which do not fit the "
            f"{len(variables)} of this {type(optimizer).__name__}. Compile the model as it was "
            "trained, with the same Keras, or leave out state=True."
        )
    yield
    for variable, array in zip(variables, state.read([one.name for one in specs]), strict=True):
        variable.assign(array)


def _was_idle(model: Any, specs: list[types.TensorSpec]) -> bool:
    """Whether the default optimizer was stored unbuilt, as in a GAN that trains with others.

    Keras's own loader restores those others, with the weights.
    """
    has_others = len(keras_state.optimizers(model)) > 1
    return has_others and not any(one.shape for one in specs)


def write_store(frame: StoredFrame, path: Path | str, *, with_optimizer: bool = True) -> None:
    """Write a frame as the .weights.h5 file that it came from."""
    h5py = optional.load("h5py", "reading this frame")
    with h5py.File(path, "w") as file:
        file.require_group("vars")
        state = frame.of_role(STATE)  # Keras 2 stores its metrics' sums, and wants them back
        specs, arrays = frame.specs() + state.specs(), frame.read() + state.read()
        for spec, array in zip(specs, arrays, strict=True):
            if is_reserved(spec.key) or (spec.key.startswith(OPTIMIZER) and not with_optimizer):
                continue
            if spec.dtype == "bfloat16":
                file[spec.key] = array.view("V2")
                file[spec.key].attrs["dtype"] = "bfloat16"
            else:
                file[spec.key] = array


def _load_store(frame: StoredFrame, model: Any, folder: Path) -> None:
    write_store(frame, folder / "frame.weights.h5", with_optimizer=False)
    # Keras would insist on the optimizer's variables too.
    optimizer = vars(model).pop("optimizer", None)
    try:
        model.load_weights(str(folder / "frame.weights.h5"))
    finally:
        if optimizer is not None:
            vars(model)["optimizer"] = optimizer
    if STORE_ASSETS in (assets := frame.of_role(ASSET)):
        unpack_files(assets[STORE_ASSETS], folder / "assets")
        saving = sys.modules[f"{which_keras.package_of(model).__name__}.src.saving.saving_lib"]
        store = saving.DiskIOStore(str(folder / "assets"), mode="r")
        saving._load_state(model, None, store, "", False, set())


def object_graph(data: bytes) -> Any:
    module = optional.load(
        "tensorflow.core.protobuf.trackable_object_graph_pb2", "reading this frame"
    )
    return module.TrackableObjectGraph.FromString(data)


def _without_absent(data: bytes, values: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return a checkpoint's object graph without the variables that `values` lacks.

    The checkpoint may have been imported without its training state.
    """
    graph = object_graph(data)
    for node in graph.nodes:
        keys = [one.checkpoint_key for one in node.attributes]
        if any(key.endswith(VARIABLE_SUFFIX) and key not in values for key in keys):
            del node.attributes[:]
    return np.array(graph.SerializeToString(), object)


def _load_checkpoint(frame: StoredFrame, model: Structure, folder: Path, part: str | None) -> None:
    tf = optional.load("tensorflow", "reading this frame")
    values: dict[str, np.ndarray] = {}
    for tensors in (frame, frame.of_role(STATE), frame.of_role(ASSET)):
        for spec, array in zip(tensors.specs(), tensors.read(), strict=True):
            whole = spec.key == OBJECT_GRAPH or "/.ATTRIBUTES/" in spec.key
            if not is_reserved(spec.key):
                values[spec.key if whole else spec.key + VARIABLE_SUFFIX] = array
    if OBJECT_GRAPH in values:
        values[OBJECT_GRAPH] = _without_absent(values[OBJECT_GRAPH].item(), values)
    prefix = str(folder / "frame")
    tensors_in = [tf.constant(array) for array in values.values()]
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=list(values),
        shape_and_slices=[""] * len(values),
        tensors=tensors_in,
    )
    part = part or ("model" if any(key.startswith("model/") for key in values) else None)
    checkpoint = (
        tf.train.Checkpoint(**{part: model.root}) if part else tf.train.Checkpoint(model.root)
    )
    checkpoint.read(prefix).expect_partial()
    for layer in model.layers:  # or a later `compile` would look for its optimizer in this folder
        layer._deferred_dependencies.clear()
    stored = {types.checksum(array.tobytes()) for array in values.values() if array.dtype != object}
    for one in model.bindings:
        value = one.read()
        if (
            one.role == WEIGHT
            and value is not None
            and types.checksum(value.tobytes()) not in stored
        ):
            raise ValueError(f"the checkpoint has nothing for {one.name!r}")
