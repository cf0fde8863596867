"""Walking a source or a target: nested mappings and lists, down to arrays, models and the like."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from trajstore._adapters import modules
from trajstore._adapters.binding import Binding, bind, escape, join
from trajstore._adapters.keras import flavor, structure
from trajstore._base import limits
from trajstore._base.records import WEIGHT
from trajstore.errors import UsageError, UsageTypeError


@dataclass
class Walk:
    """Everything under one object. `shape` is its nesting, as the format stores it."""

    title: str
    role: str = WEIGHT
    bindings: list[Binding] = field(default_factory=list)
    models: dict[str, structure.Structure] = field(default_factory=dict)
    shape: Any = None
    _known: Mapping[str, structure.Structure] = field(default_factory=dict)

    @classmethod
    def of(
        cls, title: str, root: Any, role: str = WEIGHT, key: str = "", known: Any = None
    ) -> "Walk":
        walk = cls(title, role, _known=known or {})
        walk.shape = walk._visit(root, key, "", 0)
        return walk

    def _visit(self, value: Any, key: str, name: str, depth: int) -> Any:
        if depth > limits.NESTING:
            raise UsageError(f"{self.title}: {name!r:.80} nests over {limits.NESTING} levels deep.")
        if isinstance(value, Mapping):
            steps = _distinct_steps(value)
            children = (
                [_plain_key(step), self._child(child, key, name, steps[step], step, depth)]
                for step, child in value.items()
            )
            return {"dict": list(children)}
        if isinstance(value, list | tuple) and not (depth and _is_numbers(value)):
            items = [self._child(item, key, name, str(i), i, depth) for i, item in enumerate(value)]
            return {"tuple" if isinstance(value, tuple) else "list": items}
        if value is None and depth:
            return None
        if flavor.is_layer(value):
            self.models[key] = self._structure(value, key)
            return self._adopt("model", self.models[key].bindings, key, name)
        if flavor.is_optimizer(value):
            return self._adopt("optimizer", structure.optimizer_bindings(value), key, name)
        if (found := modules.module_bindings(value)) is not None:
            return self._adopt("module", found, key, name)
        if not depth:
            raise UsageTypeError(
                f"{self.title}: expected a model, or a dict of arrays, models and optimizers, "
                f"found {type(value).__name__}. Give an array a name: {{'w': array}}."
            )
        self.bindings.append(bind(value, key, name, self.role))
        return "tensor"

    def _child(self, value: Any, key: str, name: str, step: str, shown: Any, depth: int) -> Any:
        child_name = f"{name}/{shown}" if depth else str(shown)
        return self._visit(value, join(key, step), child_name, depth + 1)

    def _structure(self, model: Any, key: str) -> structure.Structure:
        known = self._known.get(key)
        return known if known and known.still_is(model) else structure.Structure(model)

    def _adopt(self, kind: str, bindings: list[Binding], key: str, name: str) -> str:
        if key or self.role != WEIGHT:
            bindings = [
                replace(
                    one,
                    key=join(key, one.key),
                    name=join(name, one.name),
                    role=one.role if self.role == WEIGHT else self.role,
                )
                for one in bindings
            ]
        self.bindings += bindings
        return kind


def _plain_key(step: Any) -> int | str:
    return int(step) if isinstance(step, numbers.Integral) else str(step)


def _distinct_steps(mapping: Mapping[Any, Any]) -> dict[Any, str]:
    steps = {step: escape(_plain_key(step)) for step in mapping}
    if len(set(steps.values())) < len(steps):
        raise UsageError(f"two keys of one dict read the same, among {list(mapping)!r:.200}.")
    return steps


def _is_numbers(value: Any) -> bool:
    """Whether a list is an array written out, not a list of arrays."""
    for _ in range(limits.RANK):
        if not isinstance(value, list | tuple) or not value:
            break
        if all(isinstance(item, numbers.Number) for item in value):
            return True
        value = value[0]
    return False
