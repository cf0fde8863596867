"""What is needed to rebuild one submodel, cut out of the whole model's records."""

import json
from dataclasses import replace
from typing import Any

from trajstore._base.keys import below, join
from trajstore._base.types import Description, ModelPart
from trajstore._formats import keras_configs
from trajstore._frameworks import parts
from trajstore._frameworks.keras.structure import Structure
from trajstore._history.stored import StoredFrame
from trajstore.errors import ModelError

_BUILD_IT = "Build it yourself and call `restore(model, frame, part=...)`."


def narrow(frame: StoredFrame, whole: ModelPart, key: str, name: str) -> ModelPart:
    """Describe the smallest model around `key` that has a config.

    What is frozen is keyed relative to `key`.
    """
    description, own = whole.description, below(key, whole.key) or ""
    if description is None:
        return whole
    if description.details.get("foreign"):
        raise ModelError(
            f"{frame.title} came from another program's file, which loads only as a whole. "
            f"Leave out `part`, and call `get_layer({name!r})` on the model."
        )
    try:
        config, around = _nearest_config(description, own)
    except (ValueError, RecursionError):
        raise ModelError(f"{frame.title}: the config of {name!r} is no JSON. {_BUILD_IT}") from None
    if config is None:
        raise ModelError(
            f"{frame.title}: no config was stored for {name!r}, nor for a model around it. "
            f"{_BUILD_IT}"
        )
    prefix = join(whole.key, around["key"]) if around["key"] else whole.key
    details = {
        **description.details,
        "tied": parts.ties_within(frame, prefix),
        "layers": _layers_within(description, around["path"]),
    }
    narrowed = replace(description, config=json.dumps(config), details=details)
    return ModelPart(prefix, narrowed, _frozen_within(whole, description, own), None)


def _nearest_config(description: Description, key: str) -> tuple[Any, dict[str, Any]]:
    """Return the last config on the way down to the layer at `key`, and the layer that has it."""
    stored = description.details.get("parts", {})
    config = node = description.config and json.loads(description.config)
    around = {"path": "", "key": ""}
    for layer in description.details.get("layers", ()):
        if not layer.get("key") or below(key, layer["key"]) is None:
            continue
        if layer["path"] in stored:
            node = json.loads(stored[layer["path"]])
        else:
            node = _child(node, layer.get("name"))
        if node:
            config, around = node, layer
    return config, around


def _child(node: Any, name: str | None) -> Any:
    """Return the config of the named layer in a Functional's or a Sequential's, or None."""
    listed = keras_configs.arguments(node).get("layers") if isinstance(node, dict) else None
    for one in listed if isinstance(listed, list) else ():
        if (
            isinstance(one, dict)
            and one.get("name", keras_configs.arguments(one).get("name")) == name
        ):
            return {field: one[field] for field in one if field not in ("name", "inbound_nodes")}
    return None


def _layers_within(description: Description, path: str) -> list[dict[str, Any]]:
    found, firsts = [], dict[str, str]()
    for layer in description.details.get("layers", ()):
        if (own := below(layer["path"], path)) is not None:
            first = firsts.setdefault(layer.get("same_as", layer["path"]), own)
            kept = {field: layer[field] for field in layer if field not in ("key", "same_as")}
            found.append(kept | {"path": own} | ({"same_as": first} if first != own else {}))
    return found


def _frozen_within(whole: ModelPart, description: Description, key: str) -> dict[str, Any]:
    if whole.frozen.get("as_configured"):
        return dict(whole.frozen)
    variables = set(whole.frozen.get("variables", ()))
    tied = description.details.get("tied", {})
    variables |= {second for second, first in tied.items() if first in variables}
    frozen = {"layers": whole.frozen.get("layers", ()), "variables": sorted(variables)}
    return {
        kind: [own for one in keys if (own := below(one, key)) is not None]
        for kind, keys in frozen.items()
    }


def pick(title: str, model: Any, key: str) -> Any:
    if (layer := Structure(model).holders.get(key)) is None:
        raise ModelError(f"{title}: the rebuilt model has no layer at {key!r}. {_BUILD_IT}")
    return layer
