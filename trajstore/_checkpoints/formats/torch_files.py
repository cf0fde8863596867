"""Files of `torch.save`, read with `weights_only=True`. A large file's tensors stay on disk."""

import contextlib
import math
import pickle
import re
import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes, optional, text
from trajstore._base.input_file import InputFile
from trajstore._base.on_disk import OnDisk
from trajstore._checkpoints.formats import checkpoint, safe_pickles
from trajstore._frameworks.torch import tensors, torch_values

# Lightning's hyperparameters, which are a dict under several names.
_DICTS = [
    (dict, f"{module}.AttributeDict")
    for module in (
        *("lightning.fabric.utilities.data", "lightning_fabric.utilities.data"),
        *("lightning.pytorch.utilities.parsing", "pytorch_lightning.utilities.parsing"),
    )
]


def load(path: Path, *, lazily: bool = False) -> Any:
    if not path.stat().st_size:
        raise ValueError("it is empty")
    if lazily or path.stat().st_size > checkpoint.IN_MEMORY_BYTES // 8:
        # An old or a compressed file, or one with quantized tensors, can only be read whole.
        with contextlib.suppress(Exception):
            if _lies_plain(path):
                return _on_disk(load_safely(path, "meta"), InputFile(path))
    return load_safely(path, "cpu")


def load_safely(source: Any, device: str) -> Any:
    torch = optional.load("torch", f"{source}: reading it")
    known = torch.serialization.get_safe_globals()
    more = [one for one in (*safe_pickles.plain_classes(), *_DICTS) if one not in known]
    with torch.serialization.safe_globals(more), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch")
        try:
            return torch.load(source, map_location=device, weights_only=True)
        except RuntimeError as error:
            if "TorchScript" in str(error):
                raise UnsafeError("it is a TorchScript program. Save its state_dict") from None
            raise
        except pickle.UnpicklingError as error:
            names = re.findall(r"GLOBAL (\S+)", str(error))[:1]
            with contextlib.suppress(Exception):
                names = (
                    sorted(torch.serialization.get_unsafe_globals_in_checkpoint(source)) or names
                )
            if not names:
                found = re.search(r"WeightsUnpickler error:\s*(.*)", str(error))
                raise ValueError(found[1] if found else "it is no file of PyTorch's") from None
            raise UnsafeError(
                f"it holds {text.listing(names)}, which only unpickling can make, and that may run "
                "any code. If you trust the file, load it yourself and save it as plain values"
            ) from None


class UnsafeError(ValueError):
    pass


def _lies_plain(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        orders = (archive.read(one) for one in archive.namelist() if one.endswith("/byteorder"))
        is_stored = all(one.compress_type == zipfile.ZIP_STORED for one in archive.infolist())
        return is_stored and all(one == b"little" for one in orders)


def _on_disk(value: Any, file: InputFile) -> Any:
    """Replace each meta tensor in a value with an object that reads it from the file."""
    if torch_values.is_tensor(value):
        if not (torch_values.is_plain(value) and tensors.is_ordinary(value)) or value.is_conj():
            raise TypeError
        dtype = dtypes.resolve(torch_values.name_of(value.dtype))
        start = value.untyped_storage()._checkpoint_offset + value.storage_offset() * dtype.itemsize
        view = start, dtype, tuple(value.shape), value.stride()
        if value.is_neg():
            raise TypeError
        identity = (id(file), *view) if value.numel() else None
        return OnDisk(*view[1:3], partial(_read, file, *view), identity, torch_values.traits(value))
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _on_disk(item, file)
    elif type(value) in (list, tuple):
        return type(value)(_on_disk(item, file) for item in value)
    elif type(value).__name__.endswith("Namespace"):
        _on_disk(vars(value), file)
    return value


def _read(
    file: InputFile, start: int, dtype: np.dtype, shape: tuple[int, ...], strides: tuple[int, ...]
) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    data = file.read(start, span * dtype.itemsize)
    steps = [step * dtype.itemsize for step in strides]
    return checkpoint.contiguous(np.ndarray(shape, dtype, data.data, strides=steps))


def write(value: Any, path: str) -> None:
    torch = optional.load("torch", f"{path}: writing it")
    with open(path, "wb") as file:  # given a name, it would report a full disk as a RuntimeError
        torch.save(value, file)
