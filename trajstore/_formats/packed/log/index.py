"""The index: named, append-only lists of JSON rows, kept in immutable pages.

Each commit's note gives the rows that it adds. Now and then a commit also writes the rows so far
into leaf pages, and a root over them; opening reads that root and the few notes after it.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source

Row = dict[str, Any]
NewRow = tuple[str, Row]

GROUPS = "groups"
_FAN_OUT = 16
_LEAF_ROWS = 256
_MAX_LEVEL = 16
_MIN_ROW_COST = 32
_HIDES_ALL = ", which hides all frames"


class _Node(NamedTuple):
    level: int
    rows: int
    page: Ref


@dataclass
class _List:
    nodes: list[_Node] = field(default_factory=list)
    paged: int = 0
    loose: list[Row] = field(default_factory=list)


class Index:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._source = log.source
        self._lock = threading.RLock()
        self._lists: dict[str, _List] = {}
        self._page = functools.lru_cache(maxsize=64)(functools.partial(_read_node, log))
        self.commits_since_root = 0

    def load(self, last: Trailer, known: Trailer | None = None) -> None:
        """Catch up to `last`, from the `known` commit or else from the newest root."""
        try:
            self._load(last, known)
        except Fault as fault:
            hidden = fault.reason.removesuffix(_HIDES_ALL) + _HIDES_ALL
            raise Fault(self._source.name, hidden) from None

    def _load(self, last: Trailer, known: Trailer | None) -> None:
        stop = known.offset if known else last.index.offset
        notes, trailer = [], last
        while trailer.start > stop:
            notes.append(note_rows(self._source, trailer.note) if trailer.note.length else [])
            if trailer.previous == stop:
                break
            trailer = self._log.before(trailer)
        with self._lock:
            if known is None and last.index.length:
                self._lists = self._read_root(last.index)
            for note in reversed(notes):
                self.add(note)

    def _read_root(self, where: Ref) -> dict[str, _List]:
        lists = {}
        with pages.json_page(self._source, where, Kind.INDEX_ROOT) as root:
            for name, stored in checked.fields(root["lists"]).items():
                nodes = _nodes(checked.fields(stored)["nodes"], where, _MAX_LEVEL)
                loose = [checked.expect(row, dict) for row in stored["rows"]]
                lists[name] = _List(nodes, sum(node.rows for node in nodes), loose)
            # Nodes could share pages, and so claim more rows than a file of this size can hold.
            checked.natural(sum(one.paged for one in lists.values()), where.offset // _MIN_ROW_COST)
        return lists

    def add(self, rows: Iterable[NewRow]) -> None:
        with self._lock:
            for name, row in rows:
                self._lists.setdefault(name, _List()).loose.append(row)
            self.commits_since_root += 1

    def names(self) -> list[str]:
        return list(self._lists)

    def count(self, name: str) -> int:
        with self._lock:
            found = self._lists.get(name)
            return found.paged + len(found.loose) if found else 0

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> list[Row]:
        with self._lock:
            found = self._lists.get(name) or _List()
            stop = found.paged + len(found.loose) if stop is None else stop
            nodes = list(found.nodes) if start < found.paged else []
            loose = found.loose[max(0, start - found.paged) : max(0, stop - found.paged)]
        try:
            return self._under(nodes, start, stop, set()) + loose
        except Fault as fault:
            what = name.partition("/")[0]
            hidden = f"{fault.reason}, which hides {what} among #{start} to #{stop - 1}"
            raise Fault(self._source.name, hidden) from None

    def last(self, name: str, count: int) -> list[Row]:
        return self.rows(name, max(0, self.count(name) - count))

    def _under(self, nodes: list[_Node], start: int, stop: int, seen: set[Ref]) -> list[Row]:
        found: list[Row] = []
        for node in nodes:
            if start < node.rows and stop > 0:
                if node.page in seen:
                    raise Fault(self._source.name, f"the index has byte {node.page.offset} twice")
                seen.add(node.page)
                children, rows = self._page(node)
                found += rows[max(0, start) : stop] or self._under(children, start, stop, seen)
            start, stop = start - node.rows, stop - node.rows
        return found

    def write_root(
        self, new_rows: list[NewRow], write: Callable[[Kind, Any], Ref]
    ) -> tuple[Ref, Callable[[], None]]:
        """Page all rows, the new ones too. Returns the root, and what to call once it is safe."""
        lists = {
            name: _List(list(old.nodes), old.paged, list(old.loose))
            for name, old in self._lists.items()
        }
        for name, row in new_rows:
            lists.setdefault(name, _List()).loose.append(row)
        at_hand: dict[_Node, list[Row]] = {}
        for name, one in lists.items():
            # Every reader needs the groups, so they stay in the root.
            if name != GROUPS:
                self._page_out(one, write, at_hand)
        root = {name: {"nodes": one.nodes, "rows": one.loose} for name, one in lists.items()}

        def adopt() -> None:
            with self._lock:
                self._lists, self.commits_since_root = lists, 0

        return write(Kind.INDEX_ROOT, {"lists": root}), adopt

    def _are_sound(self, nodes: list[_Node], at_hand: dict[_Node, list[Row]]) -> bool:
        """Damage in an old page must not stop new frames."""
        try:
            for node in nodes:
                if node not in at_hand:
                    at_hand[node] = self._under([node], 0, node.rows, set())
        except Fault:
            return False
        return True

    def _page_out(
        self, one: _List, write: Callable[[Kind, Any], Ref], at_hand: dict[_Node, list[Row]]
    ) -> None:
        def leaf(level: int, rows: list[Row]) -> _Node:
            node = _Node(level, len(rows), write(Kind.INDEX_NODE, {"rows": rows}))
            at_hand[node] = rows
            return node

        for start in range(0, len(one.loose), _LEAF_ROWS):
            one.nodes.append(leaf(0, one.loose[start : start + _LEAF_ROWS]))
            # Carry, as in counting: the root then grows with the logarithm of the rows.
            while (
                len(full := one.nodes[-_FAN_OUT:]) == _FAN_OUT and full[0].level == full[-1].level
            ):
                level, count = full[0].level + 1, sum(node.rows for node in full)
                if count <= _LEAF_ROWS and self._are_sound(full, at_hand):
                    parent = leaf(level, [row for node in full for row in at_hand[node]])
                else:
                    parent = _Node(level, count, write(Kind.INDEX_NODE, {"nodes": full}))
                one.nodes[-_FAN_OUT:] = [parent]
        one.paged, one.loose = one.paged + len(one.loose), []


def note_rows(source: Source, where: Ref) -> list[NewRow]:
    with pages.json_page(source, where, Kind.NOTE) as note:
        rows = [
            (checked.expect(name, str), checked.expect(row, dict)) for name, row in note["rows"]
        ]
        checked.fields(dict(rows))
        return rows


def _nodes(stored: Any, parent: Ref, top_level: int) -> list[_Node]:
    return [
        _Node(
            checked.natural(level, top_level), checked.natural(rows), pages.ref(page, parent.offset)
        )
        for level, rows, page in stored
    ]


def _read_node(log: Log, node: _Node) -> tuple[list[_Node], list[Row]]:
    with pages.json_page(log.source, node.page, Kind.INDEX_NODE) as page:
        rows = [checked.expect(row, dict) for row in page.get("rows", ())]
        children = [] if rows else _nodes(page["nodes"], node.page, node.level - 1)
        if len(rows) + sum(child.rows for child in children) != node.rows:
            raise ValueError(f"expected {node.rows} rows")
    return children, rows
