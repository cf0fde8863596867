"""Rebuilding the index of a damaged archive from whatever is left of it.

Notes and tables are zstd frames with a checksum of their own, so they can be found and trusted
without the header, the trailers or the index. What they point to is checked when it is read.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import zstandard

from trajstore._base import limits
from trajstore._base.types import checksum
from trajstore._formats import checked
from trajstore._formats.packed.frames.tables import Table
from trajstore._formats.packed.log import commits, pages
from trajstore._formats.packed.log.appender import FILES
from trajstore._formats.packed.log.index import GROUPS, Index, NewRow, Row, note_rows
from trajstore._formats.packed.log.pages import Kind, Ref
from trajstore._storage.protocol import Source
from trajstore.errors import DamageError

_PAGE = re.compile(rb"[\x01\x04]\x01\x00\x00....\x28\xb5\x2f\xfd", re.DOTALL)
_WINDOW = 4 << 20
_MALFORMED = (DamageError, LookupError, TypeError, ValueError)


def rebuild_index(source: Source, advance: Callable[[int], None]) -> Index:
    rows, tables = _from_index(source), []
    for kind, where in _find_pages(source, advance):
        with contextlib.suppress(DamageError):
            if kind == Kind.NOTE:
                rows += note_rows(source, where)
            else:
                tables.append(Table(source, where))
    found = _Findings()
    for table in tables:
        with contextlib.suppress(*_MALFORMED):
            found.add_table(table)
    for name, row in rows:
        with contextlib.suppress(*_MALFORMED):
            found.add_row(name, row)
    index = Index(commits.Log(source, b""))
    index.add(found.rows())
    return index


def _from_index(source: Source) -> list[NewRow]:
    """The pages of the index hold a second copy of most rows."""
    rows: list[NewRow] = []
    with contextlib.suppress(DamageError):
        log = commits.Log(source, commits.read_header(source))
        index = Index(log)
        index.load(log.last_commit())
        for name in index.names():
            for position in range(index.count(name)):
                with contextlib.suppress(DamageError):
                    rows += [(name, row) for row in index.rows(name, position, position + 1)]
    return rows


def _find_pages(source: Source, advance: Callable[[int], None]) -> Iterator[tuple[int, Ref]]:
    size, resume = source.size(), 0
    for start in range(0, size, _WINDOW):
        for match in _PAGE.finditer(source.read(start, _WINDOW + 11)):
            if start + match.start() >= resume and (
                where := _measure(source, start + match.start())
            ):
                resume = where.end
                yield match[0][0], where
        advance(min(_WINDOW, size - start))


def _measure(source: Source, offset: int) -> Ref | None:
    claimed = int.from_bytes(source.read(offset + 4, 4), "little")
    if claimed > limits.PAGE_BYTES:
        return None
    stream, length, produced = zstandard.ZstdDecompressor().decompressobj(), pages.HEAD_SIZE, 0
    try:
        # In small pieces, because each may unpack to thousands of times its size.
        while (
            not stream.eof and produced <= claimed and (piece := source.read(offset + length, 512))
        ):
            produced += len(stream.decompress(piece))
            length += len(piece)
    except zstandard.ZstdError:
        return None
    if not stream.eof or produced != claimed:
        return None
    length = max(length - len(stream.unused_data), pages.least_length(claimed))
    return Ref(offset, length, checksum(source.read(offset, length)))


class _Findings:
    """Rows in any order, with some twice and some missing, put back into whole lists."""

    def __init__(self) -> None:
        self._names: dict[int, str | None] = {}
        self._frames: dict[int, dict[str, Row]] = defaultdict(dict)
        self._others: dict[str, dict[bytes, Row]] = defaultdict(dict)

    def add_table(self, table: Table) -> None:
        """All that is known of a frame whose row is lost; a row that turns up replaces it."""
        head = table.head
        row = {"id": head["id"], "label": head["label"], "time": None, "digests": []}
        if "tolerance" in head:
            row["tolerance"] = head["tolerance"]
        self._add_frame(checked.natural(head["group"]), {**row, "table": list(table.ref)})

    def _add_frame(self, group: int, row: Row) -> None:
        checked.natural(row["table"][0])
        checked.expect(row["label"], str)
        self._frames[group][checked.expect(row["id"], str)] = row

    def add_row(self, name: str, row: Row) -> None:
        kind, _, group = name.partition("/")
        if name == GROUPS:
            named = None if row["name"] is None else checked.expect(row["name"], str)
            self._names[checked.natural(row["number"])] = named
        elif kind == "frames" or (kind == "supplements" and row["kind"] == "supersede"):
            self._add_frame(checked.natural(int(group)), row.get("frame", row))
        else:
            # Taken out first, so that a row that stands twice keeps its later place.
            self._others[name].pop(key := checked.dump(row), None)
            self._others[name][key] = row

    def rows(self) -> Iterator[NewRow]:
        for new, old in enumerate(sorted({*self._names, *self._frames})):
            yield GROUPS, {"name": self._names.get(old, f"recovered-{old}")}
            in_order = sorted(self._frames[old].values(), key=lambda row: row["table"][0])
            latest = {row["label"]: row for row in in_order}
            yield from ((f"frames/{new}", row) for row in latest.values())
            by_label = {label: position for position, label in enumerate(latest)}
            by_id: dict[Any, int] = {row["id"]: by_label[row["label"]] for row in in_order}
            for row in self._others[f"supplements/{old}"].values():
                if isinstance(row.get("id"), str) and row["id"] in by_id:
                    yield f"supplements/{new}", {**row, "position": by_id[row["id"]]}
            for kind in ("descriptions", "progress"):
                yield from (
                    (f"{kind}/{new}", row) for row in self._others[f"{kind}/{old}"].values()
                )
        yield from ((FILES, row) for row in self._others[FILES].values())
