"""The arguments of a subclassed model that has no `get_config`.

Keras 3 gives such a model the config of its defaults. So the arguments are worked out from the
live model, and a rebuilt one is checked against the settings that the live one had.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from trajstore._formats import keras_configs
from trajstore._frameworks.keras import which_keras
from trajstore._frameworks.keras.structure import children, outline

_SCALARS = (bool, int, float, str, type(None))
_NOT_OF_THE_FUNCTION = ("name", "dtype", "trainable", "seed", "lora_", "quantization")


def _is_plain(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    return len(items) <= 64 and all(isinstance(item, _SCALARS) for item in items)


def _plain(value: Any) -> Any:
    """Return an attribute as JSON, a function as its name, and Ellipsis for anything else."""
    if inspect.isfunction(value):
        return value.__name__
    if not _is_plain(value):
        return ...
    return list(value) if isinstance(value, list | tuple) else value


def _parameters(layer: Any) -> list[str]:
    """List the arguments that are missing from a layer's config."""
    is_subclass = which_keras.inherits(layer, "Model") and not which_keras.inherits(
        layer, "Functional", "Sequential"
    )
    is_keras_3 = which_keras.name_of(which_keras.package_of(layer)) == which_keras.KERAS_3
    if not (is_subclass and is_keras_3 and which_keras.is_keras_own(type(layer).get_config)):
        return []
    own = [base for base in type(layer).__mro__ if not which_keras.is_keras_own(base)][:-1]
    every = (
        inspect.signature(vars(base)["__init__"]).parameters.values()
        for base in own
        if "__init__" in vars(base)
    )
    named = (
        one.name
        for listed in every
        for one in listed
        if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    )
    return [
        name for name in dict.fromkeys(named) if name not in ("self", "name", "dtype", "trainable")
    ]


def _settings(layer: Any) -> dict[str, Any]:
    if which_keras.is_keras_own(type(layer)):
        is_graph = which_keras.inherits(layer, "Functional", "Sequential")
        values = (
            {}
            if is_graph
            else {
                k: v
                for k, v in layer.get_config().items()
                if not k.startswith(_NOT_OF_THE_FUNCTION)
            }
        )
    else:
        own = (base for base in type(layer).__mro__ if not which_keras.is_keras_own(base))
        codes = (getattr(vars(base).get("__init__"), "__code__", None) for base in own)
        names = {name for code in codes if code for name in code.co_names} - {"name", "built"}
        values = {name: value for name, value in vars(layer).items() if name in names}
    found = {"class": type(layer).__name__} | {k: _plain(value) for k, value in values.items()}
    return {name: value for name, value in found.items() if value is not ...}


def _likely_value(layer: Any, name: str) -> Iterator[Any]:
    """Yield an attribute of this name, and then such settings of the layers within."""
    attributes = vars(layer)
    yield from (_plain(attributes[key]) for key in (name, f"_{name}") if key in attributes)
    for child in children(layer):
        if name in (settings := _settings(child)):
            yield settings[name]


def describe(model: Any) -> dict[str, dict[str, Any]]:
    """Return, by path, the fields to add to the records of the layers that this concerns."""
    found: dict[str, dict[str, Any]] = {}
    for path, layer in outline(model):
        if names := _parameters(layer):
            values = {name: next(_likely_value(layer, name), ...) for name in names}
            for inner, one in outline(layer, path):
                found.setdefault(inner, {})["settings"] = _settings(one)
            found[path]["arguments"] = {k: one for k, one in values.items() if one is not ...}
    return found


def with_likely_arguments(config: Any, layers: Mapping[str, Any]) -> Any:
    """Return a copy of a model's config with the arguments that were worked out for it."""
    by_name = {one.get("name"): one["arguments"] for one in layers.values() if "arguments" in one}
    changed = copy.deepcopy(config)
    for arguments in map(keras_configs.arguments, keras_configs.nodes(changed)):
        if isinstance(name := arguments.get("name"), str):
            arguments.update(by_name.get(name, {}))
    if isinstance(changed.get("config"), dict):  # the model itself, which may take no name
        changed["config"].update(layers.get("", {}).get("arguments", {}))
    return changed


def misfit(model: Any, layers: Mapping[str, Any]) -> str | None:
    """Say how a rebuilt model differs from the one that was stored, or return None."""
    rebuilt = dict(outline(model))
    for path, described in layers.items():
        stored = described.get("settings") or {}
        if stored and path not in rebuilt:
            return f"it lacks the layer {described.get('name')!r}"
        own = _settings(rebuilt[path]) if stored else {}
        for name in (
            name for name in stored if name in own and repr(own[name]) != repr(stored[name])
        ):
            values = f"{own[name]!r:.60}, but had {stored[name]!r:.60}"
            return f"{described.get('name')!r} has {name}={values}"
    extra = (
        p for p in rebuilt if p not in layers and "settings" in layers.get(p.rpartition("/")[0], ())
    )
    return next((f"it has a layer {rebuilt[path].name!r} too many" for path in extra), None)
