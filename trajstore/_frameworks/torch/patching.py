"""Reaching a tensor's bytes, so that a reader can patch them."""

import contextlib
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import optional
from trajstore._base.types import checksum
from trajstore._frameworks.torch import tensors, torch_values

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")


def can_be_patched(value: Any) -> bool:
    if not torch_values.is_tensor(value):
        is_block = type(value) is np.ndarray and value.flags.c_contiguous and value.flags.writeable
        return is_block and value.dtype.isnative and value.nbytes > 0
    is_plain = tensors.is_ordinary(value) and torch_values.is_plain(value)
    return is_plain and tensors.has_values(value) and value.numel() > 0


def place_of(value: Any) -> Hashable:
    """Return what changes when a tensor is given other memory, or another type or shape."""
    with contextlib.suppress(AttributeError, RuntimeError):  # it is no tensor with memory
        return value.data_ptr(), value.dtype, value.shape, value.stride()
    return None


def mark_of(tensor: Any) -> Hashable:
    """Return what changes with a tensor's values, without a copy off its device."""
    data = tensors.bytes_of(tensor)
    return tensors.fingerprint(tensor) if data is None else checksum(data)


def fill(tensor: Any, values: np.ndarray) -> None:
    with torch.inference_mode() if tensor.is_inference() else contextlib.nullcontext():
        tensors.fill(tensor, torch_values.view(values))


def note_changes(values: Iterable[Any]) -> None:
    """Tell autograd of a change that PyTorch has not seen, as `copy_` would have."""
    for tensor in filter(torch_values.is_tensor, values):
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
