"""Reading Orbax's folders with TensorStore, without JAX or the devices that wrote them."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes, optional
from trajstore._base.on_disk import OnDisk
from trajstore._checkpoints.formats import sorting
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress, contiguous
from trajstore._checkpoints.formats.distributed import with_lists
from trajstore._frameworks.marks import State
from trajstore._frameworks.tree import Walk

TREE, STEP = "_METADATA", "_CHECKPOINT_METADATA"
UNFINISHED = ".orbax-checkpoint-tmp"
_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": ()}
_POSITION = 1  # the type of a key in a sequence
_COUNTERS = ("step", "epoch", "key", "rng", "rngs", "rng_key", "dropout_rng", "dropout_key")


def trees_in(folder: Path) -> list[Path]:
    """List the index file of each tree: the folder's own, or one for each of its items."""
    if (folder / TREE).is_file():
        return [folder / TREE]
    return sorted(folder.glob(f"*/{TREE}")) if (folder / STEP).is_file() else []


def holds_arrays(path: Path, item: Path) -> bool:
    first, *rest = path.relative_to(item).parts
    is_array = any((item / first / name).exists() for name in (".zarray", "zarr.json"))
    return first in ("d", "manifest.ocdbt") or first.startswith("ocdbt.") or bool(rest and is_array)


def read_folder(files: Sequence[Path]) -> Checkpoint:
    items = {path.parent.name: _tree(path) for path in files if path.name == TREE}
    tree = next(iter(items.values())) if len(items) == 1 else items
    found = of_tree(str(files[0].parent), tree)
    found.progress = replace(found.progress, metrics=_metrics(files[0]))
    return found


def of_tree(title: str, tree: Any) -> Checkpoint:
    """Make a checkpoint of one of JAX's trees, with its training state told from its weights."""
    found = Checkpoint([], None)
    walk = Walk(title, _marked(tree, "", found.state))
    found.bindings, found.tree = walk.bindings, walk.shape
    step = sorting.plain(tree.get("step")) if isinstance(tree, dict) else None
    found.progress = Progress(step=step if type(step) is int else None)
    return found


def _metrics(index: Path) -> dict[str, float]:
    """Return the metrics that the checkpoint's `CheckpointManager` was given."""
    found: Any = {}
    with contextlib.suppress(OSError, ValueError):
        found = json.loads((index.parent.parent / "metrics" / "metrics").read_bytes())
    pairs = found.items() if isinstance(found, dict) else ()
    return {name: float(one) for name, one in pairs if isinstance(one, int | float)}


def _tree(path: Path) -> Any:
    index, root = json.loads(path.read_bytes()), dict[Any, Any]()
    for leaf in index["tree_metadata"].values():
        keys, kind = leaf["key_metadata"], leaf["value_metadata"]["value_type"]
        name = ".".join(str(one["key"]) for one in keys)
        if kind == "string":
            value = json.loads(path.with_name("_strings.json").read_bytes())[name]
        elif leaf["value_metadata"].get("skip_deserialize"):
            value = _EMPTY.get(kind)
        else:
            value = _array(path.parent.absolute(), name, index)
            value = sorting.plain(value) if kind == "scalar" else value
        *steps, last = (int(k["key"]) if k["key_type"] == _POSITION else k["key"] for k in keys)
        functools.reduce(lambda node, step: node.setdefault(step, {}), steps, root)[last] = value
    return with_lists(root)


def _array(folder: Path, name: str, index: Mapping[str, Any]) -> OnDisk:
    library = optional.load("tensorstore", f"{folder}: reading it")
    base = {"driver": "file", "path": f"{folder}/"}
    store: dict[str, Any] = {"driver": "file", "path": f"{folder}/{name}/"}
    if (folder / "manifest.ocdbt").exists():
        store = {"driver": "ocdbt", "base": base, "path": f"{name}/"}
    spec: dict[str, Any] = {
        "driver": "zarr3" if index.get("use_zarr3") else "zarr",
        "kvstore": store,
    }
    # Where every chunk was written, one that is missing must not read as zeros.
    spec["fill_missing_data_reads"] = not index.get("store_array_data_equal_to_fill_value")
    opened = library.open(spec, read=True).result()
    dtype = dtypes.resolve(opened.dtype.name)
    return OnDisk(
        dtype, opened.shape, lambda: contiguous(np.asarray(opened.read().result(), dtype))
    )


def _marked(node: Any, path: str, state: list[str], in_params: bool = False) -> Any:
    if not isinstance(node, list | dict):
        return node
    if isinstance(node, dict) and node.keys() == {"value"} and path:
        return node["value"]  # an NNX variable, which a module names without this step
    found = {}
    for key, one in node.items() if isinstance(node, dict) else enumerate(node):
        is_state = not in_params and _is_state(key, one)
        state += [f"{path}{key}"] * is_state
        own = _marked(one, f"{path}{key}/", [] if is_state else state, in_params or key == "params")
        found[key] = State(own) if is_state else own
    return found if isinstance(node, dict) else list(found.values())


def _is_state(key: Any, value: Any) -> bool:
    own = value.get("value", value) if isinstance(value, dict) else value
    is_float = isinstance(own, OnDisk) and dtypes.is_float(own.dtype.name)
    is_counter = key in _COUNTERS and not is_float and not (isinstance(own, dict) and key == "key")
    if isinstance(value, list) and not sorting.is_state(key, []):  # it may have weights too
        return sorting.is_of_optax(value)
    return is_counter or sorting.is_state(key, value) or sorting.is_of_optax(value)
