"""A saved dataset, read back in the order in which it was written."""

import os
import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore._frameworks.tensorflow.elements import Elements, tf
from trajstore._storage.location import Location
from trajstore._tools.datasets.folder import MANIFEST, Manifest, Shards, read_manifest
from trajstore.errors import DamageError, MissingFileError, UsageError
from trajstore.trajectory.datasets import indexed


def load_dataset(
    path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
) -> Any:
    """Return the `tf.data.Dataset` that `save_dataset` stored, in its original order.

    Args:
        path: The dataset's folder, or its URL.
        storage_options: Options for fsspec, such as credentials, if a path is a URL.

    Example:
        trajstore.save_dataset(tf.data.Dataset.range(10), "numbers")
        batches = trajstore.load_dataset("numbers").batch(4)
    """
    folder = Location.of(path, storage_options)
    name = folder.name
    if (manifest := read_manifest(folder)) is None:
        raise MissingFileError(
            f"{name}: there is no {MANIFEST}, so `save_dataset` wrote nothing here."
        )
    if manifest.count is None:
        raise UsageError(f"{name}: saving this dataset has not finished. Run `save_dataset` again.")
    elements = Elements.from_text(name, manifest.element_spec)
    shards = Shards(folder, manifest, write=False)
    places, lock = _places(name, manifest, shards), threading.Lock()

    def read(number: int) -> list[np.ndarray]:
        shard, position = places[number].tolist()
        with lock:
            return shards[shard].frame(position).read()

    return elements.packed(indexed(tf, manifest.count, read, elements.specs))


def _places(name: str, manifest: Manifest, shards: Shards) -> np.ndarray:
    """Return an array with each element's shard and its position in that shard."""
    found = [np.empty((0, 3), np.int64)]
    for shard in manifest.shards:
        labels = enumerate(shards[shard].labels())
        rows = [(int(n) if n.isdecimal() and len(n) < 19 else -1, shard, at) for at, n in labels]
        found.append(np.array(rows, np.int64).reshape(-1, 3))
    table = np.concatenate(found)
    table = table[np.argsort(table[:, 0])]
    if len(table) != manifest.count or (table[:, 0] != np.arange(len(table))).any():
        raise DamageError(
            f"{name}: expected its shards to hold {manifest.count:,} elements, each once; found "
            f"{len(table):,} frames. 'trajstore verify' checks a shard."
        )
    return table[:, 1:]
