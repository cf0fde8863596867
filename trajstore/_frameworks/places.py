"""Where in a target each of a frame's leaves belongs, given `part` and `rename`."""

from collections import defaultdict
from collections.abc import Mapping

from trajstore._base import nesting
from trajstore._base.cached import cached
from trajstore._base.keys import below, escape, join, unescape
from trajstore._base.types import ASSET, STATE, WEIGHT, TensorSpec
from trajstore._frameworks.leftovers import RestoreOptions
from trajstore._frameworks.parts import Part
from trajstore._frameworks.trees import CONTAINERS, Builder
from trajstore.errors import UsageError, UsageTypeError


class Places:
    def __init__(
        self, stored: Builder, part: Part, options: RestoreOptions, keys_by_name: Mapping[str, str]
    ) -> None:
        """Place each stored tensor. `keys_by_name` maps the target's tensors' names to keys."""
        self._stored, self._part, self._options = stored, part, options
        self.slots: dict[tuple[str, str], int] = {}  # by role, and key in the target
        self.new_names: dict[int, str] = {}
        for slot, spec in enumerate(stored.specs):
            if spec.role not in (WEIGHT, STATE, ASSET) or nesting.is_reserved(spec.key):
                continue
            if (key := part.key_in_target(spec.key)) is None:
                continue
            if options.rename and not self._is_packed_state(spec):
                old = self._name_in_part(spec, key)
                if (new := self._rename(old)) is None:
                    continue
                if new != old:
                    self.new_names[slot] = new
                    own = "/".join(map(escape, new.split("/")))
                    key = keys_by_name.get(new) or join(part.key, own)
            if (other := self.slots.setdefault((spec.role, key), slot)) != slot:
                raise UsageError(
                    f"{stored.frame.title}: `rename` gives {stored.specs[other].name!r} and "
                    f"{spec.name!r} one place in the target. Return None for one to leave it out."
                )

    def _is_packed_state(self, spec: TensorSpec) -> bool:
        """Return whether a tensor is in a packed state, whose names are only positions.

        An optimizer's state is one: it goes by the positions of the parameters.
        """
        return spec.role == STATE and any(map(self._stored.is_packed, _ancestors(spec.key)))

    def _name_in_part(self, spec: TensorSpec, key: str) -> str:
        if spec.name == _as_name(spec.key):
            return _as_name(below(key, self._part.key) or "")
        return below(spec.name, _as_name(self._part.key)) or spec.name

    def _rename(self, name: str) -> str | None:
        assert self._options.rename
        new = self._options.rename(name)
        if new is not None and not isinstance(new, str):
            raise UsageTypeError(
                f"{self._stored.frame.title}: `rename` must return a name or None, and returned "
                f"{new!r:.80} for {name!r}."
            )
        return new

    @cached
    def _leaves(self) -> dict[str, list[tuple[str, str, int | None]]]:
        """The leaves below each key of the target, as (target's key, frame's key, slot)."""
        specs, found = self._stored.specs, defaultdict(list)
        leaves: list[tuple[str, str, int | None]] = [
            (key, specs[slot].key, slot) for (_, key), slot in self.slots.items()
        ]
        for old, node in self._stored.nodes.items():
            is_empty = nesting.kind_of(node) in CONTAINERS and not nesting.children(node)
            if old and (node is None or is_empty) and (key := self._part.key_in_target(old)):
                leaves.append((key, old, None))
        for leaf in leaves:
            for key in _ancestors(leaf[0]):
                found[key].append(leaf)
        return found

    def slots_under(self, key: str) -> list[int]:
        return [slot for _, _, slot in self._leaves.get(key, ()) if slot is not None]

    def steps_under(self, key: str) -> list[str]:
        """List the steps directly below a key. If weights are there, leave out the state's."""
        specs, leaves = self._stored.specs, self._leaves.get(key, [])
        is_state = [slot is not None and specs[slot].role == STATE for _, _, slot in leaves]
        if any(slot is not None and specs[slot].role != STATE for _, _, slot in leaves):
            leaves = [leaf for leaf, state in zip(leaves, is_state, strict=True) if not state]
        rests = (below(own, key) for own, _, _ in leaves)
        return list(dict.fromkeys(rest.partition("/")[0] for rest in rests if rest))

    def origin(self, key: str) -> str | None:
        """Return the frame's key for what belongs at a target's key, or None if nothing does."""
        if not (leaves := self._leaves.get(key)):
            return None
        own, old, _ = leaves[0]
        rest, steps = below(own, key), old.split("/")
        return "/".join(steps[: max(0, len(steps) - (rest.count("/") + 1 if rest else 0))])


def _ancestors(key: str) -> list[str]:
    """List a key's ancestors, from the root "" down to and including the key itself."""
    steps = key.split("/")
    return ["/".join(steps[:count]) for count in range(len(steps) + 1)]


def _as_name(key: str) -> str:
    return "/".join(map(unescape, key.split("/")))
