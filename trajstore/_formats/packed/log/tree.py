"""A map from text to JSON, as a B-tree of immutable pages. A change writes its own path anew."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from trajstore._formats import checked
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source

Write = Callable[[Kind, Any], Ref]
_LEAF_KEYS, _CHILDREN = 64, 32
_MAX_LEVEL = 32


class _Node(NamedTuple):
    level: int
    keys: list[str]
    values: list[Any]  # above level 0, the pages whose least keys those are


class Trees:
    """The B-trees of one archive. Each is known by its root, which is None while it is empty."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._node = functools.lru_cache(maxsize=64)(functools.partial(_read_node, source))

    def get(self, root: Ref | None, key: str) -> Any:
        """Return the value of a key in the tree at `root`, or None if it has no such key."""
        node = self._node(root, _MAX_LEVEL) if root else None
        while node and (at := bisect.bisect_right(node.keys, key) - 1) >= 0:
            if not node.level:
                return node.values[at] if node.keys[at] == key else None
            node = self._node(node.values[at], node.level - 1)
        return None

    def keys(self, root: Ref | None) -> Iterator[str]:
        waiting, seen = [(root, _MAX_LEVEL)] if root else [], set()
        while waiting:
            where, level = waiting.pop()
            if where not in seen:  # a forged tree could share its pages without end
                seen.add(where)
                if (node := self._node(where, level)).level:
                    waiting += [(child, node.level - 1) for child in node.values]
                else:
                    yield from node.keys

    def update(self, root: Ref | None, changes: Mapping[str, Any], write: Write) -> Ref:
        node = self._node(root, _MAX_LEVEL) if root else _Node(0, [], [])
        level, tops = node.level, self._update(node, sorted(changes.items()), write)
        while len(tops) > 1:
            level += 1
            tops = _write_nodes(level, tops, write)
        return tops[0][1]

    def _update(
        self, node: _Node, changes: list[tuple[str, Any]], write: Write
    ) -> list[tuple[str, Ref]]:
        items = dict(zip(node.keys, node.values, strict=True))
        if not node.level:
            items.update(changes)
        else:
            for at, own in itertools.groupby(
                changes, lambda one: max(0, bisect.bisect_right(node.keys, one[0]) - 1)
            ):
                child = self._node(items.pop(node.keys[at]), node.level - 1)
                items.update(self._update(child, list(own), write))
        return _write_nodes(node.level, sorted(items.items()), write)


def _write_nodes(level: int, items: list[tuple[str, Any]], write: Write) -> list[tuple[str, Ref]]:
    count = -(-len(items) // (_CHILDREN if level else _LEAF_KEYS))
    parts = (items[i * len(items) // count : (i + 1) * len(items) // count] for i in range(count))
    return [(part[0][0], write(Kind.TREE_NODE, {"level": level, "items": part})) for part in parts]


def _read_node(source: Source, where: Ref, top_level: int) -> _Node:
    with pages.json_page(source, where, Kind.TREE_NODE) as page:
        level, items = checked.natural(page["level"], top_level), page["items"]
        keys = [checked.expect(key, str) for key, _ in items]
        if not keys or keys != sorted(set(keys)):
            raise ValueError("its keys are not in order")
        return _Node(level, keys, [pages.ref(v, where.offset) if level else v for _, v in items])
