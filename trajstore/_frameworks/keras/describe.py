"""Describing a live model: its architecture, what is frozen, and how it was compiled."""

import contextlib
import copy
import json
import types
import warnings
from collections import Counter
from typing import Any

from trajstore._base import text
from trajstore._base.types import Description, ModelPart, Training
from trajstore._formats import keras_configs
from trajstore._frameworks.keras import arguments, customs, training, which_keras
from trajstore._frameworks.keras.structure import Structure, outline, repeated_calls

_SETTING = frozenset((bool, int, float, str, types.FunctionType))


class Describer:
    """Describes one model at each frame, reusing the last description if nothing changed."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._settings: Any = None
        self._description: Description | None = None
        self._compiled_with: Any = None
        self._training: Training | None = None

    def part(self, key: str, model: Structure) -> ModelPart:
        settings = _settings(model)
        if settings != self._settings:
            self._description, self._settings = self._describe(model), settings
        compiled_with = getattr(model.root, "_compile_config", None)
        if compiled_with is not self._compiled_with:
            self._training = training.describe(self._title, model.root) if compiled_with else None
            self._compiled_with = compiled_with
        return ModelPart(key, self._description, model.frozen(), self._training)

    def _describe(self, model: Structure) -> Description:
        keras = which_keras.package_of(model.root)
        details: dict[str, Any] = {
            "framework": which_keras.name_of(keras),
            "version": keras.__version__,
            "backend": keras.backend.backend(),
            "class": type(model.root).__name__,
            "tied": model.tied,
            "by_layer": model.by_layer("keras 2"),
        }
        config, found, layers = None, [], []
        try:
            layers = _layers(model, keras)
            config = _config(model.root, keras)
            details["layers"] = layers
            found = _customs(model.layers, config, keras)
        except Exception as error:
            config, details["problem"] = None, " ".join(str(error).split())[:200]
            if self._description is None or self._description.config is not None:
                text.warn(
                    f"{self._title}: the model has no usable config ({details['problem']}). Its "
                    "weights are stored; `restore` puts them into a model that you build, and "
                    "`load(part=...)` rebuilds a submodel."
                )
        fingerprint = keras_configs.fingerprint(
            config,
            details["framework"],
            sorted((one.key, str(one.shape), one.dtype or "") for one in model.bindings),
            [layer["policy"] for layer in details.get("layers", ())],
            sorted(customs.code_digest(thing) for _, thing in found),
        )
        parts = _parts(model, keras, config is not None) if layers else {}
        try:
            if parts:
                inner = [one for at, one in outline(model.root) if config or _is_in(at, parts)]
                found = _customs(inner, [config, parts], keras)
        except ValueError:  # of namesakes
            parts = {}
        if layers:
            details["layers"] = layers
        if parts:
            details["parts"] = {path: json.dumps(one) for path, one in parts.items()}
        # What the config does not say. Without any, the fingerprint is what it has always been.
        scales = [(one["path"], one["lora"]) for one in layers if "lora" in one]
        settings = [(one["path"], one["settings"]) for one in layers if "settings" in one]
        if parts or settings or any(lora["alpha"] != lora["rank"] for _, lora in scales):
            details["config_fingerprint"] = fingerprint
            codes = sorted(customs.code_digest(thing) for _, thing in found)
            fingerprint = keras_configs.fingerprint(parts, fingerprint, scales + settings, codes)
        records = tuple(customs.record(self._title, name, thing) for name, thing in found)
        return Description(fingerprint, config and json.dumps(config), details, records)


def _customs(layers: list[Any], config: Any, keras: Any) -> list[tuple[str, Any]]:
    named = keras_configs.strings(config)
    things = []
    for thing in customs.find(layers):
        name = keras.utils.get_registered_name(thing)
        is_layer = isinstance(thing, type) and which_keras.class_inherits(thing, "Layer")
        if thing.__name__ != "<lambda>" and (is_layer or {name, thing.__name__} & named):
            things.append((name, thing))
    if twice := named & customs.namesakes(things):
        raise ValueError(
            f"different classes or functions in it are all named {text.listing(twice)}"
        )
    # Keras stores a lambda's bytecode without the globals that it uses.
    lambdas = {id(one): one for one in layers if which_keras.inherits(one, "Lambda")}.values()
    names = Counter(layer.name for layer in lambdas)
    for layer in lambdas:
        for field, attribute in customs.LAMBDA_FIELDS.items():
            function = getattr(layer, attribute, None)
            anonymous = getattr(function, "__name__", "") == "<lambda>"
            if anonymous and layer.name in named and names[layer.name] == 1:
                things.append((customs.lambda_name(layer.name, field), function))
    return things


def _settings(model: Structure) -> Any:
    """Return a cheap summary of a model, which differs whenever its config is likely to."""
    public = [
        [(k, v) for k, v in vars(layer).items() if type(v) in _SETTING and k[0] != "_"]
        for layer in model.layers
    ]
    policies = [getattr(layer, "_dtype_policy", None) for layer in model.layers]
    tables = [vars(layer).get("lookup_table") for layer in model.layers]
    return model.layers, public, policies, tables, [(one.key, one.shape) for one in model.bindings]


def _sharing_scope(keras: Any) -> contextlib.AbstractContextManager[Any]:
    """Return a context in which Keras marks shared layers in a config, as in its own files."""
    if which_keras.name_of(keras) == which_keras.KERAS_2:
        return contextlib.nullcontext()
    from keras.src.saving.serialization_lib import ObjectSharingScope

    return ObjectSharingScope()


def _config(model: Any, keras: Any) -> Any:
    with warnings.catch_warnings(), _sharing_scope(keras):
        warnings.simplefilter("ignore")  # about lambdas, which `load` deals with
        if which_keras.name_of(keras) == which_keras.KERAS_2 and hasattr(model, "to_json"):
            config = json.loads(model.to_json())
        else:
            config = _serialize_uncompiled(model, keras)
    keras_configs.detach(config)
    for _, layer in outline(model):
        if called := repeated_calls(layer):
            _list_repeats(config, layer.name, [one.name for one in called])
    return config


def _list_repeats(config: Any, name: str, called: list[str]) -> None:
    """Edit the config so that a Sequential lists its layers once for each call.

    Keras lists each only once, which would rebuild another model.
    """
    for given in map(keras_configs.arguments, keras_configs.nodes(config)):
        if given.get("name") == name and "output_layers" not in given:
            listed = {one["config"].get("name"): one for one in given.get("layers", ())}
            if listed.keys() == set(called):
                given["layers"] = [copy.deepcopy(listed[one]) for one in called]


def _serialize_uncompiled(model: Any, keras: Any) -> Any:
    """Return the config that `to_json` gives, without the compile settings.

    A loss that cannot be serialized must not cost the whole config.
    """
    attributes = vars(model)
    compiled_with = attributes.pop("_compile_config", None)
    try:
        return json.loads(json.dumps(keras.utils.serialize_keras_object(model)))
    finally:
        if compiled_with is not None:
            attributes["_compile_config"] = compiled_with


def _parts(model: Structure, keras: Any, has_config: bool) -> dict[str, Any]:
    """Return, by path, the configs of submodels that can be rebuilt without their outer class."""
    holding = set(map(id, model.holders.values()))
    layers = dict(outline(model.root))
    found, described = {}, {""} if has_config else set()
    for path, layer in list(layers.items())[1:]:
        parent = layers[above := path.rpartition("/")[0]]
        is_users = not which_keras.is_keras_own(type(parent))
        has_model = any(which_keras.inherits(one, "Model") for one in (parent, layer))
        if above in described and not (is_users and has_model):
            described.add(path)
        elif id(layer) in holding:
            with contextlib.suppress(Exception):  # `load` says that it has no config
                found[path] = _config(layer, keras)
                described.add(path)
    return found


def _is_in(path: str, parts: dict[str, Any]) -> bool:
    return any(f"{path}/".startswith(f"{part}/") for part in parts)


def _layers(model: Structure, keras: Any) -> list[dict[str, Any]]:
    found, firsts = [], dict[int, str]()
    layers = dict(outline(model.root))
    keys, of_subclasses = _keys_by_path(model, layers), arguments.describe(model.root)
    for path, layer in layers.items():
        found.append(described := _layer(path, layer, keras) | of_subclasses.get(path, {}))
        if path in keys:
            described["key"] = keys[path]
        if (first := firsts.setdefault(id(layer), path)) != path:
            described["same_as"] = first
    return found


def _keys_by_path(model: Structure, layers: dict[str, Any]) -> dict[str, str]:
    """Map each layer's path to its key.

    A shared layer has a key at each of its places, so it is looked up under its parent's.
    """
    below = {(key.rpartition("/")[0], id(one)): key for key, one in model.holders.items() if key}
    keys = {"": ""}
    for path, layer in list(layers.items())[1:]:
        above = keys.get(path.rpartition("/")[0])
        if above is not None and (above, id(layer)) in below:
            keys[path] = below[above, id(layer)]
    return keys


def _layer(path: str, layer: Any, keras: Any) -> dict[str, Any]:
    """Return the facts about a layer that no config has if a subclass made the layer itself."""
    described = {"path": path, "name": layer.name, "policy": layer.dtype_policy.name}
    if getattr(layer, "lora_enabled", False):
        with contextlib.suppress(AttributeError, TypeError):  # a class with a LoRA of its own
            described["lora"] = {"rank": int(layer.lora_rank), "alpha": float(layer.lora_alpha)}
    if getattr(layer, "quantization_mode", None) and (shape := _unpacked_shape(layer)):
        described["kernel_shape"] = [int(size) for size in shape]
        if isinstance(equation := getattr(layer, "equation", None), str):
            described["equation"] = equation
    with contextlib.suppress(Exception):
        if layer.built and (build := layer.get_build_config()):
            described["build"] = json.loads(json.dumps(keras.utils.serialize_keras_object(build)))
    return described


def _unpacked_shape(layer: Any) -> Any:
    if which_keras.inherits(layer, "Embedding"):
        return layer.input_dim, layer.output_dim
    return getattr(layer, "kernel_shape", None)
