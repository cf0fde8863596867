"""The index: named lists of rows, and a way to a row by its key.

Each commit's note gives the rows that it adds. Now and then a commit also writes the rows so far
into pages, and a root over them; opening reads that root and the few notes after it. The root holds
only what changed lately, and the rest is in two trees, so its size does not grow with the archive.

Nothing here takes a lock: a signal's handler may wait for the writer while a read is half done.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from trajstore._formats import checked
from trajstore._formats.checked import Fault
from trajstore._formats.packed.log import lists, pages
from trajstore._formats.packed.log.commits import Log, Trailer
from trajstore._formats.packed.log.lists import Head, Lists, Row
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._formats.packed.log.tree import Trees, Write
from trajstore._storage.protocol import Source

NewRow = tuple[str, Row]

GROUPS, FILES, TAGS, LOGS = "groups", "files", "!tags", "logs"
STRETCHES = "!stretches"  # a row in it says that the index goes on in a catalogue
# The field by which `find` knows a row, in each kind of list that has one.
_KEYS = {GROUPS: "name", FILES: "path", TAGS: "name", "frames": "label"}
_LISTS_IN_ROOT, _KEYS_IN_ROOT, _GROUPS_IN_ROOT = 32, 32, 16
_HIDES_ALL = ", which hides all frames"


@dataclass
class _Root:
    """An index root, with the rows added since.

    Only `added` and the caches change, by growing; a new root replaces the whole object.
    """

    offset: int = 0
    heads: dict[str, Head] = field(default_factory=dict)  # the last to change is last
    older_heads: Ref | None = None
    keys: dict[str, int] | None = field(default_factory=dict)  # of paged rows; format 1 has none
    older_keys: Ref | None = None
    added: dict[str, list[Row]] = field(default_factory=dict)
    looked_up: dict[str, Head] = field(default_factory=dict)


class Index:
    def __init__(self, log: Log) -> None:
        self.log, self._source = log, log.source
        self._lists, self._trees = Lists(log.source), Trees(log.source)
        self._root = _Root()
        self.commits_since_root = 0

    def load(self, last: Trailer, known: Trailer | None = None) -> bool:
        """Read the index up to commit `last`, from the newest root or else on from `known`.

        Return False, and add nothing, if `last` does not follow `known`.
        """
        stop = known.offset if known else last.index.offset
        notes, trailer, follows = [], last, last == known or not known
        try:
            while trailer.start > stop:
                notes.append(note_rows(self._source, trailer.note) if trailer.note.length else [])
                if trailer.previous == stop:
                    follows = True
                    break
                trailer = self.log.before(trailer)
            if known is None and last.index.length:
                self.read_root(last.index)
        except Fault as fault:
            hidden = fault.reason.removesuffix(_HIDES_ALL) + _HIDES_ALL
            raise Fault(self._source.name, hidden) from None
        for note in reversed(notes if follows else []):
            self.add(note)
        return follows

    def read_root(self, where: Ref) -> None:
        with checked.parsing(self._source, "index root", where.offset):
            page = json.loads(pages.read(self._source, where, Kind.INDEX_ROOT))
            trees = page.pop("!trees", None)
            root = _Root(where.offset, keys=None)
            for name, stored in _known(checked.fields(page)["lists"]).items():
                root.heads[name] = lists.parse_head(stored, where.offset)
            if trees is not None:
                root.keys = checked.expect(page["keys"], dict)
                root.older_heads, root.older_keys = (
                    pages.ref(one, where.offset) if one else None for one in trees
                )
        self._root = root

    def add(self, rows: Iterable[NewRow]) -> None:
        for name, row in rows:
            self._root.added.setdefault(name, []).append(row)
        self.commits_since_root += 1

    def _head(self, root: _Root, name: str) -> Head:
        head = root.heads.get(name) or root.looked_up.get(name)
        if head is None and root.older_heads:
            stored = self._trees.get(root.older_heads, _head_key(name))
            with checked.parsing(self._source, "index", root.older_heads.offset):
                head = lists.parse_head(stored, root.offset) if stored else lists.EMPTY
            root.looked_up[name] = head
        return head or lists.EMPTY

    def count(self, name: str) -> int:
        head = self._head(root := self._root, name)
        return head.paged + len(head.rows) + len(root.added.get(name, ()))

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> list[Row]:
        head, added = self._head(root := self._root, name), root.added.get(name, [])
        loose = head.rows + added if head.rows else added
        stop = head.paged + len(loose) if stop is None else stop
        try:
            paged = self._lists.rows(head.nodes, start, stop, set()) if start < head.paged else []
        except Fault as fault:
            what = name.partition("/")[0].lstrip("!")
            hidden = f"{fault.reason}, which hides {what} among #{start} to #{stop - 1}"
            raise Fault(self._source.name, hidden) from None
        return paged + loose[max(0, start - head.paged) : max(0, stop - head.paged)]

    def last(self, name: str, count: int) -> list[Row]:
        return self.rows(name, max(0, self.count(name) - count))

    def find(self, name: str, value: Any) -> int | None:
        """Return the position of the last row in a list whose key is `value`, or None."""
        head, key = self._head(root := self._root, name), _KEYS[name.partition("/")[0]]
        loose = head.rows + root.added.get(name, [])
        for at in reversed(range(len(loose))):
            if loose[at].get(key) == value:
                return head.paged + at
        if not head.paged:
            return None
        position = self._keys(root).get(text := _row_key(name, value))
        if position is None and (position := self._trees.get(root.older_keys, text)) is None:
            return None
        with checked.parsing(self._source, "index", root.offset):
            return checked.natural(position, head.paged - 1)

    def _keys(self, root: _Root) -> dict[str, int]:
        if root.keys is None:
            keys: dict[str, int] = {}
            for name, head in root.heads.items():
                if name.partition("/")[0] in _KEYS:
                    keys |= _keys_of(name, self.rows(name, 0, head.paged), 0)
            root.keys = keys
        return root.keys

    def what_is_left(self) -> dict[str, list[Row | None]]:
        """Return each list that the root has, with None for each row of a damaged page."""
        root = self._root
        names = [
            *root.heads,
            *(key.partition(" ")[2] for key in self._trees.keys(root.older_heads)),
        ]
        heads = {name: self._head(root, name) for name in names}
        return {n: [*self._lists.what_is_left(one.nodes), *one.rows] for n, one in heads.items()}

    def write_root(self, new_rows: list[NewRow], write: Write) -> tuple[Ref, Callable[[], None]]:
        """Write all rows, with the new ones, into pages under a new root.

        Return the root, and a function that switches to it once its commit is whole.
        """
        old = self._root
        root = _Root(0, dict(old.heads), old.older_heads, None, old.older_keys)
        added, keys = {name: list(rows) for name, rows in old.added.items()}, dict(self._keys(old))
        for name, row in new_rows:
            added.setdefault(name, []).append(row)
        for name, rows in added.items():
            head = self._head(old, name)
            head = head._replace(rows=head.rows + rows)
            # Every reader needs the groups, so a few stay in the root.
            if name != GROUPS or len(head.rows) > _GROUPS_IN_ROOT:
                keys |= _keys_of(name, head.rows, head.paged)
                head = self._lists.paged(head, write)
            root.heads.pop(name, None)
            root.heads[name] = head
        if len(root.heads) > _LISTS_IN_ROOT:
            stale = list(root.heads)[: -_LISTS_IN_ROOT // 2]
            moved = {_head_key(name): root.heads.pop(name).to_json() for name in stale}
            root.older_heads = self._trees.update(root.older_heads, moved, write)
        if len(keys) > _KEYS_IN_ROOT:
            root.older_keys, keys = self._trees.update(root.older_keys, keys, write), {}
        heads = {name: head.to_json() for name, head in root.heads.items()}
        page = {"lists": heads, "keys": keys, "!trees": [root.older_heads, root.older_keys]}
        where = write(Kind.INDEX_ROOT, page)
        root.offset, root.keys = where.offset, keys

        def adopt() -> None:
            self._root, self.commits_since_root = root, 0

        return where, adopt


def _sortable(text: str) -> str:
    """Prefix a text with its length, so that consecutive numbers sort together and share a page."""
    return f"{len(text):05x}{text}"


def _head_key(name: str) -> str:
    return f"{_sortable(name.partition('/')[2])} {name}"


def _row_key(name: str, value: Any) -> str:
    return f"{_head_key(name)} {_sortable(json.dumps(value))}"


def _keys_of(name: str, rows: list[Row], first: int) -> dict[str, int]:
    key = _KEYS.get(name.partition("/")[0])
    return {_row_key(name, row.get(key)): at for at, row in enumerate(rows, first) if key}


def _known(by_list: Any) -> dict[str, Any]:
    others = (one for one in checked.expect(by_list, dict) if one != STRETCHES)
    checked.fields({name: 0 for name in others if name[:6] != f"{TAGS}/"})
    return dict(by_list)


def note_rows(source: Source, where: Ref) -> list[NewRow]:
    with pages.json_page(source, where, Kind.NOTE) as note:
        rows = [(checked.expect(to, str), checked.expect(row, dict)) for to, row in note["rows"]]
        _known(dict(rows))
        return rows
