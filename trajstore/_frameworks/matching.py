"""Matching a frame's tensors to a target's, and finding what is left over on each side."""

import re
from collections import defaultdict

from trajstore._base.cached import cached
from trajstore._base.keys import below, join
from trajstore._base.types import ASSET, STATE, WEIGHT, TensorSpec
from trajstore._frameworks import parts
from trajstore._frameworks.binding import Binding, Bundle
from trajstore._frameworks.keras import imported
from trajstore._frameworks.leftovers import Leftovers, RestoreOptions
from trajstore._frameworks.parts import Part
from trajstore._frameworks.places import Places
from trajstore._frameworks.receiving import Receiving
from trajstore._frameworks.torch.distributed import own_pieces
from trajstore._frameworks.tree import Walk
from trajstore._frameworks.trees import Builder
from trajstore._history.stored import StoredFrame


class Matching:
    def __init__(self, walk: Walk, frame: StoredFrame, part: Part, options: RestoreOptions) -> None:
        self._frame, self._options, prefix = frame, options, part.key
        self._specs = frame.schema.tensors
        self.values = Builder(frame)
        own_pieces.place_what_is_new(self.values, walk)
        keys = {one.name: one.key for one in walk.bindings} if options.rename else {}
        places = Places(self.values, part, options, keys)
        self._stored, self._new_names = places.slots, places.new_names
        if "" in walk.models and (found := imported.positional_keys(frame, walk.models[""])):
            self._stored = {(WEIGHT, key): slot for key, slot in found.items()}
        self.pairs: list[tuple[Binding, int]] = []
        self.bundles: list[tuple[Bundle, dict[str, int]]] = []
        self.leftovers = Leftovers()
        self._used: set[int] = set()
        by_name = {} if options.strict else self._by_name(walk)
        for one in walk.bindings:
            self._match(one, by_name[id(one)] if id(one) in by_name else self._by_key(one))
        for bundle in walk.bundles:
            self._match_bundle(bundle)
        receiving = Receiving(self.values, places, options, part.submodule)
        self.loads = list(map(receiving.load_for, walk.receivers))
        self.received = {
            at for at in receiving.used if self.values.owner(at) not in receiving.unneeded
        }
        self._used |= receiving.used
        # State is restored only where the target asks for it.
        roles = {WEIGHT, ASSET if walk.models else WEIGHT}
        asked = [key for key in walk.marked if key]
        if any(one.role == STATE and not _is_under(one.key, asked) for one in walk.bindings):
            roles.add(STATE)
        self.leftovers.unexpected = [
            self._specs[slot].name
            for (role, key), slot in self._stored.items()
            if slot not in self._used and (role in roles or _is_under(key, asked))
        ]
        if prefix and walk.models:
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
        if slot is None and one.role != ASSET:  # it is marked as state on one side only
            return self._stored.get((STATE if one.role == WEIGHT else WEIGHT, one.key))
        return self._stored.get((STATE, one.key)) if slot is None else slot

    def _name(self, slot: int) -> str:
        return self._new_names.get(slot, self._specs[slot].name)

    @cached
    def _tied(self) -> dict[str, str]:
        return parts.ties(self._frame)

    @cached
    def _slots(self) -> dict[tuple[str, str], int]:
        return {(spec.role, spec.key): slot for slot, spec in enumerate(self._specs)}

    def _by_name(self, walk: Walk) -> dict[int, int | None]:
        """Match Keras weights by their layers' names; return a slot, or None, by binding id.

        In another architecture a layer's place alone means nothing: its name must agree too.
        """
        tails = defaultdict(list)
        for at in self._stored.values():
            tails[self._specs[at].role, _tail(self._name(at))].append(at)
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
                theirs = _tail(self._name(slot))
                slot = slot if [*map(_unnumbered, theirs)] == [*map(_unnumbered, tail)] else None
            found[id(one)] = slot
        return found

    def _match(self, one: Binding, slot: int | None) -> None:
        if slot is None:
            if one.role != ASSET:
                self.leftovers.missing.append(one.name)
            return
        self._used.add(slot)
        if misfit := _misfit(one, self._specs[slot], self._options):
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


def _misfit(one: Binding, spec: TensorSpec, options: RestoreOptions) -> str | None:
    if one.problem:
        return one.problem
    if one.shape is not None and (
        len(one.shape) != len(spec.shape)
        or any(size not in (None, own) for size, own in zip(one.shape, spec.shape, strict=True))
    ):
        return f"shape {spec.shape} in the frame, {one.shape} in the target"
    return options.dtype_misfit(spec.dtype, one.dtype or spec.dtype, spec.original)


def _is_under(key: str, prefixes: list[str]) -> bool:
    return any(below(key, one) is not None for one in prefixes)
