"""A live model as records: its architecture, what is frozen, and how it was compiled."""

import contextlib
import json
import types
import warnings
from collections import Counter
from typing import Any

from trajstore._adapters.keras import customs, training, which_keras
from trajstore._adapters.keras.structure import Structure, outline
from trajstore._base import configs, text
from trajstore._base.types import Custom, Description, ModelPart, Training

_SETTING = frozenset((bool, int, float, str, types.FunctionType))


class Describer:
    """Describes one model again only when something about it has changed."""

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
        config, found = None, []
        try:
            config = _config(model.root, keras)
            details["layers"] = [_layer(path, one, keras) for path, one in outline(model.root)]
            found = self._customs(model, config, keras)
        except Exception as error:
            config, details["problem"] = None, " ".join(str(error).split())[:200]
            if self._description is None or self._description.config is not None:
                text.warn(
                    f"{self._title}: the model has no usable config ({details['problem']}). Its "
                    "weights are stored; `restore` puts them into a model that you build."
                )
        fingerprint = configs.fingerprint(
            config,
            details["framework"],
            sorted((one.key, str(one.shape), one.dtype or "") for one in model.bindings),
            [layer["policy"] for layer in details.get("layers", ())],
            sorted(custom.code for custom in found),
        )
        return Description(fingerprint, config and json.dumps(config), details, tuple(found))

    def _customs(self, model: Structure, config: Any, keras: Any) -> list[Custom]:
        named = configs.strings(config)
        things = []
        for thing in customs.find(model.layers):
            name = keras.utils.get_registered_name(thing)
            is_layer = isinstance(thing, type) and which_keras.class_inherits(thing, "Layer")
            if thing.__name__ != "<lambda>" and (is_layer or {name, thing.__name__} & named):
                things.append((name, thing))
        if twice := named & customs.namesakes(things):
            raise ValueError(
                f"different classes or functions in it are all named {text.listing(twice)}"
            )
        # Keras stores a lambda's bytecode without the globals that it uses.
        lambdas = {
            id(one): one for one in model.layers if which_keras.inherits(one, "Lambda")
        }.values()
        names = Counter(layer.name for layer in lambdas)
        for layer in lambdas:
            for field, attribute in customs.LAMBDA_FIELDS.items():
                function = getattr(layer, attribute, None)
                anonymous = getattr(function, "__name__", "") == "<lambda>"
                if anonymous and layer.name in named and names[layer.name] == 1:
                    things.append((customs.lambda_name(layer.name, field), function))
        return [customs.record(self._title, name, thing) for name, thing in things]


def _settings(model: Structure) -> Any:
    """Cheap to take at each frame, and different whenever the config is likely to be."""
    public = [
        [(k, v) for k, v in vars(layer).items() if type(v) in _SETTING and k[0] != "_"]
        for layer in model.layers
    ]
    policies = [getattr(layer, "_dtype_policy", None) for layer in model.layers]
    tables = [vars(layer).get("lookup_table") for layer in model.layers]
    return model.layers, public, policies, tables, [(one.key, one.shape) for one in model.bindings]


def sharing_scope(keras: Any) -> contextlib.AbstractContextManager[Any]:
    """Keeps a layer that two submodels share one layer, as Keras's own files do."""
    if which_keras.name_of(keras) == which_keras.KERAS_2:
        return contextlib.nullcontext()
    from keras.src.saving.serialization_lib import ObjectSharingScope

    return ObjectSharingScope()


def _config(model: Any, keras: Any) -> Any:
    with warnings.catch_warnings(), sharing_scope(keras):
        warnings.simplefilter("ignore")  # about lambdas, which `load` deals with
        if which_keras.name_of(keras) == which_keras.KERAS_2 and hasattr(model, "to_json"):
            config = json.loads(model.to_json())
        else:
            config = _serialize_uncompiled(model, keras)
    configs.detach(config)
    return config


def _serialize_uncompiled(model: Any, keras: Any) -> Any:
    """What `to_json` gives, but a loss that cannot be serialized must not cost the model."""
    attributes = vars(model)
    compiled_with = attributes.pop("_compile_config", None)
    try:
        return json.loads(json.dumps(keras.utils.serialize_keras_object(model)))
    finally:
        if compiled_with is not None:
            attributes["_compile_config"] = compiled_with


def _layer(path: str, layer: Any, keras: Any) -> dict[str, Any]:
    """What a config leaves out about the layers that a subclass makes for itself."""
    described = {"path": path, "policy": layer.dtype_policy.name}
    with contextlib.suppress(Exception):
        if layer.built and (build := layer.get_build_config()):
            described["build"] = json.loads(json.dumps(keras.utils.serialize_keras_object(build)))
    return described
