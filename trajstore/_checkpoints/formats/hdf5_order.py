"""Recovering the order of a model's weights from a Keras 3 file, which HDF5 lists by name."""

import struct
import sys
from collections.abc import Iterator
from typing import Any

_SYMBOL_TABLE = 0x11
# Keras writes a layer's parts by the alphabet, and `get_weights` has them as they were made.
_PARTS = (
    "query_dense",
    "key_dense",
    "value_dense",
    "output_dense",
    "forward_layer",
    "backward_layer",
)


def variable_groups(group: Any, raw: Any, path: str = "") -> Iterator[str]:
    """Yield the paths of the `vars` groups in the model's order. `raw` is the open file."""
    written = _names_as_written(group, raw)

    def rank(name: str) -> tuple[int, ...]:
        part = _PARTS.index(own) if (own := name.lstrip("_")) in _PARTS else -1
        return name != "vars", part, written.get(name, 0), _address(group[name])

    for name in sorted((one for one in group if not hasattr(group[one], "dtype")), key=rank):
        if name == "vars":
            yield path + name
        else:
            yield from variable_groups(group[name], raw, f"{path}{name}/")


def _address(item: Any) -> int:
    """Return an item's offset in the file, which mostly follows the order of writing.

    It does not where HDF5 fills the gap that a growing group left.
    """
    return int(sys.modules["h5py"].h5o.get_info(item.id).addr)


def _names_as_written(group: Any, raw: Any) -> dict[str, int]:
    """Return each name's offset in the group's heap, which gives the order of writing.

    No library call shows the heap. The result is empty if the layout is not h5py's.
    """

    def read(offset: int, size: int) -> bytes:
        raw.seek(offset)
        return bytes(raw.read(size)).ljust(size, b"\0")

    version, kind, heap = struct.unpack("<B15xH14xQ", read(_address(group), 40))
    if (version, kind) != (1, _SYMBOL_TABLE):
        return {}
    mark, size, start = struct.unpack("<4s4xQ8xQ", read(heap, 32))
    data = read(start, size) if mark == b"HEAP" and size < 1 << 26 else b""
    return {name: data.find(b"\0" + name.encode() + b"\0") for name in group}
