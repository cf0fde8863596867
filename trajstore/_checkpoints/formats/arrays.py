"""Checkpoints that are only named arrays: .npz and .safetensors."""

import json
import os
import re
import stat
import zipfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore import _secrets
from trajstore._base import dtypes, optional, text
from trajstore._base.keys import escape, join
from trajstore._base.nesting import Reference
from trajstore._base.on_disk import OnDisk
from trajstore._base.paths import stays_inside
from trajstore._base.types import IN_ORDER
from trajstore._checkpoints.formats import sorting
from trajstore._checkpoints.formats.checkpoint import Checkpoint, contiguous
from trajstore._checkpoints.formats.open_files import InputFile
from trajstore._frameworks.tree import Walk
from trajstore.errors import UsageError

_SAFETENSORS_TYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_HEADER_BYTES = 100_000_000  # the format's own limit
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
    The safetensors library is not used, as it maps whole files and gives NumPy no float8.
    """
    models: dict[str, dict[str, OnDisk]] = {"": {}}
    metadata: dict[str, str] = {}
    found = Checkpoint([], None, metadata=metadata)
    for path in files:
        (own, notes), (model, file) = (
            _safetensors(InputFile(path)),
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


def _safetensors(file: InputFile) -> tuple[dict[str, OnDisk], dict[str, str]]:
    length = int(file.read(0, 8).view("<u8")[0])
    if length > _HEADER_BYTES:
        raise ValueError("it is no safetensors file")
    header, start = json.loads(file.read(8, length).tobytes()), 8 + length
    notes, tensors, total = header.pop("__metadata__", None) or {}, {}, start
    for name, one in header.items():
        if one["dtype"] not in _SAFETENSORS_TYPES:
            raise ValueError(f"{name!r} is {one['dtype']}, which cannot be stored")
        dtype, shape = _SAFETENSORS_TYPES[one["dtype"]], tuple(one["shape"])
        first, stop = one["data_offsets"]
        if stop - first != dtypes.byte_size(dtype, shape):
            raise ValueError(f"{name!r} has the wrong size for its shape")
        read = partial(_read, file, start + first, stop - first, dtype, shape)
        tensors[name], total = OnDisk(dtypes.resolve(dtype), shape, read), total + stop - first
    if total != file.size:
        raise ValueError(f"expected {total:,} bytes, found {file.size:,}")
    return tensors, notes


def _read(
    file: InputFile, offset: int, size: int, dtype: str, shape: tuple[int, ...]
) -> np.ndarray:
    return dtypes.from_bytes(file.read(offset, size), dtype, shape)


def natural_order(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", name))]


def write_npz(arrays: Mapping[str, np.ndarray], path: str) -> None:
    """Write an .npz file without `np.savez`, whose arguments clash with names such as "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            portable = array.dtype.type.__module__ == "numpy" and array.dtype != object
            if not portable or not stays_inside(f"{name}.npy"):
                raise UsageError(
                    f"{path}: .npz cannot hold {name!r} ({array.dtype}). Use .safetensors."
                )
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def write_safetensors(
    arrays: Mapping[str, np.ndarray], path: str, metadata: Mapping[str, str] | None = None
) -> None:
    library = optional.load("safetensors.numpy", f"{path}: writing it")
    with open(path, "wb") as file:  # the library makes a file that only its owner may read
        mode = stat.S_IMODE(os.fstat(file.fileno()).st_mode)
    try:
        library.save_file(dict(arrays), path, _secrets.masked(dict(metadata)) if metadata else None)
    except Exception as error:
        kinds = text.listing(sorted({str(array.dtype) for array in arrays.values()}))
        raise UsageError(
            f"{path}: safetensors cannot write the frame, which has {kinds} "
            f"({text.first_line(error)})."
        ) from None
    os.chmod(path, mode)
