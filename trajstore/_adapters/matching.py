"""Which of a frame's tensors goes into which of a target's, and what is left over on each side."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from trajstore._adapters import parts
from trajstore._adapters.binding import Binding, Bundle, join
from trajstore._adapters.keras import imported
from trajstore._adapters.tree import Walk
from trajstore._base.cached import cached
from trajstore._base.types import ASSET, EXTRA, STATE, WEIGHT, TensorSpec
from trajstore._history.stored import StoredFrame


@dataclass
class Leftovers:
    """What `restore(strict=False)` could not match. False if there is nothing."""

    missing: list[str] = field(default_factory=list)  # in the target, not in the frame
    unexpected: list[str] = field(default_factory=list)  # in the frame, not in the target
    mismatched: dict[str, str] = field(default_factory=dict)  # name: how they differ
    restored: Any = field(default=None, repr=False)  # the target, or its copy if it is immutable

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.mismatched)


class Matching:
    def __init__(self, walk: Walk, frame: StoredFrame, prefix: str, strict: bool) -> None:
        self._frame = frame
        self._specs = frame.schema.tensors
        self._stored = {
            (spec.role, spec.key): slot
            for slot, spec in enumerate(self._specs)
            if spec.role != EXTRA and (not prefix or spec.key.startswith(f"{prefix}/"))
        }
        if "" in walk.models and (found := imported.positional_keys(frame, walk.models[""])):
            self._stored = {(WEIGHT, key): slot for key, slot in found.items()}
        self.pairs: list[tuple[Binding, int]] = []
        self.bundles: list[tuple[Bundle, dict[str, int]]] = []
        self.leftovers = Leftovers()
        self._used: set[int] = set()
        by_name = {} if strict else self._by_name(walk)
        for one in walk.bindings:
            self._match(one, by_name[id(one)] if id(one) in by_name else self._by_key(one))
        for bundle in walk.bundles:
            self._match_bundle(bundle)
        # State is restored only where the target asks for it.
        roles = {WEIGHT, ASSET if walk.models else WEIGHT}
        roles |= {STATE} & {one.role for one in walk.bindings}
        self.leftovers.unexpected = [
            self._specs[slot].name
            for (role, _), slot in self._stored.items()
            if slot not in self._used and role in roles
        ]
        if prefix:
            own = {one.key for one in walk.bindings}
            own |= {join(key, one) for key, model in walk.models.items() for one in model.tied}
            for key, first in self._tied.items():
                outside = key.startswith(f"{prefix}/") and not first.startswith(f"{prefix}/")
                slot = self._slots.get((WEIGHT, first))
                if outside and key not in own and slot is not None and slot not in self._used:
                    self.leftovers.unexpected.append(self._specs[slot].name)

    def _by_key(self, one: Binding) -> int | None:
        slot = self._stored.get((one.role, one.key))
        # A shared tensor is stored under its first key, which may lie outside the part.
        if slot is None and (first := self._tied.get(one.key)):
            return self._slots.get((one.role, first))
        return slot

    @cached
    def _tied(self) -> dict[str, str]:
        return parts.ties(self._frame)

    @cached
    def _slots(self) -> dict[tuple[str, str], int]:
        return {(spec.role, spec.key): slot for slot, spec in enumerate(self._specs)}

    def _by_name(self, walk: Walk) -> dict[int, int | None]:
        """In another architecture a layer's place alone means nothing: its name must agree too."""
        tails = defaultdict(list)
        for at in self._stored.values():
            tails[self._specs[at].role, _tail(self._specs[at].name)].append(at)
        layers = {layer.name: layer for model in walk.models.values() for layer in model.layers}
        found: dict[int, int | None] = {}
        for one in walk.bindings:
            tail = _tail(one.name)
            if one.role == STATE or tail[0] not in layers:
                continue
            slot, named = self._by_key(one), tails[one.role, tail]
            if _unnumbered(tail[0]) != type(layers[tail[0]]).__name__.lower():
                slot = named[0] if len(named) == 1 else slot if slot in named else None
            elif slot is not None:
                theirs = _tail(self._specs[slot].name)
                slot = slot if [*map(_unnumbered, theirs)] == [*map(_unnumbered, tail)] else None
            found[id(one)] = slot
        return found

    def _match(self, one: Binding, slot: int | None) -> None:
        if slot is None:
            if one.role != ASSET:
                self.leftovers.missing.append(one.name)
            return
        self._used.add(slot)
        if misfit := _misfit(one, self._specs[slot]):
            self.leftovers.mismatched[self._specs[slot].name] = misfit
        else:
            self.pairs.append((one, slot))

    def _match_bundle(self, bundle: Bundle) -> None:
        start = f"{bundle.key}/" if bundle.key else ""
        taken = {one.key for one, _ in self.pairs}
        slots = {
            key[len(start) :]: slot
            for (role, key), slot in self._stored.items()
            if role == bundle.role and key.startswith(start) and key not in taken
        }
        self._used.update(slots.values())
        arrays = dict(zip(slots, self._frame.reader.read(list(slots.values())), strict=True))
        if not slots:
            self.leftovers.missing.append(bundle.name)
        elif misfit := bundle.misfit(arrays):
            self.leftovers.mismatched[bundle.name] = misfit
        else:
            self.bundles.append((bundle, slots))


def _tail(name: str) -> tuple[str, ...]:
    return tuple(name.split("/")[-2:])


def _unnumbered(name: str) -> str:
    return re.sub(r"_\d+$", "", name).replace("_", "")


def _misfit(one: Binding, spec: TensorSpec) -> str | None:
    if one.problem:
        return one.problem
    if one.shape is not None and (
        len(one.shape) != len(spec.shape)
        or any(size not in (None, own) for size, own in zip(one.shape, spec.shape, strict=True))
    ):
        return f"shape {spec.shape} in the frame, {one.shape} in the target"
    if one.dtype not in (None, spec.dtype):
        return f"{spec.dtype} in the frame, {one.dtype} in the target"
    return None
