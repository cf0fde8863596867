"""What each rank has its own of, in a `Recorder`'s source: loaders, cursors and generators."""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from trajstore._base import text
from trajstore._base.keys import escape, join
from trajstore._base.types import STATE
from trajstore._frameworks import stateful, values
from trajstore._frameworks.binding import Stateful
from trajstore._frameworks.marks import State
from trajstore._frameworks.torch.distributed import shards
from trajstore._frameworks.torch.modules import TorchModule
from trajstore._frameworks.tree import Walk
from trajstore._trainers.own_loop import sources

# Up to so many bytes, a rank's values are stored as text, without asking whether they differ.
_SMALL_BYTES = 64 << 10


def objects(walk: Walk) -> dict[str, Stateful]:
    """Find the objects with a state, but for optimizers and the modules that are the model."""
    found = {one.key: one.of for one in walk.receivers if isinstance(one.of, Stateful)}
    for one in walk.receivers:
        if one.role == STATE and isinstance(one.of, TorchModule) and not one.of.is_sharded(one.key):
            found[one.key] = Stateful(one.of.module.state_dict, one.of.module.load_state_dict)
    return {key: one for key, one in found.items() if one.parameters is None}


def marked_data(source: Any, marked: Collection[str]) -> dict[str, Any]:
    """What a `State` marks, in containers of its own."""
    found: dict[str, Any] = {}
    _map(source, marked, lambda key, value: found.setdefault(key, _map(value, (), None)))
    return found


def size_of(value: Any) -> float:
    """The bytes of its tensors; infinite if one is sharded."""
    sizes: list[float] = []
    with contextlib.suppress(TypeError):  # storing it says what is wrong
        values.encode(
            value,
            lambda one, _: sizes.append(math.inf if shards.is_distributed(one) else one.nbytes),
        )
        return sum(sizes)
    return math.inf


def by_size(every: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the small values and the large ones. A sharded one is in neither."""
    sizes = {key: size_of(value) for key, value in every.items()}
    small = {key: every[key] for key, size in sizes.items() if size <= _SMALL_BYTES}
    return small, {key: every[key] for key, size in sizes.items() if _SMALL_BYTES < size < math.inf}


def put_data(source: Any, marked: Collection[str], old: Mapping[str, Any], own: Any) -> Any:
    """`old` is the `marked_data` from before rank 0's was restored. Its tensors are written to."""

    def change(key: str, value: Any) -> Any:
        return sources.written_into(old.get(key), own[key]) if key in own else value

    return sources.put_back(source, _map(source, marked, change))


def _map(
    source: Any,
    marked: Collection[str],
    change: Callable[[str, Any], Any] | None,
    key: str = "",
    is_marked: bool = False,
) -> Any:
    """A copy of its dicts and lists without the marks, and with a `change` to each marked part."""
    is_marked |= key in marked or isinstance(source, State)
    source = source.value if isinstance(source, State) else source
    if change and is_marked and sources.is_data(source):
        return change(key, source)
    if not (isinstance(source, dict) or type(source) in (list, tuple) or _is_named_tuple(source)):
        is_value = is_marked and not stateful.find(source)  # such as a set or a namespace
        return change(key, source) if change and is_value else source
    steps = source if isinstance(source, dict) else range(len(source))
    new = {at: _map(source[at], marked, change, join(key, escape(at)), is_marked) for at in steps}
    if isinstance(source, dict):
        return sources.refilled(source, new)
    return sources.of_same_type(source, new.values())


def _is_named_tuple(value: Any) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def put(source: Any, walk: Walk, marked: Any, before: Mapping[str, Any], parts: Any) -> Any:
    """Put a rank's own parts in the place of rank 0's, which it has been given so far."""
    for key, part in objects(walk).items():
        if key in parts:
            part.put(parts[key])
    return put_data(source, marked, before, parts)


def warn_of_shared(title: str, own: Mapping[str, Any], first: Mapping[str, Any]) -> None:
    """Warn of parts that differed between ranks, of which format 2 has only rank 0's."""
    ours, theirs = own.get("digests", {}), first.get("digests", {})
    if odd := [key for key in ours if ours[key] != theirs.get(key)]:
        text.warn_inexact(
            f"{title}: {text.listing(odd)} differed between the ranks, but an earlier release has "
            "stored only rank 0's, so this rank goes on with those."
        )
