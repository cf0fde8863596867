"""Saving a live model as a file that Keras or TensorFlow loads by itself."""

import contextlib
import io
import os
from typing import Any

from trajstore._base import optional, text
from trajstore._frameworks.keras import which_keras
from trajstore.errors import ModelError


def save_whole(model: Any, path: str) -> None:
    # Keras warns, on loading, of an optimizer that was saved before it was built.
    optimizer = getattr(model, "optimizer", None)
    if path.endswith(".keras") and hasattr(optimizer, "build"):
        optimizer.build(model.trainable_weights)  # type: ignore[union-attr]
    model.save(path)


def write_saved_model(title: str, model: Any, path: str, signature: Any) -> None:
    tf = optional.load("tensorflow", f"{title}: a SavedModel")
    keras = which_keras.package_of(model)
    if keras.backend.backend() != "tensorflow":
        raise ModelError(f"{title}: a SavedModel needs KERAS_BACKEND=tensorflow.")
    own = _own_signature(model, tf)
    if signature is None and own is None:
        raise ModelError(
            f"{title}: the model does not know its inputs. Give an input signature, such as "
            "--input pixels:float32:?,28,28."
        )
    specs = tf.nest.flatten(own if signature is None else signature)
    specs = [
        tf.TensorSpec(spec.shape, spec.dtype, spec.name or f"input_{i}")
        for i, spec in enumerate(specs)
    ]

    def predict(*inputs: Any) -> Any:
        if own is not None and len(tf.nest.flatten(own)) == len(inputs):
            return model(tf.nest.pack_sequence_as(own, inputs), training=False)
        return model(inputs[0] if len(inputs) == 1 else list(inputs), training=False)

    def named(*inputs: Any) -> dict[str, Any]:
        outputs = predict(*inputs)
        if isinstance(outputs, dict):
            return dict(outputs)
        flat = tf.nest.flatten(outputs)
        names = list(getattr(model, "output_names", None) or ())
        if not names and which_keras.inherits(model, "Sequential"):
            names = [model.layers[-1].name]
        if len(set(names)) != len(flat):
            names = [f"output_{i}" for i in range(len(flat))]
        return dict(zip(names, flat, strict=True))

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", named, input_signature=specs)
    archive.add_endpoint("serve", predict, input_signature=specs)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints the temporary path
        archive.write_out(path)


def _own_signature(model: Any, tf: Any) -> Any:
    """Return specs of the model's inputs, nested as it takes them, with a free batch size."""
    nested = getattr(model, "_functional", None) or model
    inputs = getattr(nested, "_inputs_struct", getattr(nested, "_nested_inputs", None))
    if inputs is not None:
        return tf.nest.map_structure(
            lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype, x.name.partition(":")[0]), inputs
        )
    shape = (model.get_build_config() or {}).get("input_shape")
    if isinstance(shape, list | tuple) and all(isinstance(size, int | None) for size in shape):
        return tf.TensorSpec(
            (None, *shape[1:]), model.input_dtype if hasattr(model, "input_dtype") else "float32"
        )
    return None


def loads_with_layers(saved_model: str) -> bool:
    """Return whether a SavedModel will be loaded with its layers, not just as a graph.

    Only Keras 2 writes, and reads, a SavedModel with its layers in it.
    """
    legacy = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return legacy and os.path.isfile(os.path.join(saved_model, "keras_metadata.pb"))


def for_inference(saved_model: str) -> Any:
    """Return a Keras 3 model that calls the SavedModel's graph."""
    keras = which_keras.load(which_keras.KERAS_3, "a SavedModel")
    # Keras 3's export; Keras 2's model, whose outputs are as it gave them; any other.
    for endpoint in ("serve", "__call__", "serving_default"):
        try:
            layer = keras.layers.TFSMLayer(saved_model, endpoint, trainable=False)
            break
        except Exception as error:
            problem = text.first_line(error)
    else:
        raise ModelError(f"{saved_model}: Keras cannot call this SavedModel ({problem}).")

    class Served(keras.Model):  # type: ignore[name-defined]
        def __init__(self) -> None:
            super().__init__()
            self.graph, self.built = layer, True

        def call(self, inputs: Any) -> Any:
            return self.graph(inputs)

    return Served()
