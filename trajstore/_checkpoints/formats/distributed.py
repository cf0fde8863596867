"""The folders of `torch.distributed.checkpoint`. Each tensor is joined from its ranks' pieces."""

import functools
import io
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.input_file import InputFile
from trajstore._base.on_disk import OnDisk
from trajstore._checkpoints.formats import pytorch, torch_files
from trajstore._checkpoints.formats.checkpoint import Checkpoint, Progress
from trajstore._frameworks.registry import to_array

METADATA, SUFFIX = ".metadata", ".distcp"


class _Record:
    """Stands in for every class in the pickled index, so that none is imported and nothing runs."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {"state": state})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return tuple if name == "Size" else name  # a dtype
        return dict if module == "collections" else _Record


def _load(files: Sequence[Path]) -> dict[Any, Any]:
    index = _IndexReader(io.BytesIO(files[0].read_bytes())).load()
    opened = {path.name: InputFile(path) for path in files[1:]}
    pieces: dict[str, list[tuple[Any, Any]]] = {}
    for where, stored in index.storage_data.items():
        if stored.relative_path not in opened:
            raise ValueError(f"its file {stored.relative_path} is missing")
        if stored.transform_descriptors:
            raise ValueError(f"it was written through {stored.transform_descriptors}")
        file, span = opened[stored.relative_path], (stored.offset, stored.length)
        if sum(span) > file.size:
            raise ValueError(f"its file {stored.relative_path} is cut short")
        pieces.setdefault(where.fqn, []).append(
            (where.offset, functools.partial(_piece, file, *span))
        )
    root: dict[Any, Any] = {}
    for name, about in index.state_dict_metadata.items():
        if about.size is None:
            value = pieces[name][0][1]()
        else:
            dtype = dtypes.resolve(about.properties.dtype or about.properties.state[0])
            join = functools.partial(_join, name, dtype, about.size, pieces.get(name, []))
            value = OnDisk(dtype, about.size, join, traits={})
        *steps, last = (index.planner_data or {}).get(name, [name])
        functools.reduce(lambda node, step: node.setdefault(step, {}), steps, root)[last] = value
    return dict(with_lists(root))


def with_lists(node: Any) -> Any:
    """Turn each nested dict whose keys are 0, 1, 2 and so on into a list."""
    if type(node) is not dict or not node:
        return node
    found = {key: with_lists(one) for key, one in node.items()}
    is_list = found.keys() == set(range(len(found)))
    return [found[at] for at in range(len(found))] if is_list else found


def _piece(file: InputFile, offset: int, size: int) -> Any:
    return torch_files.load_safely(io.BytesIO(file.read(offset, size).data), "cpu")


def _join(name: str, dtype: np.dtype, shape: tuple[int, ...], pieces: list[Any]) -> np.ndarray:
    whole, filled = np.empty(shape, dtype), 0
    for offsets, load in pieces:
        piece = to_array(load())
        spans = zip(offsets or (), piece.shape, strict=True)
        place: Any = (..., *(slice(start, start + size) for start, size in spans))
        whole[place] = piece
        filled += piece.size
    if filled != whole.size:
        raise ValueError(f"{name!r} has {whole.size:,} values, and its pieces have {filled:,}")
    return whole


def read_folder(files: Sequence[Path]) -> Checkpoint:
    return pytorch.of_value(files[0].with_name("checkpoint.pt"), _load(files))


def peek(files: Sequence[Path]) -> Progress:
    return pytorch.progress_of(files[0], _load(files))
