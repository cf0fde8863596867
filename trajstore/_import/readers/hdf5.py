"""Keras's files: .keras, .weights.h5, and the older .h5."""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trajstore._adapters.keras import assets, imported
from trajstore._base import dtypes, optional
from trajstore._base.types import (
    ASSET,
    BY_LAYER_H5,
    KERAS_STORE,
    STATE,
    WEIGHT,
    Training,
    layer_key,
)
from trajstore._formats import keras_files
from trajstore._import.readers.checkpoint import Checkpoint, Tensor, old_training, snapshot


def read_keras(files: Sequence[Path]) -> Checkpoint:
    h5py = optional.load("h5py", f"{files[0]}: reading it")
    with zipfile.ZipFile(files[0]) as archive:
        config = json.loads(archive.read("config.json"))
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        names = [n for n in archive.namelist() if n.startswith("assets/") and not n.endswith("/")]
        extra = {name.removeprefix("assets/"): archive.read(name) for name in names}
        with h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as file:
            tensors, had_optimizer = list(_store_tensors(file, h5py)), "optimizer" in file
    if extra:
        tensors.append(
            (ASSET, imported.STORE_ASSETS, imported.STORE_ASSETS, assets.pack_files(extra))
        )
    compiled = config.get("compile_config")
    description = keras_files.describe(json.dumps(config), version=version, upgrade=False)
    training = Training({"config": compiled, "version": version}) if compiled else None
    return Checkpoint(snapshot(tensors, KERAS_STORE, description, training), {}, {}, had_optimizer)


def read_h5(files: Sequence[Path]) -> Checkpoint:
    """Told by content: Keras 2 writes its own layout under either suffix."""
    h5py = optional.load("h5py", f"{files[0]}: reading it")
    with h5py.File(files[0], "r") as file:
        weights = file.get("model_weights", file)
        if _names(weights, "layer_names"):
            return _read_old(file, weights)
        tensors = list(_store_tensors(file, h5py))
        return Checkpoint(snapshot(tensors, KERAS_STORE), had_optimizer="optimizer" in file)


def _store_tensors(file: Any, h5py: Any) -> Iterator[Tensor]:
    paths: list[str] = []
    file.visit(paths.append)
    groups = [p for p in paths if re.fullmatch("(.*/)?vars", p) and p.split("/")[0] != "optimizer"]
    # HDF5 lists by name; by address they come as Keras wrote them, which is the model's order.
    for path in sorted(groups, key=lambda path: h5py.h5o.get_info(file[path].id).addr):
        steps = path.split("/")[:-1]
        owners = ("/".join([*steps[: i + 1], "vars"]) for i in range(len(steps)))
        layer = [
            _text(file[owner].attrs.get("name", owner.split("/")[-2]))
            for owner in owners
            if owner in file
        ]
        indices = sorted(file[path], key=lambda index: (len(index), index))
        known = keras_files.names_by_class(steps[-1] if steps else "", len(indices))
        for i, index in enumerate(indices):
            name = "/".join([*layer, known[i] if known else index])
            role = STATE if steps[:1] == ["metrics"] else WEIGHT
            yield role, f"{path}/{index}", name, _values(file[path][index])


def _values(dataset: Any) -> Any:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name!r} points to another file")
    values = dataset[...]
    return values.view(dtypes.resolve("bfloat16")) if values.dtype.str == "|V2" else values


def _read_old(file: Any, weights: Any) -> Checkpoint:
    config = _text(file.attrs["model_config"]) if "model_config" in file.attrs else None
    nested = _nested_order(config)
    tensors: list[Tensor] = []
    for i, layer in enumerate([*_names(weights, "layer_names"), "top_level_model_weights"]):
        names = _names(weights[layer], "weight_names") if layer in weights else []
        order = nested.get(layer, [])
        # The file has a nested model's trainable weights first; `get_weights` goes layer by layer.
        for j in sorted(range(len(names)), key=lambda j: _rank(names[j], order)):
            name = names[j].partition(":")[0]
            tensors.append((WEIGHT, layer_key(i, j), name, _values(weights[layer][names[j]])))
    version = _text(weights.attrs.get("keras_version", "2"))
    description = keras_files.describe(config, version=version) if config else None
    training = old_training(json.loads(_text(file.attrs.get("training_config", "null"))))
    taken = snapshot(tensors, BY_LAYER_H5, description, training)
    return Checkpoint(taken, had_optimizer="optimizer_weights" in file)


def _nested_order(config: str | None) -> dict[str, list[str]]:
    def leaves(layer: dict[str, Any]) -> list[str]:
        inner = layer["config"].get("layers")
        return (
            [name for one in inner for name in leaves(one)] if inner else [layer["config"]["name"]]
        )

    layers = json.loads(config)["config"].get("layers", ()) if config else ()
    return {layer["config"]["name"]: leaves(layer) for layer in layers}


def _rank(weight: str, layers: list[str]) -> int:
    return next((layers.index(step) for step in weight.split("/") if step in layers), 0)


def _names(group: Any, attribute: str) -> list[str]:
    """A list that is too long for one attribute is spread over numbered ones."""
    names = list(group.attrs.get(attribute, ()))
    for part in range(len(group.attrs)):
        names += list(group.attrs.get(f"{attribute}{part}", ()))
    return [_text(name) for name in names]


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
