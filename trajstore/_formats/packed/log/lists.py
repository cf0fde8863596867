"""An append-only list of JSON rows, kept in immutable pages."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._formats.packed.log.tree import Write
from trajstore._storage.protocol import Source

Row = dict[str, Any]
_FAN_OUT = 16
_LEAF_ROWS = 256
_MAX_LEVEL = 16
_MIN_ROW_COST = 32


class Node(NamedTuple):
    level: int
    rows: int
    page: Ref


class Head(NamedTuple):
    """The top of a list, whose rows are those under `nodes`, followed by `rows`."""

    nodes: list[Node]
    rows: list[Row]
    paged: int

    def to_json(self) -> dict[str, Any]:
        return {"nodes": self.nodes, "rows": self.rows}


EMPTY = Head([], [], 0)


def parse_head(stored: Any, before: int) -> Head:
    nodes = _nodes(checked.fields(stored)["nodes"], before, _MAX_LEVEL)
    # Nodes could share pages, and so claim more rows than a file of this size can hold.
    paged = checked.natural(sum(node.rows for node in nodes), before // _MIN_ROW_COST)
    return Head(nodes, [checked.expect(row, dict) for row in stored["rows"]], paged)


class Lists:
    """The pages of one archive's lists."""

    def __init__(self, source: Source) -> None:
        self._name = source.name
        self._page = functools.lru_cache(maxsize=64)(functools.partial(_read_node, source))

    def rows(self, nodes: list[Node], start: int, stop: int, seen: set[Ref]) -> list[Row]:
        found: list[Row] = []
        for node in nodes:
            if start < node.rows and stop > 0:
                if node.page in seen:
                    raise Fault(self._name, f"the index has byte {node.page.offset} twice")
                seen.add(node.page)
                children, rows = self._page(node)
                found += rows[max(0, start) : stop] or self.rows(children, start, stop, seen)
            start, stop = start - node.rows, stop - node.rows
        return found

    def what_is_left(self, nodes: list[Node]) -> Iterator[Row | None]:
        """Yield the rows under these nodes, with None for each row of a damaged page."""
        for node in nodes:
            try:
                children, rows = self._page(node)
            except Fault:
                yield from [None] * node.rows
            else:
                yield from rows or self.what_is_left(children)

    def paged(self, head: Head, write: Write) -> Head:
        """Write a list's loose rows into pages, and return its new head."""
        nodes, at_hand = list(head.nodes), {}

        def leaf(level: int, rows: list[Row]) -> Node:
            node = Node(level, len(rows), write(Kind.INDEX_NODE, {"rows": rows}))
            at_hand[node] = rows
            return node

        for start in range(0, len(head.rows), _LEAF_ROWS):
            nodes.append(leaf(0, head.rows[start : start + _LEAF_ROWS]))
            # Carry, as in counting: the head then grows with the logarithm of the rows.
            while len(full := nodes[-_FAN_OUT:]) == _FAN_OUT and full[0].level == full[-1].level:
                level, count = full[0].level + 1, sum(node.rows for node in full)
                if count <= _LEAF_ROWS and self._read_if_sound(full, at_hand):
                    parent = leaf(level, [row for node in full for row in at_hand[node]])
                else:
                    parent = Node(level, count, write(Kind.INDEX_NODE, {"nodes": full}))
                nodes[-_FAN_OUT:] = [parent]
        return Head(nodes, [], head.paged + len(head.rows))

    def _read_if_sound(self, nodes: list[Node], at_hand: dict[Node, list[Row]]) -> bool:
        """Read the nodes' rows into `at_hand`, and return False if a page is damaged.

        Nothing is raised, since damage in an old page must not stop new frames.
        """
        try:
            for node in nodes:
                if node not in at_hand:
                    at_hand[node] = self.rows([node], 0, node.rows, set())
        except Fault:
            return False
        return True


def _nodes(stored: Any, before: int, top_level: int) -> list[Node]:
    return [
        Node(checked.natural(level, top_level), checked.natural(rows), pages.ref(page, before))
        for level, rows, page in stored
    ]


def _read_node(source: Source, node: Node) -> tuple[list[Node], list[Row]]:
    with pages.json_page(source, node.page, Kind.INDEX_NODE) as page:
        rows = [checked.expect(row, dict) for row in page.get("rows", ())]
        children = [] if rows else _nodes(page["nodes"], node.page.offset, node.level - 1)
        if len(rows) + sum(child.rows for child in children) != node.rows:
            raise ValueError(f"expected {node.rows} rows")
    return children, rows
