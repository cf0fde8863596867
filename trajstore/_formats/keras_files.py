"""Making sense of what Keras and keras_gtar wrote, without Keras and without running any of it."""

import io
import json
import pickle
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trajstore._base.types import Custom, Description
from trajstore._formats import keras_configs

# In place of a record of what is frozen: the model's config says so.
AS_CONFIGURED = {"as_configured": True}
_RECURRENT = ("kernel", "recurrent_kernel", "bias")
_WEIGHT_NAMES = {
    "Dense": ("kernel", "bias"),
    "Embedding": ("embeddings",),
    "BatchNormalization": ("gamma", "beta", "moving_mean", "moving_variance"),
    "LayerNormalization": ("gamma", "beta"),
    **dict.fromkeys(("LSTM", "GRU", "SimpleRNN"), _RECURRENT),
    **{f"Conv{n}D{kind}": ("kernel", "bias") for n in (1, 2, 3) for kind in ("", "Transpose")},
}
_OPTIONAL = {"bias": "use_bias", "gamma": "scale", "beta": "center"}


def describe(
    config: str, customs: tuple[Custom, ...] = (), version: str = "", upgrade: bool = True
) -> Description:
    parsed = json.loads(config)
    version = version or str(parsed.get("keras_version", "3"))
    details = {
        "framework": "tf_keras" if version.startswith("2") else "keras",
        "version": version,
        "class": parsed["class_name"],
        "foreign": True,
        # Keras 3 can be tried on Keras 2's configs, and its own .h5 files have theirs in that form.
        "upgrade": upgrade and (version.startswith("2") or "module" not in parsed),
    }
    # Each checkpoint of a run has the learning rate of its day in there.
    if parsed.pop("compile_config", None) is not None:
        config = json.dumps(parsed)
    return Description(keras_configs.fingerprint(parsed), config, details, customs)


def layers_of(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the configs of the layers that Keras lists in `model.layers`."""
    layers = list(model["config"]["layers"])
    hidden = (
        model["class_name"] == "Sequential" and layers and layers[0]["class_name"] == "InputLayer"
    )
    return layers[1:] if hidden else layers


def leaf_weights(layer: dict[str, Any]) -> list[str] | None:
    """Return a layer's weights' names in the order of `get_weights`; None for an unknown class."""
    config, name = layer["config"], layer["config"]["name"]
    if "layers" in config:
        inner = [leaf_weights(one) for one in layers_of(layer)]
        return [f"{name}/{weight}" for one in inner for weight in one or ()]
    known = _WEIGHT_NAMES.get(layer["class_name"])
    return known and [f"{name}/{one}" for one in known if config.get(_OPTIONAL.get(one), True)]  # type: ignore[return-value]


def names_by_class(snake_case: str, count: int) -> tuple[str, ...] | None:
    """Return the weights' names for a layer named after its class, such as `dense_2`.

    Return None unless the class is known and usually has `count` weights.
    """
    letters = re.sub(r"_[0-9]+$", "", snake_case).replace("_", "")
    known = next((names for kind, names in _WEIGHT_NAMES.items() if kind.lower() == letters), ())
    return known if len(known) == count else None


def weight_names(
    config: bytes | str | None, places: Sequence[tuple[int, int]]
) -> dict[tuple[int, int], str]:
    """Return a name for each (layer, weight) place, as telling as the config allows."""
    counts = Counter(layer for layer, _ in places)
    try:
        layers = layers_of(json.loads(config or ""))
        names = {}
        for i, j in places:
            known = leaf_weights(layers[i]) or ()
            named = len(known) == counts[i]
            names[i, j] = known[j] if named else f"{layers[i]['config']['name']}/weight_{j}"
        if len(set(names.values())) == len(names):
            return names
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return {(i, j): f"layer_{i}/weight_{j}" for i, j in places}


class _NameReader(pickle._Unpickler):
    """An unpickler that gives each class as (module, name), so it imports and calls nothing."""

    def find_class(self, module: str, name: str) -> tuple[str, str]:
        return module, name

    # These two would allocate whatever size they claim, and no list of classes has them.
    dispatch = {  # noqa: RUF012
        code: load
        for code, load in pickle._Unpickler.dispatch.items()
        if code not in (pickle.BYTEARRAY8[0], pickle.READONLY_BUFFER[0])
    }


def pickled_names(data: bytes, alone: str | None = None) -> dict[str, tuple[str, str]]:
    """Return the module and name of each class in a pickled dict, or of the one class `alone`."""
    try:
        found = _NameReader(io.BytesIO(data)).load()
        found = {alone: found} if alone else found
        return {
            name: (module, qualname)
            for name, (module, qualname) in found.items()
            if all(isinstance(one, str) for one in (name, module, qualname))
        }
    except Exception:  # pickled by value, or no pickle at all
        return {}
