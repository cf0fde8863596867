"""JAX's trees: its registered node types, its random keys, and its arrays, which cannot change."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._adapters.binding import Adapter, Binding
from trajstore._adapters.registry import bind
from trajstore._base import optional

if TYPE_CHECKING:
    import jax
else:
    jax = optional.Later("jax")


def _is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


class _Jax(Adapter):
    def node(self, value: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]] | None:
        if hasattr(value, "dtype") or jax.tree_util.all_leaves([value]):
            return None
        pairs, shape = jax.tree_util.tree_flatten_with_path(value, lambda one: one is not value)
        steps = (jax.tree_util.keystr(path).strip(".[]'") for path, _ in pairs)
        return list(zip(steps, (child for _, child in pairs), strict=True)), shape.unflatten

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not _is_key(value):
            return None
        binding = bind(jax.random.key_data(value), plain.key, plain.name, plain.role)
        binding.identity = None
        return binding

    def like(self, old: Any, array: np.ndarray) -> Any:
        if _is_key(old):
            return jax.random.wrap_key_data(array, impl=jax.random.key_impl(old))
        return jax.device_put(array.copy(), old.sharding) if isinstance(old, jax.Array) else None


ADAPTER = _Jax()
