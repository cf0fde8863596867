"""Checkpoints that are only named arrays: .npz, .safetensors and PyTorch's files."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._adapters.capture import Capturer
from trajstore._base import dtypes, optional
from trajstore._base.types import IN_ORDER, Schema
from trajstore._import.readers.checkpoint import Checkpoint

_SAFETENSORS_TYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_WEIGHTS_KEYS = ("state_dict", "model_state_dict", "model", "model_state", "net", "weights")
_NOT_WEIGHTS = re.compile(r"(^|_)(optim\w*|opt|sched\w*|scaler|rng|callbacks|loops)(_|$)")


def read_npz(files: Sequence[Path]) -> Checkpoint:
    with np.load(files[0]) as archive:
        arrays = dict(archive)
    snapshot = Capturer(str(files[0])).snapshot(arrays)
    if list(arrays) == [f"arr_{i}" for i in range(len(arrays))]:  # savez(f, *model.get_weights())
        snapshot = replace(snapshot, schema=Schema(snapshot.schema.tensors, IN_ORDER))
    return Checkpoint(snapshot)


def read_safetensors(files: Sequence[Path]) -> Checkpoint:
    library = optional.load("safetensors", f"{files[0]}: reading it")
    arrays: dict[str, np.ndarray] = {}
    metadata: dict[str, Any] = {}
    for file in files:
        with library.safe_open(file, "numpy") as opened:
            metadata |= opened.metadata() or {}
        # Not through `opened`, which knows neither bfloat16 nor float8.
        for name, tensor in library.deserialize(file.read_bytes()):
            if name in arrays:
                raise ValueError(f"two shards hold {name!r}")
            data = np.frombuffer(tensor["data"], np.uint8)
            dtype = _SAFETENSORS_TYPES[tensor["dtype"]]
            arrays[name] = dtypes.from_bytes(data, dtype, tuple(tensor["shape"]))
    ordered = {name: arrays[name] for name in sorted(arrays, key=natural_order)}
    return Checkpoint(Capturer(str(files[0])).snapshot(ordered), metadata=metadata)


def natural_order(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def read_torch(files: Sequence[Path]) -> Checkpoint:
    torch = optional.load("torch", f"{files[0]}: reading it")
    stored = torch.load(files[0], map_location="cpu", weights_only=True)
    if not isinstance(stored, Mapping):
        raise ValueError(f"expected a state_dict, found {type(stored).__name__}")

    def tensors(value: Mapping[Any, Any]) -> dict[Any, Any]:
        found = {
            key: tensors(item) if isinstance(item, Mapping) else item
            for key, item in value.items()
            if isinstance(item, torch.Tensor)
            or (isinstance(item, Mapping) and not _NOT_WEIGHTS.search(str(key).lower()))
        }
        return {key: item for key, item in found.items() if not isinstance(item, dict) or item}

    weights, plain = tensors(stored), {}
    if any(isinstance(item, dict) for item in weights.values()):
        scalars = [key for key, item in weights.items() if getattr(item, "ndim", None) == 0]
        plain = {str(key): weights.pop(key).item() for key in scalars}
    if len(weights) == 1 and (only := next(iter(weights))) in _WEIGHTS_KEYS:
        weights = weights[only] if isinstance(weights[only], dict) else weights
    plain |= {str(k): v for k, v in stored.items() if isinstance(v, numbers.Real | str)}
    return Checkpoint(
        Capturer(str(files[0])).snapshot(weights),
        {name: value for name, value in plain.items() if isinstance(value, float)},
        {name: value for name, value in plain.items() if not isinstance(value, float)},
        any("opt" in str(key).lower() and key not in weights for key in stored),
    )
