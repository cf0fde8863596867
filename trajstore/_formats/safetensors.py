"""Reading and writing .safetensors files, a piece of a tensor at a time.

The safetensors library maps whole files, takes all tensors at once, and gives NumPy no float8.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import numpy as np

from trajstore._base import dtypes, on_disk
from trajstore._base.input_file import InputFile
from trajstore._base.on_disk import OnDisk, Values

_TYPES = {
    **{"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"},
    **{"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"},
    **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_HEADER_BYTES = 100_000_000  # the format's own limit
_CODES = {name: code for code, name in _TYPES.items()}
_METADATA = "__metadata__"


def read(path: Path) -> tuple[dict[str, OnDisk], dict[str, str]]:
    """Return a file's tensors and its metadata."""
    file = InputFile(path)
    length = int(file.read(0, 8).view("<u8")[0])
    if length > _HEADER_BYTES:
        raise ValueError("it is no safetensors file")
    header, start = json.loads(file.read(8, length).tobytes()), 8 + length
    notes, tensors, total = header.pop(_METADATA, None) or {}, {}, start
    for name, one in header.items():
        if one["dtype"] not in _TYPES:
            raise ValueError(f"{name!r} is {one['dtype']}, which cannot be stored")
        dtype, shape = dtypes.resolve(_TYPES[one["dtype"]]), tuple(one["shape"])
        first, stop = one["data_offsets"]
        if stop - first != dtypes.byte_size(dtype.name, shape):
            raise ValueError(f"{name!r} has the wrong size for its shape")
        tensors[name] = on_disk.of_elements(
            dtype, shape, partial(_elements, file, start + first, dtype)
        )
        total += stop - first
    if total != file.size:
        raise ValueError(f"expected {total:,} bytes, found {file.size:,}")
    return tensors, notes


def _elements(file: InputFile, offset: int, dtype: np.dtype, start: int, stop: int) -> np.ndarray:
    return file.read(offset + start * dtype.itemsize, (stop - start) * dtype.itemsize).view(dtype)


def cannot_hold(tensors: Mapping[str, Values]) -> list[str]:
    """List the tensors that the format has no place for."""
    return [k for k, one in tensors.items() if one.dtype.name not in _CODES or k == _METADATA]


def write(tensors: Mapping[str, Values], path: str, metadata: Mapping[str, str] | None) -> None:
    # The widest types go first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name))
    header: dict[str, object] = {_METADATA: dict(metadata)} if metadata else {}
    offset = 0
    for name in names:
        one = tensors[name]
        place = [offset, offset := offset + one.nbytes]
        header[name] = {"dtype": _CODES[one.dtype.name], "shape": one.shape, "data_offsets": place}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for piece in on_disk.pieces(tensors[name]):
                file.write(np.ascontiguousarray(piece).view(np.uint8).data)
