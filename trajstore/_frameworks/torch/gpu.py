"""Copying a frame's tensors off their GPUs while training goes on."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import dtypes, optional
from trajstore._frameworks.torch import torch_values

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

# A frame is first copied on its device only if that many times its size is free there.
_ROOM = 4


def start_copies(
    tensors: Sequence[Any], casts: Sequence[str | None] = ()
) -> tuple[list[np.ndarray], Callable[[], None]]:
    """Start copying tensors to the host. Return their arrays, and a function that awaits them.

    `casts` may name a dtype for each, which it is given on its device.
    """
    buffers = list(itertools.starmap(_buffer, itertools.zip_longest(tensors, casts)))
    events = []
    for device in dict.fromkeys(tensor.device for tensor in tensors):
        own = [at for at, tensor in enumerate(tensors) if tensor.device == device]
        events.append(
            _start(device, [tensors[at].detach() for at in own], [buffers[at] for at in own])
        )

    def wait() -> None:
        for event in events:
            event.synchronize()

    return list(map(_as_array, buffers)), wait


def _buffer(tensor: Any, cast: str | None) -> Any:
    """Allocate a host tensor to copy into, in pinned memory if any is left.

    PyTorch keeps pinned memory that is let go, and hands it out again for the next frame.
    """
    dtype = getattr(torch, cast) if cast else tensor.dtype
    with contextlib.suppress(RuntimeError):  # none is left, so this copy will block
        return torch.empty(tensor.shape, dtype=dtype, device="cpu", pin_memory=True)
    return torch.empty(tensor.shape, dtype=dtype, device="cpu")


def _as_array(buffer: Any) -> np.ndarray:
    raw = buffer.reshape(-1).view(torch.uint8).numpy()
    return dtypes.from_bytes(raw, torch_values.name_of(buffer.dtype), tuple(buffer.shape))


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def _start(device: Any, tensors: list[Any], buffers: list[Any]) -> Any:
    training, side = torch.cuda.current_stream(device), _side_stream(device)
    copies = _copies_on_device(device, tensors, buffers)
    side.wait_stream(training)
    with torch.cuda.stream(side):
        for buffer, tensor in zip(buffers, copies or tensors, strict=True):
            buffer.copy_(tensor.to(buffer.dtype), non_blocking=True)
            # The copies are let go on return. Should training run short of memory, PyTorch's
            # allocator waits for this stream and takes them back.
            tensor.record_stream(side)
    done = side.record_event()
    if not copies:
        training.wait_event(done)  # or the next step would change what is being copied
    return done


def _copies_on_device(device: Any, tensors: list[Any], buffers: list[Any]) -> list[Any] | None:
    free, _ = torch.cuda.mem_get_info(device)
    if _ROOM * sum(buffer.nbytes for buffer in buffers) <= free:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            return [
                tensor.to(buffer.dtype, copy=True, memory_format=torch.contiguous_format)
                for tensor, buffer in zip(tensors, buffers, strict=True)
            ]
    return None
