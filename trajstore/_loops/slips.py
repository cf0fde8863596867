"""Mistakes in a loop of one's own, after which its frames or its resumed run would be wrong."""

import sys
import weakref
from typing import Any

from trajstore._adapters.binding import Stateful
from trajstore._adapters.torch.modules import TorchModule
from trajstore._adapters.tree import Walk
from trajstore._base import text


class FirstPass:
    """Watches the loop until its first `log`."""

    def __init__(self, title: str, walk: Walk, resumes: bool) -> None:
        self._title = title
        modules = [one.of.plain for one in walk.receivers if isinstance(one.of, TorchModule)]
        self._arrays = [weakref.ref(one) for one in _jax_arrays(walk.result())]
        self._stepped: dict[int, Any] = {}
        self._own = {id(one) for module in modules for one in module.parameters()}
        self._hook = None
        if modules and resumes:
            hooks = sys.modules["torch.optim.optimizer"]
            self._hook = hooks.register_optimizer_step_post_hook(self._note)

    def _note(self, optimizer: Any, *_: Any) -> None:
        self._stepped[id(optimizer)] = optimizer

    def release(self) -> None:
        if self._hook:
            self._hook.remove()

    def check(self, walk: Walk) -> None:
        self.release()
        now = _jax_arrays(walk.result()) if self._arrays else []
        if now and list(map(id, now)) == [id(one()) for one in self._arrays]:
            text.warn(
                f"{self._title}: the source has the same JAX arrays as before training, so this "
                "frame repeats the last. Pass the new tree: `log(metrics, source=tree)`."
            )
        parts = [one.of for one in walk.receivers if isinstance(one.of, Stateful)]
        covered = {id(one) for part in parts for one in part.parameters or ()}
        for optimizer in self._stepped.values():
            trained = {id(one) for group in optimizer.param_groups for one in group["params"]}
            if not trained & self._own:
                continue
            if not trained & covered and any(optimizer.state.values()):
                self._lacks(f"the {type(optimizer).__name__} optimizer")
            elif hasattr(optimizer.step, "_wrapped_by_lr_sched") and not any(map(_counts, parts)):
                self._lacks("the learning rate's scheduler")

    def _lacks(self, what: str) -> None:
        text.warn(
            f"{self._title}: {what} is not in the source, so a resumed run would start it afresh. "
            "Add it to the dict that the Recorder gets."
        )


def _counts(part: Stateful) -> bool:
    """Whether it is a scheduler, or holds one."""
    return part.parameters is None and _has_key(part.get(), "last_epoch")


def _has_key(value: Any, key: str) -> bool:
    if isinstance(value, dict):
        return key in value or _has_key(list(value.values()), key)
    return isinstance(value, list) and any(_has_key(one, key) for one in value[:100])


def _jax_arrays(tree: Any) -> list[Any]:
    """Its arrays, if it has nothing that could change in place."""
    if not hasattr(jax := sys.modules.get("jax"), "tree_util"):
        return []
    assert jax
    leaves = [one for one in jax.tree_util.tree_leaves(tree) if not isinstance(one, int | float)]
    return leaves if all(isinstance(one, jax.Array) for one in leaves) else []
