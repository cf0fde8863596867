"""Walking a source or a target: nested mappings and lists, down to arrays, models and the like."""

import copy
import numbers
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from trajstore._adapters import registry
from trajstore._adapters.binding import Binding, Bundle, Found, Place, escape, join
from trajstore._base import limits, text
from trajstore._base.types import WEIGHT
from trajstore.errors import UsageError, UsageTypeError

_Make = Callable[[], Any]


class Walk:
    """Everything under one object.

    `shape` is its nesting, as the format stores it. `result()` is the object itself, or a copy
    with new leaves if it had any that cannot be changed in place.
    """

    def __init__(
        self,
        title: str,
        root: Any,
        role: str = WEIGHT,
        key: str = "",
        with_state: bool = False,
        known: Mapping[str, Any] | None = None,
    ) -> None:
        self._title = title
        self._role = role
        self._known = known or {}  # the models of an earlier walk
        self._with_state = with_state
        self._above: list[int] = []
        self._plain_names: list[str] = []
        self.bindings: list[Binding] = []
        self.bundles: list[Bundle] = []
        self.models: dict[str, Any] = {}
        self.shape, self.result = self._visit(root, key, None, tracked=False)
        if len(set(self._plain_names)) < len(self._plain_names):
            twice = [name for name, count in Counter(self._plain_names).items() if count > 1]
            raise UsageError(f"{title}: two variables have one name: {text.listing(twice)}.")

    def _visit(self, value: Any, key: str, name: str | None, tracked: bool) -> tuple[Any, _Make]:
        """`name` is None at the root."""
        if len(self._above) > limits.NESTING:
            raise UsageError(
                f"{self._title}: {name!r:.80} nests over {limits.NESTING} levels deep."
            )
        if type(value) is np.ndarray and not tracked:  # which no adapter need be asked about
            return self._leaf(value, key, name)
        if (value is None and name is not None) or (tracked and id(value) in self._above):
            return None, lambda: value
        self._above.append(id(value))
        try:
            place = Place(key, name or "", tracked, self._with_state, self._known.get(key))
            if found := registry.ask("find", value, place):
                return self._add(found, key, name), lambda: value
            return self._container(value, key, name) or self._leaf(value, key, name)
        finally:
            self._above.pop()

    def _add(self, found: Found, key: str, name: str | None) -> str:
        if found.model:
            self.models[key] = found.model
        for one in found.below:
            if key or self._role != WEIGHT:
                role = one.role if self._role == WEIGHT else self._role
                one = replace(
                    one, key=join(key, one.key), name=join(name or "", one.name), role=role
                )
            self.bindings.append(one)
        if isinstance(found.own, Bundle):
            self.bundles.append(found.own)
        elif found.own:
            self.bindings.append(found.own)
        for step, child in found.children:
            where = (key, name) if step is None else (join(key, escape(step)), _below(name, step))
            self._visit(child, *where, tracked=True)
        return found.kind

    def _container(self, value: Any, key: str, name: str | None) -> tuple[Any, _Make] | None:
        steps: list[tuple[Any, Any]]
        if isinstance(value, Mapping):
            kind, steps = "dict", [(_plain_key(step), child) for step, child in value.items()]
        elif isinstance(value, list | tuple):
            if name is not None and _is_numbers(value):
                return None
            kind, steps = "tuple" if isinstance(value, tuple) else "list", list(enumerate(value))
        elif found := registry.ask("node", value):
            kind, steps = "dict", found[0]
        else:
            return None
        if len({str(step) for step, _ in steps}) < len(steps):
            raise UsageError(f"{self._title}: two keys read the same, in {name or 'the source'!r}.")
        visited = [
            self._visit(child, join(key, escape(step)), _below(name, step), tracked=False)
            for step, child in steps
        ]

        def make() -> Any:
            new = [one() for _, one in visited]
            if all(one is child for one, (_, child) in zip(new, steps, strict=True)):
                return value
            return _with_children(value, new)

        shapes = [shape for shape, _ in visited]
        if kind == "dict":
            shapes = [[step, shape] for (step, _), shape in zip(steps, shapes, strict=True)]
        return {kind: shapes}, make

    def _leaf(self, value: Any, key: str, name: str | None) -> tuple[Any, _Make]:
        if name is None:
            raise UsageTypeError(
                f"{self._title}: expected a model, or a dict of arrays, models and optimizers, "
                f"found {type(value).__name__}. Give an array a name: {{'w': array}}."
            )
        binding, current = registry.bind(value, key, name, self._role), [value]
        if binding.write is None:
            binding.write = lambda array: current.__setitem__(0, registry.like(value, array))
        self.bindings.append(binding)
        self._plain_names.append(name)
        return "tensor", lambda: current[-1]


def _below(name: str | None, step: Any) -> str:
    return str(step) if name is None else f"{name}/{step}"


def _plain_key(step: Any) -> int | str:
    if type(step) is str:  # asking `numbers` is slow
        return step
    return int(step) if isinstance(step, numbers.Integral) else str(step)


def _with_children(old: Any, new: list[Any]) -> Any:
    if isinstance(old, dict):
        made = copy.copy(old)
        made.update(zip(old, new, strict=True))
        return made
    if isinstance(old, Mapping):
        return type(old)(dict(zip(old, new, strict=True)))  # type: ignore[call-arg]
    if isinstance(old, list | tuple):
        return type(old)(*new) if hasattr(old, "_fields") else type(old)(new)
    return registry.ask("node", old)[1](new)


def _is_numbers(value: Any) -> bool:
    """Whether a list is an array written out, not a list of arrays."""
    for _ in range(limits.RANK):
        if not isinstance(value, list | tuple) or not value or hasattr(value, "_fields"):
            break
        if all(isinstance(item, numbers.Number) for item in value):
            return True
        value = value[0]
    return False
