"""One tensor of a live object, with the means to read it and to write it."""

import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.types import WEIGHT


@dataclass
class Binding:
    key: str
    name: str
    read: Callable[[], np.ndarray | None]  # a copy; None where there is nothing to store yet
    write: Callable[[np.ndarray], object] | None  # None where the value cannot be changed
    role: str = WEIGHT
    identity: Hashable = None  # equal for tied tensors
    shape: tuple[int | None, ...] | None = None  # what `write` accepts; None for anything
    dtype: str | None = None
    problem: str | None = None  # why it can be neither read nor written


@dataclass
class Bundle:
    """Tensors that an object gives and takes only together; which they are depends on its state."""

    key: str
    name: str
    role: str
    read: Callable[[], dict[str, np.ndarray]]
    write: Callable[[Mapping[str, np.ndarray]], object]
    misfit: Callable[[Mapping[str, np.ndarray]], str | None] = lambda found: None

    def bindings(self) -> list[Binding]:
        return [
            Binding(
                join(self.key, step),
                join(self.name, step),
                partial(np.asarray, array),
                None,
                self.role,
            )
            for step, array in self.read().items()
        ]


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that nobody has imported."""
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(value, kind)


def join(prefix: str, name: str) -> str:
    return f"{prefix}/{name}" if prefix else name


def escape(name: object) -> str:
    """One step of a key, in which a slash is not a separator."""
    return str(name).replace("%", "%25").replace("/", "%2F") or "%"


def bind(value: Any, key: str, name: str, role: str = WEIGHT) -> Binding:
    """A binding for any array, tensor or variable."""
    binding = Binding(key, name, lambda: to_array(value), None, role)
    if not hasattr(value, "dtype") or isinstance(value, np.generic):
        return binding
    binding.identity = id(value)
    if _has_no_value(value):
        binding.problem, binding.write = "the variable has no value yet", lambda array: None
        return binding
    if hasattr(value, "assign"):
        binding.write = value.assign
    elif is_a(value, "torch", "Tensor"):
        binding.write = lambda array: _copy_to_torch(value, array)
        if value.numel():  # a state_dict has two tensor objects for one tied weight
            layout = (value.shape, value.stride(), value.dtype)
            binding.identity = (value.device, value.data_ptr(), *layout)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        binding.write = lambda array: np.copyto(value, array)
    if hasattr(value, "shape"):
        known = getattr(value.shape, "rank", 0) is not None
        binding.shape = tuple(value.shape) if known else None
        binding.dtype = _dtype_name(value)
    return binding


def _has_no_value(value: Any) -> bool:
    if is_a(value, "keras", "Variable"):
        return value._value is None
    if is_a(value, "torch", "Tensor"):
        return bool(sys.modules["torch"].nn.parameter.is_lazy(value) or value.is_meta)
    return type(value).__name__ == "UninitializedVariable" and not value.is_initialized()


def _dtype_name(value: Any) -> str | None:
    if isinstance(value, np.ndarray):
        return None if value.dtype.kind in "OSUT" else value.dtype.name
    name = str(getattr(value.dtype, "name", value.dtype)).removeprefix("torch.")
    return "bytes" if name == "string" else name


def to_array(value: Any) -> np.ndarray:
    """The values on the host, in memory that nothing else will change."""
    if isinstance(value, np.ndarray):
        if isinstance(value, np.ma.MaskedArray):
            raise TypeError("a masked array would lose its mask; store the data and mask apart")
        return dtypes.own_copy(value)
    if is_a(value, "keras", "Variable"):
        value = value.value
    if is_a(value, "torch", "Tensor"):
        return _from_torch(value)
    if is_a(value, "tensorflow", "Variable"):
        # Under Keras 2's mixed precision a variable may read as rounded; its dtype is the true one.
        plain = type(value).__name__ == "ResourceVariable"
        convert = sys.modules["tensorflow"].convert_to_tensor
        value = value.value() if plain else convert(value, dtype=value.dtype)
        if plain and value.shape.rank and value.dtype.name != "string":
            # No copy is needed: while this tensor lives, TensorFlow updates a copy of its own.
            array = value._numpy()
            array.flags.writeable = False
            return array
    if is_a(value, "tensorflow", "Tensor"):
        array = value.numpy()  # a copy already
        return np.asarray(array, object if isinstance(array, bytes) else None)
    if isinstance(value, bytes | str):
        return np.array(value, object)
    return dtypes.own_copy(np.asarray(value))


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=True).contiguous()
    name = str(tensor.dtype).removeprefix("torch.")
    raw = tensor.reshape(-1).view(sys.modules["torch"].uint8).numpy()
    return dtypes.from_bytes(raw, name, tuple(tensor.shape))


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    dtype = getattr(torch, array.dtype.name)
    if not array.size:
        return torch.empty(array.shape, dtype=dtype)
    return (
        torch.from_numpy(array.reshape(-1).view(np.uint8).copy()).view(dtype).reshape(array.shape)
    )


def _copy_to_torch(tensor: Any, array: np.ndarray) -> None:
    with sys.modules["torch"].no_grad():
        tensor.copy_(to_torch(array))
