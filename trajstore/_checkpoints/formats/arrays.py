"""Checkpoints that are only named arrays: .npz and .safetensors."""

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trajstore import _secrets
from trajstore._base import on_disk, text
from trajstore._base.keys import escape, join
from trajstore._base.nesting import Reference
from trajstore._base.on_disk import OnDisk, Values
from trajstore._base.paths import stays_inside
from trajstore._base.types import IN_ORDER
from trajstore._checkpoints.formats import sorting
from trajstore._checkpoints.formats.checkpoint import Checkpoint, contiguous
from trajstore._formats import safetensors
from trajstore._frameworks.tree import Walk
from trajstore.errors import UsageError

Part = tuple[str, str]  # a model's name in the frame, and a file's in the checkpoint


def read_npz(files: Sequence[Path]) -> Checkpoint:
    archive = zipfile.ZipFile(files[0])
    arrays = {one.removesuffix(".npy"): _member(archive, one) for one in archive.namelist()}
    in_order = [f"arr_{i}" for i in range(len(arrays))]
    if arrays.keys() == set(in_order):  # savez(file, *model.get_weights())
        return Checkpoint(Walk(str(files[0]), {k: arrays[k] for k in in_order}).bindings, IN_ORDER)
    return _with_tensors(Checkpoint([], None), files[0], arrays)


def _with_tensors(found: Checkpoint, path: Path, tree: dict[str, Any]) -> Checkpoint:
    state = sorting.flat_state(tree)
    walk = Walk(str(path), tree, marked=list(map(escape, state)))
    found.bindings, found.tree, found.state = walk.bindings, walk.shape, ["optimizer"] * bool(state)
    return found


def _member(archive: zipfile.ZipFile, name: str) -> Any:
    def read() -> np.ndarray:
        with archive.open(name) as file:
            return contiguous(np.lib.format.read_array(file, allow_pickle=False))

    if archive.getinfo(name).file_size < 1 << 20:
        return read()
    with archive.open(name) as file:
        if np.lib.format.read_magic(file) != (1, 0):
            return read()
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    return OnDisk(dtype.newbyteorder("="), shape, read)


def read_safetensors(files: Sequence[Path], parts: Mapping[Path, Part] = {}) -> Checkpoint:
    """Read .safetensors files as one checkpoint.

    `parts` has the files that belong to other models than the main one, such as further adapters.
    """
    models: dict[str, dict[str, OnDisk]] = {"": {}}
    metadata: dict[str, str] = {}
    found = Checkpoint([], None, metadata=metadata)
    for path in files:
        (own, notes), (model, file) = (
            safetensors.read(path),
            parts.get(path, ("", path.name)),
        )
        if twice := own.keys() & models.setdefault(model, {}).keys():
            raise ValueError(f"two shards hold {min(twice)!r}")
        models[model] |= own
        notes = _secrets.masked(notes, found.secrets)
        metadata |= notes
        value = {name: Reference(join(model and escape(model), escape(name))) for name in own}
        found.files[file] = {"kind": "safetensors", "value": value, "metadata": notes}
    ordered: dict[str, Any] = {
        model: {name: own[name] for name in sorted(own, key=natural_order)}
        for model, own in models.items()
    }
    return _with_tensors(found, files[0], ordered.pop("") | ordered)


def natural_order(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def write_npz(arrays: Mapping[str, Values], path: str) -> None:
    """Write an .npz file without `np.savez`, whose arguments clash with names such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            portable = array.dtype.type.__module__ == "numpy" and array.dtype != object
            if not portable or not stays_inside(f"{name}.npy"):
                raise UsageError(
                    f"{path}: .npz cannot hold {name!r} ({array.dtype}). Use .safetensors."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                about = np.lib.format.dtype_to_descr(array.dtype), False, array.shape
                header = dict(zip(("descr", "fortran_order", "shape"), about, strict=True))
                np.lib.format.write_array_header_1_0(member, header)
                for piece in on_disk.pieces(array):
                    member.write(piece.tobytes())


def write_safetensors(
    arrays: Mapping[str, Values], path: str, metadata: Mapping[str, str] | None = None
) -> None:
    if odd := safetensors.cannot_hold(arrays):
        kinds = text.listing(sorted({str(arrays[name].dtype) for name in odd}))
        raise UsageError(
            f"{path}: safetensors cannot write the frame, which has {kinds} in "
            f"{text.listing(odd)}. Use .pt or .npz."
        )
    safetensors.write(arrays, path, _secrets.masked(dict(metadata or {})))
