"""Walking a source or a target: nested mappings and lists, down to arrays, models and the like."""

import contextlib
import copy
import numbers
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from trajstore._base import limits, text
from trajstore._base.base_models import BaseName
from trajstore._base.keys import escape, join
from trajstore._base.nesting import PACKED
from trajstore._base.types import EXTRA, STATE, WEIGHT
from trajstore._frameworks import number_lists, registry, stateful, values
from trajstore._frameworks.binding import Binding, Bundle, Place, Recognized, Stateful
from trajstore._frameworks.marks import State
from trajstore._frameworks.torch import pretrained, torch_values
from trajstore.errors import TrajstoreError, UsageError, UsageTypeError

_Make = Callable[[], Any]


class Receiver(NamedTuple):
    """A part of a target that takes a whole value."""

    key: str
    name: str
    of: Any  # a `Stateful`, a `TorchModule` or a `Plain`
    role: str


class Plain:
    """A Python value in a target, which the stored one replaces."""

    def __init__(self, value: Any) -> None:
        self.old = self.value = value

    @property
    def is_empty(self) -> bool:
        return self.old is None or (type(self.old) in (dict, list, tuple) and not self.old)


class Walk:
    """The tensors, models and stateful objects that were found under one object.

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
        *,
        is_target: bool = False,
        unwraps: bool = False,
        marked: Collection[str] = (),
        in_shards: bool = False,
        packs_state: bool = True,
    ) -> None:
        """Walk `root`. `unwraps` names a compiled or DDP module's tensors as if unwrapped.

        Without `packs_state`, optimizers and the like are not asked for theirs.
        """
        self._title, self._packs_state = title, packs_state
        self._role, self._root, self._in_shards = role, root, in_shards or is_target
        self._known = known or {}  # the models of an earlier walk
        self._with_state, self._is_target, self._unwraps = with_state, is_target, unwraps
        self._above: list[int] = []
        self._plain_names: list[str] = []
        self.marked = set(marked)  # the keys of parts that count as state
        self.bindings: list[Binding] = []
        self.bundles: list[Bundle] = []
        self.receivers: list[Receiver] = []
        self.models: dict[str, Any] = {}
        self.nnx_objects: dict[str, Any] = {}
        self.own_base: BaseName | None = None  # of the first PEFT model
        self.shape, self.result = self._visit(root, key, None, tracked=False)
        if len(set(self._plain_names)) < len(self._plain_names):
            twice = [name for name, count in Counter(self._plain_names).items() if count > 1]
            raise UsageError(f"{title}: two variables have one name: {text.listing(twice)}.")

    def _visit(self, value: Any, key: str, name: str | None, tracked: bool) -> tuple[Any, _Make]:
        """Collect what is under a value, and return its tree node and a function that remakes it.

        `name` is None at the root.
        """
        if len(self._above) > limits.NESTING:
            raise UsageError(
                f"{self._title}: {name!r:.80} nests over {limits.NESTING} levels deep."
            )
        while isinstance(value, State):
            value = value.value
            self.marked.add(key)
        if self._role == WEIGHT and key in self.marked:
            with self._as_state():
                return self._visit(value, key, name, tracked)
        if type(value) is np.ndarray and not tracked:  # which no adapter need be asked about
            return self._leaf(value, key, name)
        if tracked and (value is None or id(value) in self._above):
            return None, lambda: value
        self._above.append(id(value))
        try:
            known, whole = self._known.get(key), (self._root, self._in_shards)
            place = Place(key, name or "", tracked, self._with_state, known, *whole)
            if found := registry.ask("find", value, place):
                with self._as_state() if found.is_state else contextlib.nullcontext():
                    return self._add(found, value, key, name)
            if own := stateful.find(value):
                return self._add(Recognized(PACKED, stateful=own), value, key, name)
            return self._container(value, key, name) or self._leaf(value, key, name)
        finally:
            self._above.pop()

    @contextlib.contextmanager
    def _as_state(self) -> Iterator[None]:
        before, self._role = self._role, STATE if self._role == WEIGHT else self._role
        yield
        self._role = before

    def _add(self, found: Recognized, value: Any, key: str, name: str | None) -> tuple[Any, _Make]:
        if found.through:
            inner, put = found.through
            if found.kind == "module":
                self.nnx_objects[key] = value
            shape, make = self._visit(inner, key, name, tracked=False)
            return shape, lambda: (put(make()), value)[1]
        if found.module:
            return self._module(found.module, key, name), lambda: value
        if found.stateful and self._is_target:
            self.receivers.append(Receiver(key, name or "", found.stateful, STATE))
        elif found.stateful and self._packs_state:
            self._pack(found.stateful, key, name or "", STATE)
        if found.model:
            self.models[key] = found.model
        for one in found.below:
            if key or self._role != WEIGHT:
                role = one.role if self._role == WEIGHT else self._role
                one = replace(
                    one, key=join(key, one.key), name=join(name or "", one.name), role=role
                )
            self.bindings.append(one)
        if own := found.own:
            own = replace(own, role=STATE) if self._role == STATE else own
            self.bundles.append(own) if isinstance(own, Bundle) else self.bindings.append(own)
        for step, child in found.children:
            where = (key, name) if step is None else (join(key, escape(step)), _below(name, step))
            self._visit(child, *where, tracked=True)
        return found.kind, lambda: value

    def _module(self, module: Any, key: str, name: str | None) -> Any:
        if self._is_target:
            self.receivers.append(Receiver(key, name or "", module, self._role))
            return None
        module.require_readable(self._title)
        try:
            entries, details = module.describe(self._unwraps)
        except TypeError as error:
            raise cannot_store(self._title, name or "the model", error) from error
        if "frozen" in details and not self.own_base:
            self.own_base = pretrained.base_of(module.module)
        special = []
        for step, value in entries.items():
            where = join(key, escape(step)), _below(name, step)
            if torch_values.is_tensor(value) and torch_values.is_plain(value):
                self.bindings.append(registry.bind(value, *where, self._role))
            else:
                special.append([step, self._leaf(value, *where)[0]])
        return {"module": special, **details}

    def _pack(self, own: Stateful, key: str, name: str, role: str) -> None:
        try:
            self.bindings += stateful.pack(own, key, name, role)
        except TrajstoreError:
            raise
        except (TypeError, RuntimeError) as error:
            if not (self._in_shards or isinstance(error, TypeError)):
                raise
            raise cannot_store(self._title, name or "the source", error) from None

    def _container(self, value: Any, key: str, name: str | None) -> tuple[Any, _Make] | None:
        steps: list[tuple[Any, Any]]
        if isinstance(value, Mapping):
            kind, steps = "dict", [(_plain_key(step), child) for step, child in value.items()]
        elif isinstance(value, list | tuple):
            if name is not None and number_lists.is_numbers(value):
                return None
            kind, steps = "tuple" if isinstance(value, tuple) else "list", list(enumerate(value))
        elif value is not None and (found := registry.ask("node", value)):
            kind, steps = "dict", found[0]
        else:
            return None
        if self._is_target and name is not None and Plain(value).is_empty:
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
        return {kind: shapes, **(_details(value) if isinstance(value, Mapping) else {})}, make

    def _leaf(self, value: Any, key: str, name: str | None) -> tuple[Any, _Make]:
        if name is None:
            raise UsageTypeError(
                f"{self._title}: expected a model, or a dict of arrays, models and optimizers, "
                f"found {type(value).__name__}. Give an array a name: {{'w': array}}."
            )
        if value is not None:
            self._plain_names.append(name)
        if type(value) is not np.ndarray and not _is_array(value):
            return self._plain(value, key, name)
        binding, current = registry.bind(value, key, name, self._role), [value]
        if binding.write is None:
            binding.write = lambda array: current.__setitem__(0, registry.like(value, array))
        self.bindings.append(binding)
        return binding.node, lambda: current[-1]

    def _plain(self, value: Any, key: str, name: str) -> tuple[Any, _Make]:
        plain, node = Plain(value), None
        if self._is_target:
            self.receivers.append(Receiver(key, name, plain, self._role))
        elif value is not None:
            is_queue = self._role == STATE and isinstance(value, deque)
            if is_queue or ((node := _as_one_array(value)) is None and self._role != EXTRA):
                self._pack(Stateful(lambda: value), key, name, self._role)
                return PACKED, lambda: value
            self.bindings.append(registry.bind(value, key, name, self._role))
        return node, lambda: plain.value


def cannot_store(title: str, name: str, error: Exception) -> UsageTypeError:
    advice = ""
    if isinstance(error, values.Unsupported):
        advice = " Nothing is pickled: give it as numbers, text, arrays, lists or dicts."
    return UsageTypeError(f"{title}: cannot store {name!r}: {error}.{advice}")


def _is_array(value: Any) -> bool:
    if torch_values.is_tensor(value):
        return torch_values.is_plain(value)
    return hasattr(value, "dtype") and not isinstance(value, np.generic | type)


def _as_one_array(value: Any) -> Any:
    """Return the tree's node for a Python value that NumPy takes as an array, or else None."""
    if (pattern := number_lists.pattern_of(value)) is not None:
        return {"python": pattern} if number_lists.survives(value, pattern) else None
    if isinstance(value, bytes | str):
        return "tensor"
    has_tensors = isinstance(value, list | tuple) and not number_lists.is_numbers(value)
    if has_tensors or isinstance(value, Mapping) or torch_values.is_tensor(value):
        return None
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if np.asarray(value).dtype.kind != "O":  # such as a table, a range or an IntEnum
            return "tensor"
    return None


def _details(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if type(mapping) in values.MAPPINGS.values():
        found["class"] = type(mapping).__name__
    with contextlib.suppress(TypeError):  # then a key comes back as its text
        if not set(map(type, mapping)) <= {str, int}:
            found["keys"] = values.encode(list(mapping))
        if found.get("class") == "OrderedDict" and hasattr(mapping, "_metadata"):
            found["metadata"] = values.encode(mapping._metadata)
    return found


def _below(name: str | None, step: Any) -> str:
    return str(step) if name is None else f"{name}/{step}"


def _plain_key(step: Any) -> int | str:
    if type(step) is str:  # asking `numbers` is slow
        return step
    return int(step) if isinstance(step, numbers.Integral) else str(step)


def _with_children(old: Any, new: list[Any]) -> Any:
    if isinstance(old, dict):
        made = copy.copy(old)
        for key, child in zip(old, new, strict=True):  # a Counter's `update` would add
            made[key] = child
        return made
    if isinstance(old, Mapping):
        # Flax's State hands out its inner dicts as States, but Flax 0.10 must get dicts back.
        inner = (getattr(one, "raw_mapping", one) if type(one) is type(old) else one for one in new)
        return type(old)(dict(zip(old, inner, strict=True)))  # type: ignore[call-arg]
    if isinstance(old, list | tuple):
        return type(old)(*new) if hasattr(old, "_fields") else type(old)(new)
    return registry.ask("node", old)[1](new)
