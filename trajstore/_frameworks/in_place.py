"""Leaving a model's tensors where they lie: frozen ones always, and all if memory is short."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from trajstore._base import dtypes, memory_use, nesting, on_disk
from trajstore._base.keys import join
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT, checksum
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._frameworks.tree import Walk

# A smaller tensor costs less to copy than to keep track of.
_LEAST_BYTES = 32 << 10


def frozen_keys(walk: Walk) -> set[str]:
    keys = nesting.frozen_keys(walk.shape)
    for start, model in walk.models.items():
        frozen = set(map(id, model.root.non_trainable_weights))
        keys |= {join(start, key) for key, one in model.variables.items() if id(one) in frozen}
    return keys


def size_of(binding: Binding) -> int:
    """Return the bytes of a tensor of numbers, or 0 if that cannot be told without reading it."""
    if binding.problem or binding.shape is None or None in binding.shape or not binding.dtype:
        return 0
    try:
        count = math.prod(binding.shape)  # type: ignore[arg-type]
        return count * dtypes.resolve(binding.dtype).itemsize * dtypes.is_number(binding.dtype)
    except ValueError:
        return 0


def digest(binding: Binding) -> int:
    """Digest a tensor of numbers, without a copy if it lies in this process's memory."""
    if (
        torch_values.is_tensor(binding.value)
        and (data := tensors.bytes_of(binding.value)) is not None
    ):
        return checksum(data)
    values = _unread(binding) if binding.value is not None else binding.read()
    assert values is not None
    return on_disk.digest_of(values, values.dtype.name)


def _unread(binding: Binding) -> OnDisk:
    value = binding.value
    if torch_values.is_tensor(value) and tensors.is_ordinary(value) and value.is_contiguous():
        flat, dtype = value.detach().view(-1), dtypes.resolve(binding.dtype or "")
        return on_disk.of_elements(
            dtype, tuple(value.shape), lambda a, b: tensors.to_array(flat[a:b])
        )
    if type(value) is np.ndarray and value.flags.c_contiguous and value.dtype.isnative:
        return on_disk.of_elements(
            value.dtype, value.shape, lambda a, b: value.reshape(-1)[a:b].copy()
        )
    array = binding.read()  # only this tells what it really holds
    assert array is not None
    return OnDisk(array.dtype, array.shape, binding.read)  # type: ignore[arg-type]


class Pause:
    """The time for which training waits, so that a writer may read the model."""

    def __init__(self) -> None:
        self._is_over = False

    def end(self) -> None:
        self._is_over = True

    def guard(self, read: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
        def guarded(*arguments: int) -> np.ndarray:
            values = read(*arguments)
            if self._is_over:
                raise InterruptedError("training went on before the model was read")
            return values

        return guarded


class InPlace:
    """Chooses the tensors of each snapshot that are not copied."""

    def __init__(
        self, room: Callable[[], int], only: Mapping[str, int | None] | None = None
    ) -> None:
        """`room` tells how many bytes a snapshot may take.

        With `only`, a frozen tensor is left in place only if it has the digest under its key there.
        """
        self._room, self._only = room, only
        self._digests: dict[str, tuple[Hashable, int]] = {}  # by key, each with a quicker check
        self._moving: set[str] = set()  # they changed while frozen, as a moving average does

    def has_room_for(self, size: int) -> bool:
        return size <= memory_use.LEAST // 4 or size <= self._room()

    def choose(
        self, bindings: Sequence[Binding], walk: Walk
    ) -> tuple[dict[Hashable, OnDisk], Callable[[], None]]:
        """Return tensors by role and identity, and a function to call when training goes on."""
        sizes = {(one.role, one.identity): (one, size_of(one)) for one in reversed(bindings)}
        large: dict[Hashable, Binding] = {
            k: one for k, (one, size) in sizes.items() if size >= _LEAST_BYTES and k[1] is not None
        }
        chosen, pause = self._frozen(large, frozen_keys(walk) if large else ()), Pause()
        copied = sum(size for place, (_, size) in sizes.items() if place not in chosen)
        if not self.has_room_for(copied):
            for place in large.keys() - chosen.keys():
                one = _unread(large[place])
                elements = one.elements and pause.guard(one.elements)
                chosen[place] = replace(
                    one, read=pause.guard(one.read), elements=elements, is_live=True
                )
        tensors.finish_pending(large[place].on_gpu for place in chosen)
        return chosen, pause.end

    def _frozen(
        self, large: dict[Hashable, Binding], keys: Collection[str]
    ) -> dict[Hashable, OnDisk]:
        before, self._digests, found = self._digests, {}, {}
        for place, binding in large.items():
            if binding.role == WEIGHT and (key := binding.key) in keys and key not in self._moving:
                # Its digest would take a copy off the device.
                mark = None if binding.on_gpu is None else tensors.fingerprint(binding.on_gpu)
                is_known = mark is not None and key in before and before[key][0] == mark
                self._digests[key] = mark, before[key][1] if is_known else digest(binding)
                if key in before and before[key][1] != self._digests[key][1]:
                    self._moving.add(key)
                elif self._only is None or self._only.get(key) == self._digests[key][1]:
                    found[place] = replace(
                        _unread(binding), digest=self._digests[key][1], is_live=True
                    )
        return found
