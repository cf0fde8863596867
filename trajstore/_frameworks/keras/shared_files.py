"""Keeping a shared layer shared in a .keras file, which Keras by itself could not load again."""

import json
import os
import shutil
import warnings
import zipfile
from collections import Counter
from typing import Any

from trajstore._formats import keras_configs
from trajstore._frameworks.keras import customs, which_keras
from trajstore._frameworks.keras.sharing import MARK, shift_calls
from trajstore._frameworks.keras.structure import Structure, outline


def keep_sharing(model: Any, path: str) -> bool:
    """Mend the file that Keras wrote of a model. Return whether it loads with the same ties."""
    keras = which_keras.package_of(model)
    if not path.endswith(".keras") or which_keras.name_of(keras) == which_keras.KERAS_2:
        return _loads_alike(model, path, keras)
    # Keras builds a Sequential at once, or puts that off if it lies in another.
    for sequentials_count in (True, False):
        config = _marked_config(model, keras)
        _number_calls(config, Counter(), sequentials_count)
        _replace_config(path, config)
        if _loads_alike(model, path, keras):
            return True
    return False


def _loads_alike(model: Any, path: str, keras: Any) -> bool:
    structure = Structure(model)
    things = customs.find(structure.layers)
    known = {keras.utils.get_registered_name(thing): thing for thing in things}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The file's code is that of the live model, which has been admitted already.
            loaded = keras.models.load_model(path, known, compile=False, safe_mode=False)
    except Exception:
        return False
    return Structure(loaded).tied == structure.tied


def _marked_config(model: Any, keras: Any) -> Any:
    from keras.src.backend.common import global_state
    from keras.src.saving.serialization_lib import ObjectSharingScope

    places = Counter(id(layer) for _, layer in outline(model))
    with ObjectSharingScope(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # saving has given them already
        # Keras marks what it has met before. Told so in advance, it marks the first place too.
        met = global_state.get_global_attribute("shared_objects/id_to_config_map")
        met.update({layer: {} for layer, count in places.items() if count > 1})
        config = json.loads(json.dumps(keras.utils.serialize_keras_object(model)))
    for node in keras_configs.nodes(config):
        if places[node.get(MARK, 0)] < 2:
            node.pop(MARK, None)
    return config


def _number_calls(value: Any, calls: Counter[int], sequentials_count: bool) -> None:
    """Count each shared layer's calls through all models, in the order that Keras builds them."""
    if isinstance(value, dict) and MARK in value:
        if value[MARK] in calls:
            return
        calls[value[MARK]] = 0
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _number_calls(item, calls, sequentials_count)
    if isinstance(value, dict) and isinstance(layers := value.get("layers"), list):
        shared = [one for one in layers if isinstance(one, dict) and MARK in one]
        if "output_layers" in value:
            shift_calls(value, {one["name"]: calls[one[MARK]] for one in shared})
        for one in shared:
            calls[one[MARK]] += (
                len(one["inbound_nodes"]) if "inbound_nodes" in one else sequentials_count
            )


def _replace_config(path: str, config: Any) -> None:
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(f"{path}.new", "w") as new:
        new.writestr("config.json", json.dumps(config))
        for name in (name for name in old.namelist() if name != "config.json"):
            with old.open(name) as source, new.open(name, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    os.replace(f"{path}.new", path)
