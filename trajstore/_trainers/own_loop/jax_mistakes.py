"""Mistakes in a JAX loop, after which its frames or its resumed run would be wrong."""

import sys
import weakref
from typing import Any

from trajstore._base import text
from trajstore._base.keys import below
from trajstore._frameworks import flax
from trajstore._frameworks.tree import Walk


class FirstPass:
    """Watches the loop until its first `log`."""

    def __init__(self, title: str, walk: Walk, resumes: bool) -> None:
        self._title, self._resumes = title, resumes
        self._arrays = [weakref.ref(one) for one in _jax_arrays(walk.result())]

    def check(self, walk: Walk) -> None:
        now = _jax_arrays(walk.result()) if self._arrays else []
        if now and list(map(id, now)) == [id(one()) for one in self._arrays]:
            text.warn(
                f"{self._title}: the source has the same JAX arrays as before training, so this "
                "frame repeats the last. Pass the new tree: `log(metrics, source=tree)`."
            )
        if self._resumes and _lacks_an_optimizer(walk):
            text.warn(
                f"{self._title}: the source has no optimizer, so a resumed run would start it "
                "afresh. Add it to the dict that the Recorder gets."
            )


def _lacks_an_optimizer(walk: Walk) -> bool:
    """Any array beside the NNX objects may be an optax state."""
    found = walk.nnx_objects
    if not found or any(map(flax.has_optimizer, found.values())):
        return False
    return all(any(below(one.key, key) for key in found) for one in walk.bindings)


def _jax_arrays(tree: Any) -> list[Any]:
    """Return a source's arrays, if it has nothing that could change in place."""
    if not hasattr(jax := sys.modules.get("jax"), "tree_util"):
        return []
    assert jax
    leaves = [one for one in jax.tree_util.tree_leaves(tree) if not isinstance(one, int | float)]
    return leaves if all(isinstance(one, jax.Array) for one in leaves) else []
