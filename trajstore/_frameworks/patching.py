"""Taking one model through many frames, by patching its tensors where they lie.

That serves PyTorch's tensors and NumPy's arrays. Whatever else a target holds is restored as usual.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trajstore._base import dtypes, memory_use, on_disk
from trajstore._base.types import Schema
from trajstore._formats.protocol import Patched
from trajstore._frameworks import restore
from trajstore._frameworks.leftovers import Patches
from trajstore._frameworks.torch import patching, tensors, torch_values
from trajstore._history.stored import StoredFrame
from trajstore.errors import TrajstoreError

_NO_DATA = np.empty(0, np.uint8)


@dataclass
class _Target:
    value: Any
    patched: Patched
    is_staged: bool  # it is on a GPU, or in another order or type, and is patched through a copy
    mark: Hashable = None  # of a staged one, once it has been found unchanged


class PatchingRestorer:
    """Puts frames into one target. `room` tells how much memory may be kept for speed."""

    def __init__(self, target: Any, room: Callable[[int], int], **options: Any) -> None:
        self._restorer = restore.Restorer(target, patch=self._adopt, **options)
        self._room, self._restored = room, target
        self._targets: dict[Hashable, _Target] = {}
        self._frame: StoredFrame | None = None  # that the target holds
        # While these stay the same, patching is all that a frame takes.
        self._settled: tuple[Schema, Callable[[], Hashable], Hashable] | None = None

    def note_holding(self, frame: StoredFrame) -> None:
        """Say that the target holds this frame, so that a failure can go back to it."""
        self._frame = frame

    def restore(self, frame: StoredFrame) -> Any:
        """Return the target, or its new copy if it is immutable."""
        settled = self._settled
        if settled and settled[0] == frame.schema and settled[1]() == settled[2]:
            self._patch(frame)
        else:
            self._settled = None
            self._restored = self._restorer.restore(frame).restored
        return self._restored

    def _adopt(self, frame: StoredFrame, patches: Patches) -> None:
        known, self._targets = self._targets, {}
        for value, slot in patches.pairs:
            spec, data = frame.schema.tensors[slot], _bytes_of(value)
            place = tensors.identity(value) if torch_values.is_tensor(value) else id(value)
            is_staged = data is None or _dtype_of(value) != spec.dtype
            old = known.get(key := (place, spec.dtype))
            target = self._targets[key] = old or _Target(value, Patched(slot, _NO_DATA), is_staged)
            target.value, target.patched.slot = value, slot
            target.patched.data = _NO_DATA if is_staged or data is None else data
        self._patch(frame)
        if patches.layout:
            self._settled = frame.schema, patches.layout, patches.layout()

    def _patch(self, frame: StoredFrame) -> None:
        before, self._frame = self._frame, None
        try:
            self._put(frame)
        except TrajstoreError as error:
            # Some tensors may be of the new frame already, and one of no frame at all.
            with contextlib.suppress(TrajstoreError):
                if before and before.schema == frame.schema:
                    self._put(before)
                    self._frame = before
            if not self._frame:
                error.args = (f"{error} The model is left with a part of this frame.",)
            raise
        finally:
            patching.note_changes(one.value for one in self._targets.values())
        self._frame = frame

    def _put(self, frame: StoredFrame) -> None:
        every = list(self._targets.values())
        room = self._room(_earlier_bytes(every))
        direct = [one for one in every if not one.is_staged]
        frame.reader.patch([one.patched for one in direct], room)
        room -= _earlier_bytes(direct)
        for batch in _staged_batches(frame, every):
            self._put_staged(frame, batch, room)
            room -= _earlier_bytes(batch)

    def _put_staged(self, frame: StoredFrame, batch: Sequence[_Target], room: int) -> None:
        specs = [frame.schema.tensors[one.patched.slot] for one in batch]
        copies = [_copy_of(one.value, spec.dtype) for one, spec in zip(batch, specs, strict=True)]
        digests = [one.patched.digest for one in batch]
        try:
            for one, copy in zip(batch, copies, strict=True):
                one.patched.data = copy.reshape(-1).view(np.uint8)
            frame.reader.patch([one.patched for one in batch], room)
        finally:
            for one in batch:
                one.patched.data = _NO_DATA
        for one, copy, digest in zip(batch, copies, digests, strict=True):
            if torch_values.is_tensor(one.value):
                patching.fill(one.value, copy)
                is_unchanged = digest and digest == one.patched.digest
                one.mark = patching.mark_of(one.value) if is_unchanged else None
            else:
                one.value[...] = copy


def _staged_batches(frame: StoredFrame, every: Sequence[_Target]) -> Iterator[list[_Target]]:
    """Yield the tensors that need a copy, without those that are right as they are."""
    todo = [
        one
        for one in every
        if one.is_staged
        if one.mark is None
        or one.patched.digest != frame.reader.unread(one.patched.slot).digest
        or one.mark != patching.mark_of(one.value)
    ]
    sizes = [frame.schema.tensors[one.patched.slot].nbytes for one in todo]
    for batch in on_disk.batches(sizes, memory_use.BATCH_BYTES) if todo else ():
        yield todo[batch.start : batch.stop]


def _earlier_bytes(targets: Sequence[_Target]) -> int:
    return sum(one.patched.earlier.size for one in targets if one.patched.earlier is not None)


def _dtype_of(value: Any) -> str:
    return torch_values.name_of(value.dtype) if torch_values.is_tensor(value) else value.dtype.name


def _bytes_of(value: Any) -> np.ndarray | None:
    is_tensor = torch_values.is_tensor(value)
    return tensors.bytes_of(value) if is_tensor else value.reshape(-1).view(np.uint8)


def _copy_of(value: Any, dtype: str) -> np.ndarray:
    if torch_values.is_tensor(value):
        return tensors.to_array(value, dtype)
    return dtypes.cast(value, dtype)
