"""The adapters, and any framework's tensor as an array or a binding."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from trajstore._base import dtypes
from trajstore._base.on_disk import OnDisk
from trajstore._base.types import WEIGHT
from trajstore._formats.codec import copying
from trajstore._frameworks.binding import Adapter, Binding

# A framework's package, and its adapter's module. Keras is first: its objects are others' too.
_MODULES = {"keras": "keras.adapter", "tf_keras": "keras.adapter"}
_MODULES |= {"torch": "torch.adapter", "tensorflow": "tensorflow.adapter"}
_MODULES |= {"flax.nnx": "flax", "jax": "jax"}


@functools.cache
def _load(module: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"trajstore._frameworks.{module}").ADAPTER
    return adapter


def load_all() -> None:
    """Import now all that an append may need, but no framework.

    A signal's handler that appended in the middle of an import would find half a module.
    """
    for module in _MODULES.values():
        _load(module)
    for package in ("ml_dtypes", "cloudpickle"):
        importlib.import_module(package)


def _is_imported(package: str) -> bool:
    """Return whether a package is fully imported; a signal's handler may ask halfway through."""
    module = sys.modules.get(package)
    return bool(module) and not getattr(getattr(module, "__spec__", None), "_initializing", False)


def ask(question: str, *arguments: Any) -> Any:
    """Call the adapters' method named `question`, and return the first answer that is not None.

    Only imported frameworks are asked, since no other can have objects.
    """
    for package, module in _MODULES.items():
        if _is_imported(package):
            answer = getattr(_load(module), question)(*arguments)
            if answer is not None:
                return answer
    return None


def bind(value: Any, key: str, name: str, role: str = WEIGHT) -> Binding:
    """Return a binding that reads, and if possible writes, any array, tensor or variable."""
    binding = Binding(key, name, lambda: to_array(value), None, role)
    if not hasattr(value, "dtype") or isinstance(value, np.generic):
        return binding
    binding.identity, binding.write = id(value), getattr(value, "assign", None)
    binding.tensor = value
    if isinstance(value, OnDisk):
        binding.identity, binding.on_disk = value.identity or id(value), value
        binding.read, binding.node = (
            value.read,
            "tensor" if value.traits is None else {"torch": value.traits},
        )
        return binding
    if isinstance(value, np.ndarray):
        binding.shape, binding.value = value.shape, value
        binding.dtype = _fixed_name(value.dtype)
        binding.write = functools.partial(np.copyto, value) if value.flags.writeable else None
        return binding
    dtype = str(getattr(value.dtype, "name", value.dtype))
    binding.dtype = "bytes" if dtype == "string" else dtype
    found: Binding = ask("bind", value, binding) or binding
    if found.shape is None and not found.problem and hasattr(value, "shape"):
        found.shape = None if getattr(value.shape, "rank", 0) is None else tuple(value.shape)
    return found


@functools.lru_cache(maxsize=256)
def _fixed_name(dtype: np.dtype) -> str | None:
    """Return a dtype's name, or None for text and objects. It is cached since NumPy is slow."""
    return None if dtype.kind in "OSUT" else dtype.name


def to_array(value: Any) -> np.ndarray:
    """Return a tensor's values as a NumPy array, in memory that nothing else will change."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask; store the data and mask apart")
    if isinstance(value, bytes | str):
        return np.array(value, object)
    array = None if isinstance(value, np.ndarray) else ask("to_array", value)
    return copying.own_copy(np.asarray(value)) if array is None else array


def read(binding: Binding) -> np.ndarray | None:
    """Copy a binding's values out, in the dtype that it asks for."""
    if (dtype := binding.cast_to) is None:
        return binding.read()
    if type(binding.value) is np.ndarray:
        return dtypes.cast(binding.value, dtype)
    array: np.ndarray | None = ask("cast", binding.tensor, dtype)
    if array is None and (array := binding.read()) is not None:
        return dtypes.cast(array, dtype)
    return array


def like(old: Any, array: np.ndarray) -> Any:
    """Convert `array` to the kind of array, tensor or Python value that `old` is."""
    if isinstance(old, np.ndarray | np.generic):
        return array.copy()[()] if isinstance(old, np.generic) else array.copy()
    return array.tolist() if (made := ask("like", old, array)) is None else made
