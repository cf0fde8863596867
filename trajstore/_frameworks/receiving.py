"""The parts of a target that take a whole value: modules, stateful objects and Python's values."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Protocol

import numpy as np

from trajstore._base import nesting
from trajstore._base.keys import join, unescape, without_wrappers
from trajstore._frameworks import values
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.leftovers import Leftovers, Patches, RestoreOptions
from trajstore._frameworks.places import Places
from trajstore._frameworks.torch import tensors
from trajstore._frameworks.torch.distributed import own_pieces
from trajstore._frameworks.torch.loading import Entry, ModuleLoad
from trajstore._frameworks.tree import Plain, Receiver
from trajstore._frameworks.trees import ARRAYS, CONTAINERS, Absent, Builder


class Load(Protocol):
    name: str
    leftovers: Leftovers
    uncertain: Leftovers  # what may be the cause if it fails
    may_fail: bool  # then it can be undone

    def run(self) -> None: ...

    def undo(self) -> None: ...

    def patches(self) -> Patches:
        """Return the tensors that `run` leaves as they are, to be patched afterwards."""

    def settle(self) -> None:
        """Finish, once no other load can fail. After this there is no undoing."""


class Receiving:
    """Makes a `Load` for each receiver, with all its values read and decoded."""

    def __init__(
        self, stored: Builder, places: Places, options: RestoreOptions, submodule: str
    ) -> None:
        self._stored, self._places, self._options = stored, places, options
        self._submodule = submodule
        self.used: set[int] = set()
        self.unneeded: set[int] = set()  # the target has their values; tied ones count once

    def load_for(self, receiver: Receiver) -> Load:
        key, origin = receiver.key, self._places.origin(receiver.key)
        if not isinstance(receiver.of, Stateful | Plain):
            return self._module(receiver, origin)
        if origin is not None and isinstance(receiver.of, Stateful):
            receiver = receiver._replace(of=self._as_stored(receiver.of, origin))
        load = _ValueLoad(receiver)
        is_optional = isinstance(receiver.of, Plain) and receiver.of.is_empty
        if origin is not None and self._suits(receiver.of, origin):
            slots = self._places.slots_under(key)
            if isinstance(receiver.of, Stateful):
                own_pieces.of_stateful(self._stored, slots, origin, receiver.of)
            self._take(slots)
            with contextlib.suppress(Absent):
                load.give(*self._value(receiver.of, origin))
                return load
        if not is_optional:
            load.leftovers.missing.append(receiver.name or "its state")
        return load

    def _as_stored(self, target: Stateful, origin: str) -> Stateful:
        if not (target.as_it_is and self._stored.is_packed(origin)):
            return target
        own = target.as_it_is.about()["shapes"]
        return (
            target.as_it_is if self._stored.settings(origin).get("shapes", own) == own else target
        )

    def _take(self, slots: list[int]) -> None:
        self.used.update(slots)
        self._stored.read(slots)

    def _suits(self, target: Stateful | Plain, origin: str) -> bool:
        node = self._stored.node(origin)
        if isinstance(target, Stateful):
            return self._stored.is_packed(origin) or nesting.kind_of(node) in CONTAINERS
        # None may hold the place of arrays that are not wanted, as in a partitioned JAX tree.
        kinds = {nesting.kind_of(one) for _, one in nesting.nodes(node)} - {None, *CONTAINERS}
        is_plain = kinds <= {"python", nesting.PACKED}
        return is_plain or (not target.is_empty and kinds <= {"python", *ARRAYS, nesting.PACKED})

    def _value(self, target: Stateful | Plain, origin: str) -> tuple[Any, Mapping[str, Any]]:
        stored = self._stored
        if isinstance(target, Stateful):
            return stored.value(origin), stored.settings(origin) if stored.is_packed(origin) else {}
        if self._options.resumes and nesting.kind_of(stored.node(origin)) in ("torch", "jax"):
            return stored.value(origin), {}
        is_numpy = isinstance(target.old, np.number | np.bool_)
        if nesting.kind_of(stored.node(origin)) in ARRAYS or (is_numpy and origin in stored.slots):
            return _like(target.old, stored.stored(origin)), {}
        return stored.value(origin), {}

    def _module(self, receiver: Receiver, origin: str | None) -> Load:
        title, versions = self._stored.frame.title, self._versions(origin)
        entries = self._entries(receiver.key)
        load = ModuleLoad(title, receiver.of, receiver.name, entries, versions, self._options)
        unchanged = (one.spec for one in load.unchanged.values() if one.spec)
        self.unneeded.update(self._stored.owner(self._stored.slots[one.key]) for one in unchanged)
        return load

    def _entries(self, above: str) -> dict[str, Entry]:
        stored, places, entries = self._stored, self._places, {}
        for step in places.steps_under(above):
            key = join(above, step)
            old, slots = places.origin(key) or "", places.slots_under(key)
            self.used.update(slots)
            names = [stored.specs[slot].name for slot in slots] or [unescape(step)]
            if old in stored.slots and nesting.kind_of(stored.node(old)) in ARRAYS:
                slot, array = stored.slots[old], partial(stored.stored, old)
                is_numpy = stored.nodes.get(old) == "tensor"
                value = partial(stored.array, old, "numpy" if is_numpy else "torch")
                rest = partial(self._digest, slot), partial(own_pieces.take, stored, slot)
                digest = partial(self._stored_digest, slot)
                given = partial(stored.frame.reader.given_digest, slot)
                entries[unescape(step)] = Entry(
                    names, value, stored.specs[slot], array, *rest, digest, given, slot=slot
                )
            else:
                model = (
                    self._entries(key) if "safetensors" in stored.file_kinds().values() else None
                )
                entries[unescape(step)] = Entry(names, partial(stored.value, old), model=model)
        return entries

    def _stored_digest(self, slot: int) -> int | None:
        return self._stored.frame.reader.unread(slot).digest

    def _digest(self, slot: int) -> int:
        """Return a number that is equal for tensors with equal values.

        In a sharded frame a tied tensor gives its owner's slot, which spares reading it.
        """
        specs, reader = self._stored.specs, self._stored.frame.reader
        owner = slot if (tied := specs[slot].alias_of) is None else tied
        is_tied = reader.is_sharded and any(one.alias_of == owner for one in specs)
        return owner if is_tied else reader.digest(slot)

    def _versions(self, origin: str | None) -> dict[str, Any] | None:
        """Return the stored state_dict's `_metadata`, by which a module upgrades an old one."""
        node = self._stored.nodes.get(origin or "")
        if origin is None or not isinstance(node, dict) or "metadata" not in node:
            return None
        if self._options.rename:  # its paths are no longer the target's
            return {}
        start = f"{self._submodule}." if self._submodule else ""
        return {
            without_wrappers(f"{path}."[len(start) : -1]): one
            for path, one in values.decode(node["metadata"]).items()
            if f"{path}.".startswith(start)
        }


def _like(old: Any, array: np.ndarray) -> Any:
    """Convert a stored array to the kind of Python value that `old` is."""
    if isinstance(old, np.generic):
        return array.copy()[()]
    return _with_tuples(old, array.tolist())


def _with_tuples(old: Any, new: Any) -> Any:
    if not (isinstance(old, list | tuple) and old and isinstance(new, list)):
        return new
    items = [_with_tuples(old[0], one) for one in new] if isinstance(old[0], list | tuple) else new
    return tuple(items) if isinstance(old, tuple) else items


class _ValueLoad:
    def __init__(self, receiver: Receiver) -> None:
        self.name, self._target = receiver.name, receiver.of
        self.leftovers, self.uncertain = Leftovers(), Leftovers()
        self.may_fail = isinstance(self._target, Stateful)
        self._new: list[Any] = []
        self._old: list[Any] = []
        self._settle: Callable[[], None] | None = None
        if isinstance(self._target, Plain):
            self._target.value = self._target.old

    def give(self, value: Any, about: Mapping[str, Any]) -> None:
        if self.may_fail and (misfit := self._target.misfit(about, value)):
            self.leftovers.mismatched[self.name or "its state"] = misfit
        else:
            self._new = [value]

    def run(self) -> None:
        for value in self._new:
            if isinstance(self._target, Plain):
                self._target.value = tensors.on_devices_of(self._target.old, value)
                continue
            self._old = [old := self._target.get()]
            if self._target.parameters is None:  # an optimizer replaces its state, and places it
                with contextlib.suppress(Exception):
                    self._old = [copy.deepcopy(old)]
                value = tensors.on_devices_of(old, value)
            self._settle = self._target.hold and self._target.hold()
            self._target.put(value)

    def patches(self) -> Patches:
        return Patches([], None)

    def settle(self) -> None:
        if self._settle:
            self._settle()

    def undo(self) -> None:
        for value in self._old:
            with contextlib.suppress(Exception):
                self._target.put(value)
                self.settle()
