"""Keras's files: .keras, .weights.h5, and the older .h5."""

import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trajstore._base import dtypes, optional
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import (
    ASSET,
    BY_LAYER_H5,
    KERAS_STORE,
    STATE,
    WEIGHT,
    Training,
    layer_key,
)
from trajstore._checkpoints.formats import hdf5_order
from trajstore._checkpoints.formats.checkpoint import (
    Checkpoint,
    Tensor,
    contiguous,
    of_tensors,
    old_training,
)
from trajstore._formats import keras_files
from trajstore._frameworks.keras import assets, imported

INDEX, METRICS = ".weights.json", "metrics/"
_OPTIMIZER = re.compile(r"(^|_)optimizers?(_|$)")  # a GAN has several, under names of its own
_IN_A_STORE = re.compile(r"(.*/)?vars/[^/]+")
_ATTRIBUTES = re.compile(r"backend|keras_version|(model|training)_config|layer_names[0-9]*")
_SHARD = re.compile(r"(.*)_[0-9]{5}\.weights\.h5")


def shards_of(index: Path) -> list[Path]:
    return [index.with_name(name) for name in _shard_names(json.loads(index.read_bytes()))]


def _shard_names(index: Any) -> list[str]:
    listed = (one if isinstance(one, list) else [one] for one in index["weight_map"].values())
    return sorted({name for names in listed for name in names})


def index_of(path: Path) -> Path | None:
    """Return the index file of the sharded weights that this file is part of, or None."""
    found = _SHARD.fullmatch(path.name)
    return index if found and (index := path.with_name(found[1] + INDEX)).is_file() else None


def read_keras(files: Sequence[Path]) -> Checkpoint:
    h5py = optional.load("h5py", f"{files[0]}: reading it")
    with zipfile.ZipFile(files[0]) as archive:
        config = json.loads(archive.read("config.json"))
        version = json.loads(archive.read("metadata.json"))["keras_version"]
        names = [n for n in archive.namelist() if n.startswith("assets/") and not n.endswith("/")]
        extra = {name.removeprefix("assets/"): archive.read(name) for name in names}
        shards = ["model.weights.h5"]
        if f"model{INDEX}" in archive.namelist():
            shards = _shard_names(json.loads(archive.read(f"model{INDEX}")))
        raw = [io.BytesIO(archive.read(name)) for name in shards]
        known = {"config.json", "metadata.json", f"model{INDEX}", *names, *shards}
        added = [one for one in archive.namelist() if one not in known and not one.endswith("/")]
    opened = list(map(h5py.File, raw))
    tensors = list(_store_tensors(opened, raw))
    if extra:
        tensors.append(
            (ASSET, imported.STORE_ASSETS, imported.STORE_ASSETS, assets.pack_files(extra))
        )
    compiled = config.get("compile_config")
    description = keras_files.describe(json.dumps(config), version=version, upgrade=False)
    training = Training({"config": compiled, "version": version}) if compiled else None
    found = of_tensors(tensors, KERAS_STORE, description, training)
    return _finished(found, added + _added(opened, _IN_A_STORE))


def read_h5(files: Sequence[Path]) -> Checkpoint:
    """Read HDF5 weights. The content tells the layout, as Keras 2 ignores the suffix."""
    h5py = optional.load("h5py", f"{files[0]}: reading it")
    # Pass file objects: given a name, HDF5 would lock out a trainer that writes there again.
    raw = [io.FileIO(path) for path in files if not path.name.endswith(INDEX)]
    opened = [h5py.File(one, "r") for one in raw]
    weights = opened[0].get("model_weights", opened[0])
    if layers := _names(weights, "layer_names"):
        own = "|".join(map(re.escape, [*layers, "top_level_model_weights"]))
        known = re.compile(rf"((model_weights/)?({own})|optimizer_weights)/.*")
        return _finished(_read_old(opened[0], weights), _added(opened, known))
    found = of_tensors(_store_tensors(opened, raw), KERAS_STORE)
    return _finished(found, _added(opened, _IN_A_STORE))


def _added(files: Sequence[Any], known: re.Pattern[str]) -> list[str]:
    """List the datasets and file attributes that Keras did not write."""
    found: list[str] = []
    for file in files:
        paths: list[str] = []
        file.visit(paths.append)
        found += [one for one in paths if not known.fullmatch(one) and hasattr(file[one], "dtype")]
        found += [name for name in file.attrs if not _ATTRIBUTES.fullmatch(name)]
    return found


def _finished(found: Checkpoint, added: list[str]) -> Checkpoint:
    if any(one.role == STATE and not one.key.startswith(METRICS) for one in found.bindings):
        found.state.append("optimizer")
    found.left_out = added
    return found


def _store_tensors(files: Sequence[Any], raw: Sequence[Any]) -> Iterator[Tensor]:
    groups: dict[str, dict[str, Any]] = {}  # a layer may go on in the next shard
    names: dict[str, str] = {}
    for file, data in zip(files, raw, strict=True):
        for path in hdf5_order.variable_groups(file, data):
            groups.setdefault(path, {}).update(file[path])
            if "name" in file[path].attrs:
                names[path] = _text(file[path].attrs["name"])
    for path, datasets in groups.items():
        steps = path.split("/")[:-1]
        owners = ("/".join([*steps[: i + 1], "vars"]) for i in range(len(steps)))
        layer = [names.get(owner, owner.split("/")[-2]) for owner in owners if owner in groups]
        indices = sorted(datasets, key=lambda index: (len(index), index))
        known = keras_files.names_by_class(steps[-1] if steps else "", len(indices))
        is_state = steps[:1] == ["metrics"] or any(map(_OPTIMIZER.search, steps))
        for i, index in enumerate(indices):
            name = "/".join([*layer, known[i] if known else index])
            yield STATE if is_state else WEIGHT, f"{path}/{index}", name, _values(datasets[index])


def _values(dataset: Any) -> Any:
    if dataset.external or dataset.is_virtual:
        raise ValueError(f"{dataset.name!r} points to another file")
    dtype = dtypes.resolve("bfloat16") if dataset.dtype.str == "|V2" else dataset.dtype
    if dtype.kind == "O":
        return dataset[...]
    file = dataset.file  # which stays open for as long as this lives
    return OnDisk(
        dtype.newbyteorder("=") if not dtype.isnative else dtype,
        dataset.shape,
        lambda: contiguous(file[dataset.name][...].view(dtype)),
    )


def _read_old(file: Any, weights: Any) -> Checkpoint:
    config = _text(file.attrs["model_config"]) if "model_config" in file.attrs else None
    config = config and _with_named_layers(config)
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
    slots = file.get("optimizer_weights")
    for i, name in enumerate(() if slots is None else _names(slots, "weight_names")):
        own = imported.OPTIMIZER + name.partition(":")[0]
        tensors.append((STATE, f"{imported.OPTIMIZER}{i}", own, _values(slots[name])))
    return of_tensors(tensors, BY_LAYER_H5, description, training)


def _with_named_layers(config: str) -> str:
    """Give each Sequential today's config. Up to Keras 2.2.2 it was only the list of its layers."""
    mended: list[str] = []

    def mend(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("class_name") != "Sequential" or not isinstance(node.get("config"), list):
            return node
        mended.append(name := node.get("name", f"sequential_{len(mended) + 1}"))
        return node | {"config": {"name": name, "layers": node["config"]}}

    found = json.loads(config, object_hook=mend)
    return json.dumps(found) if mended else config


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
    """Read a list of names, which Keras spreads over numbered attributes if it is long."""
    names = list(group.attrs.get(attribute, ()))
    for part in range(len(group.attrs)):
        names += list(group.attrs.get(f"{attribute}{part}", ()))
    return [_text(name) for name in names]


def _text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
