"""Carrying a Keras 2 config over to Keras 3, where the result computes the same."""

import copy
from typing import Any

from trajstore._formats import keras_configs

_MODELS = {"Sequential": "keras", "Functional": "keras.src.models.functional"}
_SPACES = ["layers", "initializers", "regularizers", "constraints"]
_SPACES += ["optimizers", "losses", "metrics"]
_CONVOLUTION_LEFTOVERS = ("groups", "kernel_initializer", "kernel_regularizer", "kernel_constraint")
# Arguments that Keras 3 dropped, and that say nothing about what the layer computes.
_DROPPED = {
    "Embedding": ("input_length",),
    "MultiHeadAttention": ("query_shape", "key_shape", "value_shape"),
    **{f"Conv{n}DTranspose": ("groups",) for n in (1, 2, 3)},
    **{f"{k}Conv{n}D": _CONVOLUTION_LEFTOVERS for k in ("Depthwise", "Separable") for n in (1, 2)},
}
_OPTIMIZER_LEFTOVERS = ("jit_compile", "is_legacy_optimizer")
_RECURRENT = ("RNN", "SimpleRNN", "LSTM", "GRU", "Bidirectional")


class NotPortable(Exception):
    pass


def to_keras_3(config: Any, keras: Any) -> Any:
    config = copy.deepcopy(config)
    if "hard_sigmoid" in keras_configs.strings(config):
        raise NotPortable("Keras 3 has another hard_sigmoid")
    for node in keras_configs.nodes(config):
        if node["class_name"] == "Model":
            node["class_name"] = "Functional"
    for node in keras_configs.nodes(config):
        if node["class_name"] == "Functional" and _has_old_nodes(node["config"]):
            _rewire(node["config"])
        elif node["class_name"] == "Sequential":
            _add_input(node["config"])
    for node in keras_configs.nodes(config):
        _upgrade(node, keras)
    for node in keras_configs.nodes(config):
        inner = (
            keras_configs.arguments(node).get("layers")
            if node["class_name"] == "Sequential"
            else None
        )
        if inner and (shape := inner[0]["config"].get("batch_shape")):
            node["build_config"] = {"input_shape": shape}
    return config


def _upgrade(node: dict[str, Any], keras: Any) -> None:
    kind, arguments = node["class_name"], keras_configs.arguments(node)
    if kind == "__tuple__" and "items" in node:
        node["config"] = {"value": node.pop("items")}
    if kind.startswith("__") or kind == "function":
        return
    if kind == "Lambda" or kind.endswith("OpLambda") or kind == "TensorFlowOpLayer":
        raise NotPortable(f"Keras 3 cannot run Keras 2's {kind} layers")
    node.pop("build_config", None)
    if isinstance(dtype := arguments.get("dtype"), dict) and "name" in keras_configs.arguments(
        dtype
    ):
        arguments["dtype"] = dtype["config"]["name"]
    shape = arguments.pop("batch_input_shape", None)
    if kind in _MODELS:
        node["module"] = _MODELS[kind]
        node["registered_name"] = kind if kind != "Sequential" else None
    elif name_module(node, keras):
        _upgrade_arguments(node["class_name"], arguments, shape)


def name_module(node: dict[str, Any], keras: Any) -> bool:
    """Add to an old config's node the Keras module that has its class. Return False if none."""
    if str(node.get("module") or "keras").partition(".")[0] not in ("keras", "tf_keras"):
        return False
    spaces = {space: getattr(keras, space) for space in _SPACES}
    spaces["optimizers.schedules"] = keras.optimizers.schedules
    # Keras 2.11 and later call their own optimizers custom.
    kind = node["class_name"].removeprefix("Custom>")
    space = next((name for name, one in spaces.items() if hasattr(one, kind)), None)
    if space and (kind == node["class_name"] or space == "optimizers"):
        node.update(class_name=kind, module=f"keras.{space}", registered_name=None)
        return True
    if "module" not in node:
        node.update(module=None, registered_name=node["class_name"])
    return False


def _upgrade_arguments(kind: str, arguments: dict[str, Any], shape: Any) -> None:
    for name in (*_DROPPED.get(kind, ()), *_OPTIMIZER_LEFTOVERS):
        arguments.pop(name, None)
    for name in ("time_major", "ragged", "decay", "robust_masking", "softmax_robust_masking"):
        if arguments.pop(name, None):
            raise NotPortable(f"Keras 3 has no {name}")
    if kind == "InputLayer" and shape is not None:
        arguments["batch_shape"] = shape["items"] if isinstance(shape, dict) else shape
    if kind == "LeakyReLU" and "alpha" in arguments:
        arguments["negative_slope"] = arguments.pop("alpha")
    if kind == "BatchNormalization" and isinstance(arguments.get("axis"), list):
        if len(arguments["axis"]) != 1:
            raise NotPortable("Keras 3 normalizes batches over one axis only")
        arguments["axis"] = arguments["axis"][0]
    if arguments.get("reduction") == "auto":
        arguments["reduction"] = "sum_over_batch_size"


def _add_input(model: dict[str, Any]) -> None:
    first: Any = model["layers"][0] if model["layers"] else {"class_name": "InputLayer"}
    if first["class_name"] != "InputLayer" and "batch_input_shape" in first["config"]:
        arguments = {name: first["config"][name] for name in ("batch_input_shape", "dtype")}
        model["layers"].insert(0, {"class_name": "InputLayer", "config": arguments})


def _has_old_nodes(model: dict[str, Any]) -> bool:
    calls = [call for layer in model["layers"] for call in layer["inbound_nodes"]]
    return not any(isinstance(call, dict) and "args" in call for call in calls)


def _rewire(model: dict[str, Any]) -> None:
    """Rewrite a Keras 2 Functional's `inbound_nodes` and outputs in Keras 3's form.

    Keras 2 counts a nested model's own graph as its first call; Keras 3 mostly does not.
    """
    layers = {layer["name"]: layer for layer in model["layers"]}
    nested = {
        name
        for name, layer in layers.items()
        if layer["class_name"] in _MODELS
        and any(one["class_name"] == "InputLayer" for one in layer["config"]["layers"])
    }

    def is_tensor(value: Any) -> bool:
        return (
            isinstance(value, list)
            and len(value) in (3, 4)
            and isinstance(value[0], str)
            and value[0] in layers
        )

    def tensors(value: Any, keywords: dict[str, Any]) -> Any:
        if is_tensor(value):
            keywords.update(value[3] if len(value) == 4 else {})
            history = [value[0], value[1] - (value[0] in nested), value[2]]
            inner = {"shape": [], "dtype": "float32", "keras_history": history}
            return {"class_name": "__keras_tensor__", "config": inner}
        if isinstance(value, dict):
            return {name: tensors(item, keywords) for name, item in value.items()}
        return [tensors(item, keywords) for item in value] if isinstance(value, list) else value

    for layer in layers.values():
        calls = []
        for call in layer["inbound_nodes"]:
            keywords: dict[str, Any] = {}
            inputs = tensors(call, keywords)
            if isinstance(inputs, list) and len(inputs) == 1:
                inputs = inputs[0]
            if isinstance(inputs, list) and layer["class_name"] in _RECURRENT:
                raise NotPortable("Keras 3 takes a recurrent layer's initial state differently")
            calls.append({"args": [inputs], "kwargs": tensors(keywords, {})})
        layer["inbound_nodes"] = calls

    def outputs(value: Any) -> Any:
        if is_tensor(value):
            once_more = value[0] in nested and layers[value[0]]["class_name"] == "Sequential"
            return [value[0], value[1] - once_more, value[2]]
        if isinstance(value, dict):
            return {name: outputs(item) for name, item in value.items()}
        return [outputs(item) for item in value]

    model["output_layers"] = outputs(model["output_layers"])
    for end in ("input_layers", "output_layers"):
        if isinstance(model[end], list) and len(model[end]) == 1:
            model[end] = model[end][0]
