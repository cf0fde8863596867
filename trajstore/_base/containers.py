"""Walking nested dicts, lists and tuples. `into` names the kinds of container to enter."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

Kinds = tuple[type, ...]
SEQUENCES: Kinds = (list, tuple)
ALL: Kinds = (Mapping, list, tuple)


def leaves(value: Any, into: Kinds = ALL) -> Iterator[Any]:
    if not isinstance(value, into):
        yield value
        return
    inner: Any = value.values() if isinstance(value, Mapping) else value
    for item in inner:
        yield from leaves(item, into)


def map_leaves(change: Callable[[Any], Any], value: Any, into: Kinds = ALL) -> Any:
    """Copy a value with each leaf changed. Mappings become dicts, and sequences become lists."""
    if not isinstance(value, into):
        return change(value)
    if isinstance(value, Mapping):
        return {key: map_leaves(change, item, into) for key, item in value.items()}
    inner: Any = value
    return [map_leaves(change, item, into) for item in inner]
