"""The frame that stands in the archive for a sharded one. docs/format.md lists its tensors."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import ASSET, STATE, WEIGHT, NewFrame, Schema, Snapshot, TensorSpec
from trajstore._formats import checked

START = "%sharded/"
DIGEST, PLACE, LAYOUT, FIGURES, DIGESTS = "digest", "place", "layout", "figures", "digests"
STATE_PLACE, STATE_LAYOUT = "state_place", "state_layout"
_ROLES = {DIGEST: WEIGHT, STATE_PLACE: STATE, STATE_LAYOUT: STATE}


def is_stub(schema: Schema) -> bool:
    return bool(schema.tensors) and schema.tensors[0].key == START + DIGEST


def make(tree: Any, digest: np.ndarray, rest: Mapping[str, Any]) -> Snapshot:
    """Build a stub's snapshot. `rest` has arrays, bytes, and dicts to store as JSON."""
    arrays = {DIGEST: digest} | {name: _as_array(value) for name, value in rest.items()}
    specs = (
        TensorSpec(key, key, dtypes.name_of(one), one.shape, _ROLES.get(name, ASSET))
        for name, one in arrays.items()
        for key in [START + name]
    )
    return Snapshot(Schema(tuple(specs), tree), tuple(arrays.values()))


def _as_array(value: Any) -> np.ndarray:
    value = checked.dump(value) if isinstance(value, dict) else value
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value


def in_place_of(frame: NewFrame, stub: Snapshot, tolerance: float | None) -> NewFrame:
    """Return the frame with a stub in place of its tensors.

    The stub is stored exactly and uncompressed, but its row has the `tolerance` of the parts.
    """
    bounds = (1.0, *[0.0] * (len(stub.arrays) - 1)) if tolerance else ()
    changes: dict[str, Any] = {"tolerance": None, "inherited_bounds": bounds, "compress": False}
    return replace(frame, info=replace(frame.info, tolerance=tolerance), snapshot=stub, **changes)


def folder_of(stub: Snapshot) -> str:
    """Return the folder of the parts that a stub stands for."""
    slot = [one.key for one in stub.schema.tensors].index(START + PLACE)
    return str(json.loads(stub.arrays[slot].tobytes())["folder"])
