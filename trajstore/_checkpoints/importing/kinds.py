"""Which reader a file needs. Its content decides, and its name only where that says nothing."""

import contextlib
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path

from trajstore._checkpoints.formats import (
    arrays,
    distributed,
    flax,
    keras,
    orbax,
    pytorch,
    stable_baselines,
    tensorflow,
)
from trajstore._checkpoints.formats.checkpoint import Checkpoint

Reader = Callable[[Sequence[Path]], Checkpoint]
BY_SUFFIX: dict[str, Reader] = {
    ".keras": keras.read_keras,
    **dict.fromkeys((keras.INDEX, ".weights.h5", ".h5", ".hdf5"), keras.read_h5),
    ".npz": arrays.read_npz,
    ".safetensors": arrays.read_safetensors,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".pth.tar", "_model.bin"), pytorch.read_torch),
    ".index": tensorflow.read_checkpoint,
    ".msgpack": flax.read_msgpack,
}
# The readers of what no export writes again, each with the program that would need it.
WITHOUT_EXPORT: dict[Reader, str] = {
    orbax.read_folder: "Orbax",
    flax.read_msgpack: "Flax",
    stable_baselines.read_zip: "Stable-Baselines3",
    distributed.read_folder: "torch.distributed.checkpoint",
    tensorflow.read_checkpoint: "TensorFlow",
    tensorflow.read_saved_model: "TensorFlow",
}
NAMES = (
    ".keras, .h5, .npz, .safetensors, .pt, .ckpt, TensorFlow checkpoints, SavedModels, Flax's "
    "msgpack, Stable-Baselines3's zips, and the folders of Trainer, Accelerate, "
    "torch.distributed.checkpoint and Orbax"
)
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def suffix_of(path: Path) -> str | None:
    return next((one for one in BY_SUFFIX if path.name.lower().endswith(one)), None)


def by_content(path: Path) -> Reader | None:
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        with open(path, "rb") as file:
            start = file.read(32)
        if start.startswith(b"\x89HDF"):
            return keras.read_h5
        if start.startswith(b"\x80") and _OLD_TORCH in start:
            return pytorch.read_torch
        if start[4:10] == b'\0\0\0\0{"':
            return arrays.read_safetensors
        if flax.may_start_so(start):
            return flax.read_msgpack
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
            if stable_baselines.MARK in names:
                return stable_baselines.read_zip
            if any(name.endswith("/data.pkl") for name in names):
                return pytorch.read_torch
            if {"config.json", "metadata.json"} <= set(names):
                return keras.read_keras
            if names and all(name.endswith(".npy") for name in names):
                return arrays.read_npz
    return None
