"""What a loop's PyTorch optimizers do that a resumed run would miss."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from trajstore._base import text
from trajstore._frameworks import values
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.torch import tensors, torch_values
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk

_WATCHES: "weakref.WeakSet[OptimizerWatch]" = weakref.WeakSet()
_ADD = "so a resumed run would start it afresh. Add it to the dict that the Recorder gets."


class OptimizerWatch:
    """Sees every optimizer that steps in this process, until it is released."""

    def __init__(self, title: str, walk: Callable[[], Walk]) -> None:
        self._title, self._walk, self._said = title, walk, set[str]()
        self._first = _weights(walk())  # FSDP may have swapped them by the time of a `log`
        self._stepped = weakref.WeakKeyDictionary[Any, Hashable]()  # with its gradient then
        self._pending = weakref.WeakKeyDictionary[Any, Any]()
        self._ours, self._others, self._settled = (weakref.WeakSet[Any]() for _ in range(3))
        self._hook = sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(
            sys.modules["torch"].compiler.disable(self._note)
        )
        _WATCHES.add(self)

    def release(self) -> None:
        self._hook.remove()
        _WATCHES.discard(self)

    def _note(self, optimizer: Any, *_: Any) -> None:
        gradient = _gradient(optimizer)
        self._stepped[optimizer] = _version(gradient)
        if gradient is not None and self._pending.pop(optimizer, None) is gradient:
            self._warn(
                "gradients from before `log` went into a step after it, and a resumed run would "
                "miss them. Take the step before `log`, or log only when no gradients are pending."
            )

    def logged(self) -> None:
        stepped, walk = dict(self._stepped), None
        self._stepped.clear()
        for optimizer, version in stepped.items():
            if optimizer not in self._settled:
                self._check(optimizer, walk := walk or self._walk())
            gradient = _gradient(optimizer) if optimizer in self._ours else None
            if gradient is not None and _version(gradient) != version and gradient.any():
                self._pending[optimizer] = gradient

    def _check(self, optimizer: Any, walk: Walk) -> None:
        name = f"the {type(optimizer).__name__} optimizer"
        parts = [one.of for one in walk.receivers if isinstance(one.of, Stateful)]
        held = self._first | _weights(walk)
        trained = [one for one in _parameters(optimizer) if one.requires_grad]
        given = {id(one) for part in parts for one in part.parameters or ()}
        is_given = any(id(one) in given for one in trained)
        is_ours = is_given or any(tensors.identity(one) in held for one in trained)
        if not (is_ours or optimizer in self._others):
            # One that lasts for only one pass, as a probe's does, leaves nothing to resume.
            self._others.add(optimizer)
            return
        self._settled.add(optimizer)
        states = [(one.as_it_is or one).get() for one in parts]
        held |= _tensors_in(states)
        outside = [one for one in trained if tensors.identity(one) not in held]
        if len(outside) == len(trained) and not is_given:
            if trained and not any(optimizer in one._ours for one in _WATCHES):
                self._warn(f"what {name} trains is not in the source, {_ADD}")
            return
        self._ours.add(optimizer)
        slots = _tensors_in(list(optimizer.state.values()))
        usual = sys.modules["torch"].optim.Optimizer.state_dict
        may_copy = is_given and type(optimizer).state_dict is not usual
        if slots and not slots & held and not may_copy:
            self._warn(f"{name} is not in the source, {_ADD}")
        elif hasattr(optimizer.step, "_wrapped_by_lr_sched") and not _has_key(states, "last_epoch"):
            self._warn(f"the learning rate's scheduler is not in the source, {_ADD}")
        if outside:
            shape = tuple(outside[0].shape)
            self._warn(f"{name} trains a tensor of shape {shape} that is not in the source, {_ADD}")

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            text.warn(f"{self._title}: {message}")


def _parameters(optimizer: Any) -> list[Any]:
    return [one for group in optimizer.param_groups for one in group["params"]]


def _gradient(optimizer: Any) -> Any:
    """One stands for all. Looking into a sharded one would need the other ranks."""
    every = (one.grad for group in optimizer.param_groups for one in reversed(group["params"]))
    found = next((one for one in every if one is not None), None)
    is_plain = found is not None and tensors.is_ordinary(found) and torch_values.is_plain(found)
    return found if is_plain else None


def _version(gradient: Any) -> Hashable:
    return None if gradient is None else (id(gradient), gradient._version)


def _weights(walk: Walk) -> set[Hashable]:
    modules = [one.of.plain for one in walk.receivers if isinstance(one.of, TorchModule)]
    found = [one for module in modules for one in module.parameters()]
    found += [one.value for one in walk.bindings if torch_values.is_tensor(one.value)]
    return set(map(tensors.identity, found))


def _tensors_in(states: list[Any]) -> set[Hashable]:
    found: list[Any] = []
    for state in states:
        with contextlib.suppress(TypeError):  # storing it says what is wrong
            values.encode(state, lambda one, _: found.append(one))
    return {tensors.identity(one) for one in found if torch_values.is_tensor(one)}


def _has_key(value: Any, key: str) -> bool:
    if isinstance(value, dict):
        return key in value or _has_key(list(value.values()), key)
    return isinstance(value, list) and any(_has_key(one, key) for one in value[:100])
