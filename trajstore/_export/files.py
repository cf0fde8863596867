"""Writing the files of a checkpoint: its tensors', and those that a frame keeps as bytes."""

import itertools
import os
import stat
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from trajstore import _secrets
from trajstore._base import nesting, optional, secret_files, text
from trajstore._base.paths import stays_inside
from trajstore._history.trees import Builder
from trajstore.errors import FormatError, UsageError


def inside(folder: str, name: str, title: str) -> str:
    """The path for a file whose name comes from an archive."""
    if not stays_inside(name) or os.path.splitdrive(name)[0]:
        raise FormatError(f"{title} has a file {name!r}, which would lie outside the folder.")
    os.makedirs(os.path.dirname(path := os.path.join(folder, name)), exist_ok=True)
    return path


def write_kept(stored: Builder, name: str, folder: str) -> None:
    keys = (nesting.file_key(name, number) for number in itertools.count())
    slots = [stored.slots[key] for key in itertools.takewhile(stored.slots.__contains__, keys)]
    with open(inside(folder, name, stored.frame.title), "wb") as file:
        for slot in slots:
            piece = stored.frame.reader.read([slot])[0].item()
            # An earlier release imported a file of settings with its secrets.
            file.write(secret_files.masked(name, piece) if len(slots) == 1 else piece)


def write_torch(value: Any, path: str) -> None:
    torch = optional.load("torch", f"{path}: writing it")
    with open(path, "wb") as file:  # given a name, it would report a full disk as a RuntimeError
        torch.save(value, file)


def write_npz(arrays: Mapping[str, np.ndarray], path: str) -> None:
    """Not through `savez`, whose own arguments clash with names such as "file"."""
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
