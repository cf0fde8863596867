"""JAX's trees: its registered node types, its random keys, and its arrays, which cannot change."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from trajstore._adapters.binding import is_a


def node(value: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]] | None:
    """A registered node's children, and how to make one with others. None for anything else."""
    jax = sys.modules.get("jax")
    if jax is None or hasattr(value, "dtype") or jax.tree_util.all_leaves([value]):
        return None
    pairs, shape = jax.tree_util.tree_flatten_with_path(value, lambda one: one is not value)
    steps = (jax.tree_util.keystr(path).strip(".[]'") for path, _ in pairs)
    return list(zip(steps, (child for _, child in pairs), strict=True)), shape.unflatten


def is_key(value: Any) -> bool:
    jax = sys.modules.get("jax")
    return is_a(value, "jax", "Array") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)  # type: ignore[union-attr]


def plain(value: Any) -> Any:
    return sys.modules["jax"].random.key_data(value) if is_key(value) else value


def like(old: Any, array: np.ndarray) -> Any:
    """`array` as the kind of thing that `old` is, on its devices."""
    if is_a(old, "jax", "Array"):
        jax = sys.modules["jax"]
        if is_key(old):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return jax.device_put(array.copy(), old.sharding)
    if is_a(old, "tensorflow", "Tensor"):
        return sys.modules["tensorflow"].constant(array, old.dtype)
    if isinstance(old, np.ndarray | np.generic):
        return array.copy()[()] if isinstance(old, np.generic) else array.copy()
    return array.tolist()
