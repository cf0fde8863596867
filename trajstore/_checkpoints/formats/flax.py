"""Flax's checkpoints in msgpack, as `flax.serialization.to_bytes` writes them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes, optional
from trajstore._base.containers import map_leaves
from trajstore._base.on_disk import OnDisk
from trajstore._checkpoints.formats import orbax
from trajstore._checkpoints.formats.checkpoint import Checkpoint

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3  # its codes for msgpack's extensions
_CHUNKED = "__msgpack_chunked_array__"


def may_start_so(start: bytes) -> bool:
    """Whether a file begins with a map of msgpack's, whose first key is a short name."""
    head = 1 if b"\x81" <= start[:1] <= b"\x8f" else 3 if start[:1] == b"\xde" else 0
    if not (head and b"\xa1" <= start[head : head + 1] <= b"\xbf"):
        return False
    return start[head + 1 : head + 1 + (start[head] & 31)].isascii()


def read_msgpack(files: Sequence[Path]) -> Checkpoint:
    msgpack = optional.load("msgpack", f"{files[0]}: reading it")

    def extension(code: int, data: bytes) -> Any:
        if code == _COMPLEX:
            return complex(*msgpack.unpackb(data))
        if code not in (_ARRAY, _SCALAR):
            raise ValueError(f"it has msgpack's extension {code}, which is not Flax's")
        shape, dtype, values = msgpack.unpackb(data)
        return np.frombuffer(values, dtypes.resolve(dtype)).reshape(shape)

    tree = msgpack.unpackb(
        files[0].read_bytes(), ext_hook=extension, object_hook=_joined, strict_map_key=False
    )
    return orbax.of_tree(str(files[0]), map_leaves(_unread, tree, (dict, list)))


def _joined(node: dict[str, Any]) -> Any:
    """Join an array that was too large for one value of msgpack's."""
    if _CHUNKED not in node:
        return node
    return np.concatenate(list(node["chunks"].values())).reshape(list(node["shape"].values()))


def _unread(value: Any) -> Any:
    return OnDisk(value.dtype, value.shape, value.copy) if isinstance(value, np.ndarray) else value
