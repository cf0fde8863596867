"""One history in a packed archive: its rows in the index."""

import contextlib
import functools
import threading
from bisect import bisect_left
from collections import defaultdict
from dataclasses import replace
from typing import Any

from trajstore._base.fields import Counts
from trajstore._base.types import Description, FrameInfo
from trajstore._formats import checked, frame_json
from trajstore._formats.checked import Fault
from trajstore._formats.packed.frames import damage
from trajstore._formats.packed.frames.decoder import Decoder, lineage
from trajstore._formats.packed.frames.models import ModelStore
from trajstore._formats.packed.frames.reader import PackedFrame
from trajstore._formats.packed.frames.tables import Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.index import GROUPS, Index
from trajstore._formats.packed.log.pages import Ref
from trajstore._formats.protocol import GroupReader
from trajstore.errors import DamageError, StorageError


def group_numbers(index: Index, tables: Tables) -> dict[str | None, int]:
    """Each name's number. A name that stands twice was started anew, and the later one counts."""
    with checked.parsing(tables.source, "list of groups", None):
        names = [checked.fields(row)["name"] for row in index.rows(GROUPS)]
        return {
            name if name is None else checked.expect(name, str): number
            for number, name in enumerate(names)
        }


class PackedGroup(GroupReader):
    def __init__(self, name: str | None, index: Index, tables: Tables) -> None:
        self.name = name
        self._index = index
        self._tables = tables
        self._source = tables.source
        self.decoder = Decoder(tables)
        self._opened_schema: Ref | None = None
        self._lock = threading.Lock()
        self._supplements_read = 0
        self._superseded: dict[int, FrameInfo] = {}
        self._values: dict[str, list[Ref]] = defaultdict(list)
        self._amended: dict[str, dict[str, Any]] = defaultdict(dict)
        self._tags: dict[str, int] = {}
        self.bind(group_numbers(index, tables).get(name))

    def bind(self, number: int | None) -> None:
        self.number = number
        self._frames, self._supplements = f"frames/{number}", f"supplements/{number}"
        self.models = ModelStore(self._source, self._index, number or 0, self.name is not None)

    def __len__(self) -> int:
        return self._index.count(self._frames)

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        self._read_supplements()
        rows = self._index.rows(self._frames, start, stop)
        size = self._source.size()
        with checked.parsing(self._source, "index row", None):
            infos = [
                self._superseded.get(position) or parse_info(row, size)
                for position, row in enumerate(rows, start)
            ]
        return [replace(e, **self._amended[e.id]) if e.id in self._amended else e for e in infos]

    def _read_supplements(self) -> None:
        if self._supplements_read == self._index.count(self._supplements):
            return
        with self._lock, checked.parsing(self._source, "supplement", None):
            rows = self._index.rows(self._supplements, self._supplements_read)
            size, last = self._source.size(), len(self) - 1
            for row in map(checked.fields, rows):
                position = checked.natural(row["position"], last)
                if row["kind"] == "supersede":
                    self._superseded[position] = parse_info(row["frame"], size)
                elif row["kind"] == "values":
                    self._values[row["id"]].append(pages.ref(row["table"], size))
                    if row.get("exact"):
                        self._amended[row["id"]]["tolerance"] = None
                    if row.get("state"):
                        self._amended[row["id"]]["has_state"] = True
                elif row["kind"] == "tag":
                    self._tags[checked.expect(row["name"], str)] = position
                self._supplements_read += 1

    def tags(self) -> dict[str, int]:
        self._read_supplements()
        return dict(self._tags)

    def amendments(self) -> int:
        return self._index.count(self._supplements)

    def progress(self) -> Counts:
        with checked.parsing(self._source, "index row", None):
            rows = self._index.last(f"progress/{self.number}", 1)
            return frame_json.parse_counts(checked.fields(rows[0])["counts"] if rows else {})

    def descriptions(self) -> list[Description]:
        return self.models.descriptions()

    def open(self, info: FrameInfo, *, explain: bool = True) -> PackedFrame:
        self._read_supplements()
        report = functools.partial(self._explain, info) if explain else _as_it_is
        try:
            own = [self._tables.table(at) for at in (info.location, *self._values.get(info.id, ()))]
            contents = PackedFrame(self._tables, self.decoder, self.models, own, report)
        except Fault as fault:
            raise report(fault) from None
        if own[0].schema_ref != self._opened_schema:
            self._opened_schema = own[0].schema_ref
            self.decoder.keep_only({lineage(spec) for spec in contents.schema.tensors})
        return contents

    def _explain(self, info: FrameInfo, fault: Fault) -> DamageError:
        if self._source.is_stale():
            raise StorageError(f"{self._source.name}: it was replaced. Call `refresh()` to see it.")
        nearby = [info]
        with contextlib.suppress(DamageError):
            if fault.place:
                after = bisect_left(range(len(self)), fault.place[0], key=self._offset)
                nearby = self.infos(start := max(0, after - 1), start + damage.MOST_FRAMES)
        return damage.explain(fault, info, nearby, self._tables)

    def _offset(self, position: int) -> int:
        return int(self.info(position).location.offset)


def parse_info(row: Any, size: int) -> FrameInfo:
    return frame_json.parse_info(row, pages.ref(checked.fields(row)["table"], size))


def _as_it_is(fault: Fault) -> DamageError:
    return fault
