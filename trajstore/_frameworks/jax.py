"""JAX's trees: its registered node types, its random keys, and its arrays, which cannot change."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from trajstore._base import optional
from trajstore._frameworks.binding import Adapter, Binding
from trajstore._frameworks.registry import bind, to_array

if TYPE_CHECKING:
    import jax
else:
    jax = optional.Later("jax")


def _is_array(value: Any) -> bool:
    """Return whether a value is a JAX array, or what `jax.eval_shape` gives for one."""
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def _is_key(value: Any) -> bool:
    return _is_array(value) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def _generator_of(key: Any) -> Any:
    """Return a random key's generator, asking in a trace since an abstract key does not tell."""
    found: list[Any] = []
    abstract = jax.ShapeDtypeStruct(key.shape, key.dtype)
    jax.eval_shape(lambda traced: found.append(jax.random.key_impl(traced)), abstract)
    return found[0]


class _Jax(Adapter):
    def node(self, value: Any) -> tuple[list[tuple[str, Any]], Callable[[list[Any]], Any]] | None:
        if hasattr(value, "dtype") or jax.tree_util.all_leaves([value]):
            return None
        pairs, shape = jax.tree_util.tree_flatten_with_path(value, lambda one: one is not value)
        steps = (jax.tree_util.keystr(path).strip(".[]'") for path, _ in pairs)
        return list(zip(steps, (child for _, child in pairs), strict=True)), shape.unflatten

    def cast(self, value: Any, dtype: str) -> np.ndarray | None:
        return to_array(value.astype(dtype)) if isinstance(value, jax.Array) else None

    def bind(self, value: Any, plain: Binding) -> Binding | None:
        if not _is_array(value):
            return None
        is_real = isinstance(value, jax.Array)
        if _is_key(value):
            get = jax.random.key_data
            data = get(value) if is_real else jax.eval_shape(get, value)
            generator = jax.random.key_impl(value) if is_real else _generator_of(value)
            binding = bind(data, plain.key, plain.name, plain.role)
            return replace(binding, identity=None, node={"key": str(generator)})
        return replace(plain, node="jax", read=plain.read if is_real else _no_value)

    def like(self, old: Any, array: np.ndarray) -> Any:
        if not _is_array(old):
            return None
        new: Any = array.copy()
        if _is_key(old):
            new = jax.random.wrap_key_data(new, impl=_generator_of(old))
        elif old.weak_type and not array.ndim:  # which decides the dtype of what it is mixed with
            new = array.item()
        sharding = old.sharding
        if isinstance(getattr(sharding, "mesh", None), getattr(jax.sharding, "AbstractMesh", ())):
            sharding = None if sharding.mesh.empty else sharding.spec  # of the mesh that is set
        return jax.device_put(new, sharding)


def _no_value() -> np.ndarray:
    raise ValueError("it is only a shape and a dtype")


ADAPTER = _Jax()
