"""Copying a PyTorch tensor's values out and in, and telling whether two tensors are one."""

import functools
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import buffers, dtypes, optional
from trajstore._formats.codec import native
from trajstore._frameworks.torch import offloaded, torch_values
from trajstore._frameworks.torch.distributed import shards

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")


def is_ordinary(tensor: Any) -> bool:
    """Return whether a tensor holds its own values, unlike a wrapper subclass such as DTensor."""
    return type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def has_values(tensor: Any) -> bool:
    return not (torch.nn.parameter.is_lazy(tensor) or tensor.is_meta)


def identity(tensor: Any) -> Hashable:
    """Return a value that is equal only for tensors that are certain to be the same one.

    `id` would not do, since a state_dict has two objects for a tied tensor.
    """
    if shards.is_distributed(tensor):
        return shards.identity(tensor)
    if place := offloaded.place_of(tensor):
        return place.identity
    is_dense = torch_values.is_plain(tensor) and not torch.nn.parameter.is_lazy(tensor)
    # Lazy and XLA tensors have no address.
    if is_dense and is_ordinary(tensor) and tensor.numel() and (address := tensor.data_ptr()):
        view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
        return tensor.device, address, *view
    return id(tensor)


def to_array(tensor: Any, dtype: str | None = None) -> np.ndarray:
    """Copy a tensor's values out. With a `dtype`, they are cast on their own device."""
    if shards.is_distributed(tensor):
        tensor = _local_if_complete(tensor)
    tensor = offloaded.read(tensor)
    if not is_ordinary(tensor) or not torch_values.is_plain(tensor):
        raise TypeError(f"expected a plain tensor, found a {type(tensor).__name__}")
    if dtype and not tensor.is_cpu:
        tensor = tensor.detach().to(getattr(torch, dtype))
    if tensor.device.type not in ("cpu", "cuda"):
        tensor = tensor.detach().cpu()
    # NumPy's huge pages make a copy twice as fast as `clone`.
    array = buffers.empty(
        tuple(tensor.shape), dtypes.resolve(dtype or torch_values.name_of(tensor.dtype))
    )
    thread_count = torch.get_num_threads()
    least_bytes = 1 << 16 if thread_count == 1 else buffers.LEAST_BYTES
    if native.kernel and not dtype and array.nbytes >= least_bytes and _is_a_block(tensor):
        # This is faster than PyTorch's copy, whose threads also spin afterwards.
        data = tensor.detach().view(-1).view(torch.uint8).numpy()
        native.kernel.copy(array.reshape(-1).view(np.uint8), data, thread_count)
    else:
        torch_values.view(array).copy_(tensor.detach())
    return array


def bytes_of(tensor: Any) -> np.ndarray | None:
    """Return a tensor's own memory as flat bytes, or None unless it is one block on the CPU."""
    if not (is_ordinary(tensor) and torch_values.is_plain(tensor) and _is_a_block(tensor)):
        return None
    data: np.ndarray = tensor.detach().view(-1).view(torch.uint8).numpy()
    return data


def fingerprint(tensor: Any) -> Hashable:
    """Hash a tensor on its own device. Two that differ get the same hash once in 2**32 times."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    words = data.view(torch.int32) if (data.numel() | data.storage_offset()) % 4 == 0 else data
    factors = _random_factors(tensor.device)
    sums = [(one.long() * factors[: len(one)]).sum() for one in words.split(len(factors))]
    return tensor.dtype, tuple(tensor.shape), *torch.stack(sums).tolist()


@functools.cache
def _random_factors(device: Any) -> Any:
    generator = torch.Generator().manual_seed(0)  # the global one belongs to training
    return (
        torch.empty(1 << 20, dtype=torch.int64, device="cpu")
        .random_(generator=generator)
        .to(device)
    )


def finish_pending(on_gpu: Iterable[Any]) -> None:
    """Wait for the work on these tensors' GPUs, since another thread is going to read them."""
    for device in {one.device for one in on_gpu if one is not None}:
        torch.cuda.synchronize(device)


def _is_a_block(tensor: Any) -> bool:
    return bool(
        tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    )


def _local_if_complete(tensor: Any) -> Any:
    """Return a DTensor's local tensor if that is all of it, and else raise TypeError.

    Gathering it would hang unless every rank did the same.
    """
    mesh = tensor.device_mesh
    if any(mesh.size(i) > 1 and not one.is_replicate() for i, one in enumerate(tensor.placements)):
        raise TypeError(
            "it is a DTensor that is sharded over several ranks. Open the archive with "
            "sharded=True, and append on every rank"
        )
    return tensor.detach().to_local()


def fill(tensor: Any, values: Any) -> None:
    """Overwrite a tensor in place, from an array or from a tensor that is distributed alike."""
    values = torch_values.to_torch(values) if isinstance(values, np.ndarray) else values
    with torch.no_grad():
        tensor.copy_(shards.placed_like(tensor, values))


def on_devices_of(own: Any, value: Any) -> Any:
    """Return a stored value with each tensor on the device of the one that it replaces."""
    if torch_values.is_tensor(own) and torch_values.is_tensor(value):
        return value if own.is_meta else value.to(own.device)
    if isinstance(own, dict) and isinstance(value, dict):
        for key in value.keys() & own.keys():
            value[key] = on_devices_of(own[key], value[key])
    elif isinstance(own, list | tuple) and type(value) in (list, tuple) and len(own) == len(value):
        return type(value)(map(on_devices_of, own, value))
    return value
