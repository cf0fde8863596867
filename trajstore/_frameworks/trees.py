"""Putting a frame's tensors together again as the value that was appended."""

import collections
import contextlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from trajstore._base import dtypes, nesting, optional, text
from trajstore._base.cached import cached
from trajstore._base.keys import below, escape, join, unescape
from trajstore._base.nesting import CHECKPOINT, OPTIMIZER, PACKED, SETTINGS, kind_of
from trajstore._base.types import ASSET, STATE, WEIGHT
from trajstore._frameworks import number_lists, values
from trajstore._frameworks.torch import torch_values
from trajstore._history.stored import StoredFrame
from trajstore.errors import DamageError, TrajstoreError, UsageError

FRAMEWORKS = ("numpy", "torch", "jax")
AS_APPENDED = "as appended"  # in place of a framework
UNREAD = "unread"  # likewise: like "numpy", but a model's tensors are read only as they are needed
CONTAINERS = ("dict", "list", "tuple")
ARRAYS = ("tensor", "torch", "jax", "key")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RuntimeError, StopIteration)


class Absent(Exception):
    """The frame was stored without this part, such as its training state."""


def tree(frame: StoredFrame, framework: str) -> Any:
    if framework not in FRAMEWORKS:
        raise UsageError(
            f"{frame.title}: `framework` is one of {text.listing(FRAMEWORKS)}, found {framework!r}."
        )
    optional.load(framework, f"{frame.title}: tree({framework!r})")
    builder = Builder(frame, framework)
    builder.read(slot for key, slot in builder.slots.items() if not nesting.is_reserved(key))
    if (whole := builder.original()) is not None:
        return whole
    try:
        return builder.value("")
    except Absent:
        return {}


class Builder:
    """Rebuilds a frame's nested values. Each has memory of its own, except for tied tensors."""

    def __init__(self, frame: StoredFrame, framework: str = AS_APPENDED) -> None:
        self.frame, self._framework, self.specs = frame, framework, frame.schema.tensors
        self._arrays: dict[int, np.ndarray] = {}
        self._made: dict[tuple[int, str], Any] = {}
        # By slot, what to give in place of a whole tensor, such as this rank's share of it.
        self.stand_ins: dict[int, Any] = {}
        # Given a slot that has none, and how it was sharded: a stand-in, or None.
        self.sharder: Callable[[int, Any], Any] = lambda slot, shards: None

    @cached
    def slots(self) -> dict[str, int]:
        by_role = [
            (spec.key, slot)
            for role in (WEIGHT, ASSET, STATE)
            for slot, spec in enumerate(self.specs)
            if spec.role == role
        ]
        firsts = dict(reversed(by_role))
        return dict(sorted(firsts.items(), key=lambda pair: pair[1]))

    @cached
    def _is_large(self) -> bool:
        return self.frame.is_large

    @cached
    def nodes(self) -> dict[str, Any]:
        return dict(nesting.nodes(self.frame.schema.tree))

    def node(self, key: str) -> Any:
        if nesting.is_reserved(key) and join(key, SETTINGS) in self.slots:
            return PACKED
        return self.nodes.get(key, "tensor")

    @cached
    def _files(self) -> dict[str, Any]:
        """The files of the checkpoint that the frame was imported from, by path, undecoded."""
        with self._parsing(CHECKPOINT):
            has_any = self.is_packed(CHECKPOINT)
            return dict(self.settings(CHECKPOINT)["value"]["dict"]) if has_any else {}

    def file_kinds(self) -> dict[str, str]:
        with self._parsing(CHECKPOINT):
            return {name: dict(node["dict"])["kind"] for name, node in self._files.items()}

    def has_file(self, name: str) -> bool:
        """Return whether the frame has the contents of one of its checkpoint's files.

        Training state may have been left out, or be in a state file.
        """
        with self._parsing(CHECKPOINT):
            fields = dict(self._files[name]["dict"])
            if (key := fields.get("value", {}).get("part")) and nesting.is_reserved(key):
                return self.is_packed(key)
            return "value" in fields or nesting.file_key(name, 0) in self.slots

    def file(self, name: str) -> dict[str, Any]:
        with self._parsing(CHECKPOINT):
            return dict(_TreeDecoder(self, CHECKPOINT, self._framework).decode(self._files[name]))

    def root_in_its_file(self) -> Any:
        """Return the key that an imported frame's weights had in its file, such as "model"."""
        with self._parsing(CHECKPOINT):
            name = self.settings(CHECKPOINT).get("main") if self._files else None
            whole = dict(self._files[name]["dict"])["value"] if name else None
            pairs = whole.get("dict", ()) if isinstance(whole, dict) else ()
            return next((key for key, node in pairs if node == {"part": ""}), None)

    def original(self) -> Any:
        """Return all that an imported PyTorch checkpoint held, or None unless it was one value."""
        if not self._files or not (name := self.settings(CHECKPOINT).get("main")):
            return None
        return self.file(name)["value"]

    def read(self, slots: Iterable[int]) -> None:
        """Read these slots ahead in one call, which lets threads share the work."""
        if self._framework == UNREAD:
            return
        skipped = set(map(self.owner, self.stand_ins))
        self._read([slot for slot in slots if self.owner(slot) not in skipped])

    def owner(self, slot: int) -> int:
        """Return the slot that holds a tied tensor's values, or else the slot itself."""
        return slot if (tied := self.specs[slot].alias_of) is None else tied

    def _read(self, slots: list[int]) -> None:
        new = [slot for slot in dict.fromkeys(slots) if slot not in self._arrays]
        self._arrays.update(zip(new, self.frame.reader.read(new), strict=True))

    def stored(self, key: str) -> np.ndarray:
        """Return the array at a key, which is read-only and may be the reader's own."""
        if (slot := self.slots.get(key)) is None:
            raise Absent(key)
        if slot not in self._arrays:
            self._read([slot])
        return self._arrays[slot]

    def array(
        self, key: str, of: str | None = None, traits: Mapping[str, Any] | None = None
    ) -> Any:
        """Return the tensor at a key, converted for the builder's framework.

        `of` is the framework that it came from, or None if that is not known.
        """
        if self.slots.get(key) in self.stand_ins:
            return self.stand_ins[self.slots[key]]
        shards = traits.get("shards") if traits and key in self.slots else None
        if shards and (piece := self.sharder(self.slots[key], shards)) is not None:
            return piece
        if self._framework == UNREAD and of != "numpy" and key in self.slots:
            owner = self.owner(self.slots[key])
            return self._made.setdefault((owner, UNREAD), self.frame.reader.unread(owner))
        array, slot = self.stored(key), self.slots[key]
        into = (of or "numpy") if self._framework == AS_APPENDED else self._framework
        into = "numpy" if of == "numpy" else into
        if (known := (self.owner(slot), f"{into} {traits}")) not in self._made:
            self._made[known] = _convert(array, into, traits or {})
        if self._is_large:  # or it would be in memory twice
            del self._arrays[slot]
        return self._made[known]

    def value(self, key: str) -> Any:
        with self._parsing(key):
            return self._value(key, self.node(key))

    def settings(self, key: str) -> dict[str, Any]:
        with self._parsing(key):
            return dict(json.loads(self.stored(join(key, SETTINGS)).item()))

    def decode(self, node: Any) -> Any:
        """Decode a value that is stored in the tree itself."""
        with self._parsing(""):
            return _TreeDecoder(self, "", self._framework).decode(node)

    def is_packed(self, key: str) -> bool:
        return self.node(key) in (PACKED, OPTIMIZER) and join(key, SETTINGS) in self.slots

    @contextlib.contextmanager
    def _parsing(self, key: str) -> Iterator[None]:
        try:
            yield
        except TrajstoreError:
            raise
        except _MALFORMED as error:
            raise DamageError(
                f"{self.frame.title}: cannot put {key or 'its tree'!r} together "
                f"({text.first_line(error)}). Its tensors can still be read by name."
            ) from error

    def _value(self, key: str, node: Any) -> Any:
        kind = kind_of(node)
        if node is None and key:
            return None
        if kind in CONTAINERS:
            return self._container(key, node)
        if kind == "python":
            return number_lists.rebuild(self.stored(key), node[kind])
        if kind == "tensor":
            return self.array(key, "numpy" if self._has_framework else None)
        if kind == "torch":
            return self.array(key, kind, node[kind])
        if kind in ARRAYS:
            return self.array(key, "jax", node if kind == "key" else None)
        if self.is_packed(key):
            return self._packed(key)
        return self._module(key, node) if isinstance(node, dict) else self._by_name(key)

    @cached
    def _has_framework(self) -> bool:
        """Whether the tree has a framework's tensors, so its NumPy arrays were meant as NumPy."""
        own = (one for one in self.nodes.values() if isinstance(one, dict) or one == "jax")
        return any(kind_of(one) in (*ARRAYS, "module") for one in own)

    def _container(self, key: str, node: Any) -> Any:
        steps, found = nesting.children(node), {}
        for at, (step, child) in enumerate(steps):
            with contextlib.suppress(Absent):
                found[at] = self._value(join(key, escape(step)), child)
        if len(found) < len(steps) and all(_is_empty(one) for one in found.values()):
            raise Absent(key)
        if "dict" not in node:
            return (list if "list" in node else tuple)(map(found.get, range(len(steps))))
        keys = values.decode(node["keys"]) if "keys" in node else [step for step, _ in steps]
        made = values.MAPPINGS.get(node.get("class"), dict)({keys[at]: found[at] for at in found})
        return self._with_versions(made, node)

    def _with_versions(self, made: Any, node: Any) -> Any:
        if "metadata" in node:
            made._metadata = values.decode(node["metadata"])
        return made

    def _module(self, key: str, node: Any) -> Any:
        special = dict(nesting.children(node))
        steps = (rest.partition("/")[0] for _, rest in self._under(key))
        made = collections.OrderedDict()
        for name in dict.fromkeys([*map(unescape, steps), *special]):
            at = join(key, escape(name))
            with contextlib.suppress(Absent):
                is_plain = name not in special
                made[name] = self.array(at, "torch") if is_plain else self._value(at, special[name])
        if not made and not node.get("empty"):
            raise Absent(key)
        return self._with_versions(made, node)

    def _under(self, key: str) -> list[tuple[int, str]]:
        """List the slot and relative key of each weight below `key`, or if none, of its state."""
        found = [
            (slot, rest)
            for own, slot in self.slots.items()
            if (rest := below(own, key)) and not nesting.is_reserved(own)
        ]
        return [one for one in found if self.specs[one[0]].role != STATE] or found

    def _by_name(self, key: str) -> dict[str, Any]:
        """Return the tensors below a key by name, for a Keras model or another opaque object."""
        specs = [self.specs[slot] for slot, _ in self._under(key)]
        specs = [one for one in specs if one.role != ASSET] or specs
        if not specs:
            raise Absent(key)
        start = "/".join(map(unescape, key.split("/")))
        return {below(one.name, start) or one.name: self.array(one.key) for one in specs}

    def _packed(self, key: str) -> Any:
        settings = self.settings(key)
        if "value" in settings:
            return _TreeDecoder(self, key, self._framework).decode(settings["value"])
        # Format 1 packed only optimizers, without their types.
        under = ((rest, join(key, rest)) for _, rest in self._under(key) if rest != SETTINGS)
        state: dict[int, dict[str, Any]] = {}
        tensors = {rest: self.array(own, "torch") for rest, own in under}
        for step, item in (tensors | settings["plain"]).items():
            number, _, slot = step.partition("/")
            state.setdefault(int(number), {})[slot] = item
        return {"state": state, "param_groups": settings["param_groups"]}


class _TreeDecoder(values.ValueDecoder):
    def __init__(self, builder: Builder, key: str, framework: str) -> None:
        self._builder, self._key, self._framework = builder, key, framework

    def _key_of(self, stored: Any) -> str:
        return str(stored["weight"]) if isinstance(stored, dict) else join(self._key, stored)

    def array(self, stored: Any) -> np.ndarray:
        if isinstance(stored, list):
            return super().array(stored)
        return self._builder.array(self._key_of(stored), "numpy")

    def tensor(self, stored: Any, traits: Mapping[str, Any]) -> Any:
        own = {name: value for name, value in traits.items() if name not in ("tensor", "of")}
        if isinstance(stored, list):
            into = traits.get("of", "numpy") if self._framework == AS_APPENDED else self._framework
            return _convert(self.array(stored), into, own)
        if isinstance(stored, dict) and "excluded" in stored:
            return values.ABSENT
        return self._builder.array(self._key_of(stored), traits.get("of"), own or None)

    def part(self, key: str) -> Any:
        try:
            return self._builder.value(key)
        except Absent:
            return values.ABSENT

    def torch_object(self, kind: str, parts: Any) -> Any:
        wanted = self._framework in ("torch", AS_APPENDED)
        return torch_values.put_together(kind, parts) if wanted else parts


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, dict | list | tuple) and not value)


def _convert(array: np.ndarray, framework: str, traits: Mapping[str, Any]) -> Any:
    """Copy an array into a framework's tensor; it stays NumPy if the framework lacks its dtype."""
    if framework not in ("numpy", UNREAD) and dtypes.is_number(dtypes.name_of(array)):
        package = optional.load(framework, "making its tensors")
        if framework == "torch" and hasattr(package, array.dtype.name):
            return torch_values.to_torch(array, traits)
        if framework == "jax" and "key" in traits:
            return package.random.wrap_key_data(array, impl=traits["key"])
        if framework == "jax" and package.dtypes.canonicalize_dtype(array.dtype) == array.dtype:
            return package.device_put(array.copy())
    return array.copy()
