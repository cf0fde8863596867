"""A schema's tree, which says how the source was nested and what its leaves were."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trajstore._base.keys import escape, join

# Leaves whose tensors lie below their key: JSON in `SETTINGS`, and the arrays that it names.
PACKED, OPTIMIZER, SETTINGS = "packed", "optimizer", "settings"
# The key of a training loop's own state, which is packed too. No escaped step reads like it.
LOOP = "%loop"


def kind_of(node: Any) -> str | None:
    if isinstance(node, dict) and node:
        return str(next(iter(node)))
    return node if isinstance(node, str) else None


def children(node: Any) -> list[tuple[Any, Any]]:
    """With their steps. A module lists only those of its entries that are no plain tensors."""
    items = node[kind] if isinstance(node, dict) and (kind := kind_of(node)) else None
    if not isinstance(items, list):
        return []
    if kind in ("list", "tuple"):
        return list(enumerate(items))
    return [(one[0], one[1]) for one in items if isinstance(one, list) and len(one) == 2]


def nodes(node: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    yield key, node
    for step, child in children(node):
        yield from nodes(child, join(key, escape(step)))


class Module(NamedTuple):
    """A PyTorch module's key, and the keys of its tensors that no optimizer should move."""

    key: str
    frozen: frozenset[str]
    buffers: frozenset[str]


def modules(tree: Any) -> list[Module]:
    def keys(key: str, names: Any) -> frozenset[str]:
        return frozenset(join(key, escape(one)) for one in names if isinstance(one, str))

    return [
        Module(key, *(keys(key, _list(node.get(field))) for field in ("frozen", "buffers")))
        for key, node in nodes(tree)
        if isinstance(node, dict) and kind_of(node) == "module"
    ]


def frozen_keys(tree: Any) -> set[str]:
    return {key for module in modules(tree) for key in module.frozen}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
