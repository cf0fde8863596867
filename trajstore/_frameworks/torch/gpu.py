"""Copying a frame's tensors off their GPUs while training goes on."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import buffers, dtypes, optional
from trajstore._base.memory_use import Allowance
from trajstore._frameworks.torch import torch_values

if TYPE_CHECKING:
    import torch
else:
    torch = optional.Later("torch")

# A frame is first copied on its device only if that many times its size is free there.
_ROOM = 4
_BLOCK_BYTES = 256 << 20
# Beside the arena there must be room for the frame itself, and for the two that it is coded from.
_FRAMES_IN_MEMORY = 3


class Copier:
    """Copies frames to the host through one arena of pinned memory, which every frame reuses.

    PyTorch rounds each pinned allocation up to a power of two, so the arena is made of such blocks,
    and a tensor may lie across several. What does not fit is copied while training waits.
    """

    def __init__(self, max_memory: int | None) -> None:
        self._max_memory = max_memory
        self._blocks: list[Any] = []
        self._user: Callable[[], _Transfer | None] = lambda: None  # whose values the arena may hold

    @property
    def pinned_bytes(self) -> int:
        return sum(map(len, self._blocks))

    def start(
        self, tensors: Sequence[Any], casts: Sequence[str | None]
    ) -> tuple[list[np.ndarray], Callable[[], None]]:
        """Start copying tensors to the host. Return their arrays, and a function that fills them.

        `casts` may name a dtype for each, which it is given on its device.
        """
        if not tensors:
            return [], lambda: None
        arrays = [
            buffers.empty(tuple(one.shape), dtypes.resolve(cast or torch_values.name_of(one.dtype)))
            for one, cast in zip(tensors, casts, strict=True)
        ]
        if (user := self._user()) and not user.is_done:
            transfer = _Transfer([])
        else:
            self._grow(sum(array.nbytes for array in arrays))
            self._user = weakref.ref(transfer := _Transfer(self._blocks))
        for device in dict.fromkeys(tensor.device for tensor in tensors):
            own = [at for at, tensor in enumerate(tensors) if tensor.device == device]
            transfer.start(device, [tensors[at].detach() for at in own], [arrays[at] for at in own])
        return arrays, transfer.finish

    def _grow(self, frame_bytes: int) -> None:
        if (held := self.pinned_bytes) >= frame_bytes:
            return
        room = Allowance.of(self._max_memory, held).for_values - _FRAMES_IN_MEMORY * frame_bytes
        with contextlib.suppress(RuntimeError):  # no more can be pinned
            while held < frame_bytes:
                size = min(1 << (frame_bytes - held - 1).bit_length(), _BLOCK_BYTES)
                if held + size > room:  # then the largest that fits, and no more
                    size, frame_bytes = 1 << max(room - held, 0).bit_length() >> 1, 0
                if size:
                    options = {"dtype": torch.uint8, "device": "cpu", "pin_memory": True}
                    self._blocks.append(torch.empty(size, **options))
                held += size


class _Transfer:
    """One frame on its way from the devices, through the arena, to its arrays."""

    def __init__(self, blocks: list[Any]) -> None:
        self._free = list(reversed(blocks))
        self._events: list[Any] = []
        self._staged: list[tuple[np.ndarray, Any]] = []  # bytes of an array, and of the arena
        self.is_done = False

    def start(self, device: Any, tensors: list[Any], arrays: list[np.ndarray]) -> None:
        training, side = torch.cuda.current_stream(device), _side_stream(device)
        types = [getattr(torch, array.dtype.name) for array in arrays]
        copies = _copies_on_device(device, tensors, types)
        side.wait_stream(training)
        with torch.cuda.stream(side):
            for array, tensor, dtype in zip(arrays, copies or tensors, types, strict=True):
                dense = tensor.to(dtype).resolve_conj().resolve_neg().contiguous()
                data = dense.view(-1).view(torch.uint8)
                for start, target in self._targets(array.reshape(-1).view(np.uint8)):
                    target.copy_(data[start : start + len(target)], non_blocking=target.is_pinned())
                # The copies are let go on return. Should training run short of memory, PyTorch's
                # allocator waits for this stream and takes them back.
                tensor.record_stream(side)
        self._events.append(done := side.record_event())
        if not copies:
            training.wait_event(done)  # or the next step would change what is being copied

    def _targets(self, data: np.ndarray) -> Iterator[tuple[int, Any]]:
        """Yield where each run of an array's bytes goes first: to the arena, or else to itself."""
        start = 0
        while start < data.size and self._free:
            block = self._free.pop()
            target, rest = block[: data.size - start], block[data.size - start :]
            self._free += [rest] if len(rest) else []
            self._staged.append((data[start : start + len(target)], target))
            yield start, target
            start += len(target)
        if start < data.size:
            yield start, torch.from_numpy(data[start:])

    def finish(self) -> None:
        if not self.is_done:
            for event in self._events:
                event.synchronize()
            for data, staged in self._staged:
                np.copyto(data, staged.numpy())
            self._staged, self.is_done = [], True


@functools.cache
def _side_stream(device: Any) -> Any:
    return torch.cuda.Stream(device)


def _copies_on_device(device: Any, tensors: list[Any], types: list[Any]) -> list[Any] | None:
    free, _ = torch.cuda.mem_get_info(device)
    pairs = list(zip(tensors, types, strict=True))
    if _ROOM * sum(tensor.numel() * dtype.itemsize for tensor, dtype in pairs) <= free:
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            layout = torch.contiguous_format
            return [tensor.to(dtype, copy=True, memory_format=layout) for tensor, dtype in pairs]
    return None
