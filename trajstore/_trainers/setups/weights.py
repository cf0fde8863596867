"""A few of a model's starting weights, by which another base model is recognized."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypedDict, TypeVar

import numpy as np

from trajstore._base import dtypes
from trajstore._base.keys import escape, join
from trajstore._base.types import WEIGHT
from trajstore._frameworks.binding import Binding
from trajstore._frameworks.keras.structure import Structure
from trajstore._frameworks.registry import to_array
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._history.stored import StoredFrame
from trajstore._trainers.setups import loaded
from trajstore.errors import DamageError

T = TypeVar("T")
_MATRICES, _OFFSETS, _VALUES = 32, 8, 4


class Sample(TypedDict):
    """Some values from the middle of one tensor."""

    values: list[float]
    dtype: str
    error: float  # the most by which they may be off
    is_loaded: bool  # known to come from a file, and not from a random draw
    is_frozen: bool  # and neither as it was drawn nor the copy of a weight that is trained


Samples = dict[str, Sample]  # by the tensor's key


def spread(items: Sequence[T], most: int) -> list[T]:
    """Pick at most so many items, evenly from the first to the last."""
    count = min(most, len(items))
    return [items[at * (len(items) - 1) // max(count - 1, 1)] for at in range(count)]


def _middle(size: int) -> slice:
    start = max(size - _VALUES, 0) // 2
    return slice(start, min(start + _VALUES, size))


def sample(walk: Walk) -> Samples:
    """Sample the weights of a source that was walked as a target, which leaves it untouched."""
    matrices, offsets, vectors = list[str](), list[str](), list[str]()
    readers: dict[str, Callable[[], Sample]] = {}
    for key, dimensions, is_offset, read in _candidates(walk):
        readers[key] = read
        (offsets if is_offset else matrices if dimensions > 1 else vectors).append(key)
    keys = spread(matrices or vectors, _MATRICES) + spread(offsets, _OFFSETS)
    return {key: readers[key]() for key in keys}


def _candidates(walk: Walk) -> Iterator[tuple[str, int, bool, Callable[[], Sample]]]:
    """Yield each weight's key, its number of axes, whether it is an offset, and how to read it."""
    offsets = _keys_of_keras_offsets(walk)
    for binding in walk.bindings:
        is_float = dtypes.is_float(binding.dtype or "") and not binding.problem
        is_whole = not torch_values.is_tensor(binding.value) or _is_whole(binding.value)
        if (
            binding.role == WEIGHT
            and is_float
            and is_whole
            and binding.shape
            and all(binding.shape)
        ):
            is_offset = binding.key in offsets
            yield binding.key, len(binding.shape), is_offset, _reader_of(binding, is_offset)
    trained: list[Any] = []  # complete by the time that any is read
    for receiver in walk.receivers:
        if isinstance(module := receiver.of, TorchModule) and receiver.role == WEIGHT:
            for name, value in module.module.named_parameters():
                layer = module.owners(name)[-1]
                is_offset = "Norm" in type(layer).__name__ and name.endswith("bias")
                if _is_whole(value) and (value.ndim > 1 or is_offset):
                    trained += [value] if value.requires_grad else []
                    key = join(receiver.key, escape(module.unwrapped(name)))
                    yield key, value.ndim, is_offset, partial(_of_parameter, value, layer, trained)


def _keys_of_keras_offsets(walk: Walk) -> set[str]:
    found = set()
    for start, model in walk.models.items():
        offsets = set(map(id, loaded.keras_offsets(model.root)))
        own = (key for key, one in Structure(model.root).variables.items() if id(one) in offsets)
        found |= {join(start, key) for key in own}
    return found


def _is_whole(tensor: Any) -> bool:
    """Whether a PyTorch tensor has floats, all of which this process can read by itself."""
    if not tensors.has_values(tensor):
        return False
    is_plain = torch_values.is_plain(tensor) and tensors.is_ordinary(tensor)
    return bool(is_plain and tensor.is_floating_point() and tensor.numel())


def _reader_of(binding: Binding, is_offset: bool) -> Callable[[], Sample]:
    def read() -> Sample:
        value: Any = binding.read() if binding.value is None else binding.value
        found = _sample_of(to_array(value.reshape(-1)[_middle(math.prod(value.shape))]))
        found["is_loaded"] = is_offset and any(found["values"])
        return found

    return read


def _of_parameter(parameter: Any, layer: Any, trained: list[Any]) -> Sample:
    def values(tensor: Any) -> np.ndarray:
        return to_array(tensor.detach().reshape(-1)[_middle(tensor.numel())])

    found = _sample_of(own := values(parameter))
    found["is_loaded"] = loaded.is_loaded(parameter, layer)
    if not (parameter.requires_grad or found["is_loaded"] or loaded.is_as_drawn(parameter)):
        twins = (values(one) for one in trained if one.shape == parameter.shape)
        found["is_frozen"] = not any(np.array_equal(own, one) for one in twins)
    return found


def _sample_of(values: np.ndarray, error: float = 0.0) -> Sample:
    numbers = np.nan_to_num(values.astype(np.float64)).tolist()
    dtype = dtypes.name_of(values)
    return Sample(values=numbers, dtype=dtype, error=error, is_loaded=False, is_frozen=False)


def of_frame(frame: StoredFrame, keys: Sequence[str] | None = None) -> Samples:
    """Sample a frame's weights that have these keys, or those that `sample` is likely to pick."""
    found: Samples = {}
    with contextlib.suppress(DamageError):
        specs = frame.schema.tensors
        slots = {
            specs[slot].key: slot
            for slot in frame.slots.values()
            if dtypes.is_float(specs[slot].dtype) and specs[slot].nbytes
        }
        if keys is None:
            own = [key for key, at in slots.items() if specs[at].alias_of is None]
            keys = spread([key for key in own if len(specs[slots[key]].shape) > 1], _MATRICES)
        for key in (key for key in keys if key in slots):
            where = _middle(math.prod(specs[slots[key]].shape))
            values = frame.reader.read_elements(slots[key], where.start, where.stop)
            found[key] = _sample_of(values, frame.reader.bound(slots[key]))
    return found


def comparable(old: Mapping[str, Sample], new: Mapping[str, Sample]) -> list[str]:
    return [key for key in new if key in old and len(old[key]["values"]) == len(new[key]["values"])]


def differing(
    old: Mapping[str, Sample], new: Mapping[str, Sample], *, by: float = 0.0
) -> list[str]:
    """List the tensors that differ by more than rounding, and by more than a share `by` of them."""

    def differs(first: Sample, second: Sample) -> bool:
        rounding = 0.0 if first["dtype"] == second["dtype"] else 2**-7
        size = np.abs(first["values"]).max()
        allowed = max(by, rounding) * size + first["error"] + second["error"]
        return bool(np.abs(np.subtract(first["values"], second["values"])).max() > allowed)

    return [key for key in comparable(old, new) if differs(old[key], new[key])]


def distance(first: Mapping[str, Sample], second: Mapping[str, Sample]) -> float:
    keys = comparable(first, second)
    return math.hypot(*(math.dist(first[key]["values"], second[key]["values"]) for key in keys))
