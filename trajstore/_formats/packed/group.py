"""One history in a packed archive: its rows in the index, and the writing of its frames."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from trajstore._base import limits
from trajstore._base.types import (
    Description,
    FrameInfo,
    ModelPart,
    NewFrame,
    Snapshot,
    weights_digest,
)
from trajstore._formats import frame_json
from trajstore._formats.packed.frames import damage
from trajstore._formats.packed.frames.decoder import Decoder
from trajstore._formats.packed.frames.encoder import FrameEncoder, lineage
from trajstore._formats.packed.frames.models import ModelStore
from trajstore._formats.packed.frames.reader import PackedFrame
from trajstore._formats.packed.frames.tables import Table, Tables
from trajstore._formats.packed.log import pages
from trajstore._formats.packed.log.appender import NOTE_MEMBER, Appender, Commit
from trajstore._formats.packed.log.index import GROUPS, Index
from trajstore._formats.packed.log.pages import Fault, Ref
from trajstore.errors import DamageError, StorageError


def group_numbers(index: Index, tables: Tables) -> dict[str | None, int]:
    """Each name's number. A name that stands twice was started anew, and the later one counts."""
    with pages.parsing(tables.source, "list of groups", None):
        names = [pages.fields(row)["name"] for row in index.rows(GROUPS)]
        return {
            name if name is None else pages.expect(name, str): number
            for number, name in enumerate(names)
        }


class PackedGroup:
    keeps_order = True

    def __init__(
        self, name: str | None, index: Index, tables: Tables, appender: Appender | None
    ) -> None:
        self.name = name
        self._index = index
        self._tables = tables
        self._source = tables.source
        self._appender = appender
        self._decoder = Decoder(tables)
        self._opened_schema: Ref | None = None
        self._lock = threading.Lock()
        self._supplements_read = 0
        self._superseded: dict[int, FrameInfo] = {}
        self._values: dict[str, list[Ref]] = defaultdict(list)
        self._amended: dict[str, dict[str, Any]] = defaultdict(dict)
        self._tags: dict[str, int] = {}
        self._bind(group_numbers(index, tables).get(name))

    def _bind(self, number: int | None) -> None:
        self.number = number
        self._frames, self._supplements = f"frames/{number}", f"supplements/{number}"
        self._models = ModelStore(self._source, self._index, number or 0, self.name is not None)

    def __len__(self) -> int:
        return self._index.count(self._frames)

    def info(self, position: int) -> FrameInfo:
        return self.infos(position, position + 1)[0]

    def infos(self, start: int = 0, stop: int | None = None) -> list[FrameInfo]:
        self._read_supplements()
        rows = self._index.rows(self._frames, start, stop)
        size = self._source.size()
        with pages.parsing(self._source, "index row", None):
            infos = [
                self._superseded.get(position) or parse_info(row, size)
                for position, row in enumerate(rows, start)
            ]
        return [replace(e, **self._amended[e.id]) if e.id in self._amended else e for e in infos]

    def _read_supplements(self) -> None:
        if self._supplements_read == self._index.count(self._supplements):
            return
        with self._lock, pages.parsing(self._source, "supplement", None):
            rows = self._index.rows(self._supplements, self._supplements_read)
            size, last = self._source.size(), len(self) - 1
            for row in map(pages.fields, rows):
                position = pages.natural(row["position"], last)
                if row["kind"] == "supersede":
                    self._superseded[position] = parse_info(row["frame"], size)
                elif row["kind"] == "values":
                    self._values[row["id"]].append(pages.ref(row["table"], size))
                    if row.get("exact"):
                        self._amended[row["id"]]["tolerance"] = None
                    if row.get("state"):
                        self._amended[row["id"]]["has_state"] = True
                elif row["kind"] == "tag":
                    self._tags[pages.expect(row["name"], str)] = position
                self._supplements_read += 1

    def tags(self) -> dict[str, int]:
        self._read_supplements()
        return dict(self._tags)

    def amendments(self) -> int:
        return self._index.count(self._supplements)

    def progress(self) -> Mapping[str, int]:
        with pages.parsing(self._source, "index row", None):
            rows = self._index.last(f"progress/{self.number}", 1)
            return pages.expect(pages.fields(rows[0])["counts"], dict) if rows else {}

    def newest(self) -> int:
        return len(self) - 1

    def descriptions(self) -> list[Description]:
        return self._models.descriptions()

    def accept(self, frame: NewFrame) -> None:
        pass

    def accept_model(self, part: ModelPart) -> None:
        pass

    def open(self, info: FrameInfo, *, explain: bool = True) -> PackedFrame:
        self._read_supplements()
        report = functools.partial(self._explain, info) if explain else _as_it_is
        try:
            own = [self._tables.table(at) for at in (info.location, *self._values.get(info.id, ()))]
            contents = PackedFrame(self._tables, self._decoder, self._models, own, report)
        except Fault as fault:
            raise report(fault) from None
        if own[0].schema_ref != self._opened_schema:
            self._opened_schema = own[0].schema_ref
            self._decoder.keep_only({lineage(spec) for spec in contents.schema.tensors})
        return contents

    def _explain(self, info: FrameInfo, fault: Fault) -> DamageError:
        if not getattr(self._source, "is_unchanged", lambda: True)():
            raise StorageError(f"{self._source.name}: it was replaced. Call `refresh()` to see it.")
        nearby = [info]
        with contextlib.suppress(DamageError):
            if fault.place:
                start = max(0, self._first_at_or_after(fault.place[0]) - 1)
                nearby = self.infos(start, start + damage.MOST_FRAMES)
        return damage.explain(fault, info, nearby, self._tables)

    def _first_at_or_after(self, offset: int) -> int:
        low, high = 0, len(self)
        while low < high:
            middle = (low + high) // 2
            if self.info(middle).location.offset < offset:
                low = middle + 1
            else:
                high = middle
        return low

    @contextlib.contextmanager
    def _commit(self, member: str) -> Iterator[Commit]:
        assert self._appender
        if self.number is None:
            self.start()
        with self._appender.commit(member.replace("#", str(self.number))) as commit:
            yield commit

    def start(self) -> None:
        """Give the name a new number, and so an empty history."""
        assert self._appender
        number = self._index.count(GROUPS)
        try:
            with self._appender.commit(NOTE_MEMBER) as commit:
                commit.rows.append((GROUPS, {"name": self.name, "number": number}))
        finally:
            if self._index.count(GROUPS) > number:  # also if only the sync after it failed
                self._bind(number)

    def _encoder(self, base: Ref | None, interval: int) -> FrameEncoder:
        previous: Table | None = None
        with contextlib.suppress(DamageError):  # then the history goes on with a keyframe
            if base:
                self._tables.schema(table := self._tables.table(base))
                previous = table
        return FrameEncoder(self._tables, self._decoder, previous, interval)

    def write_frame(self, frame: NewFrame, superseding: int | None) -> None:
        info, snapshot = frame.info, frame.snapshot
        before = self.info(len(self) - 1) if len(self) else frame.base
        encoder = self._encoder(before.location if before else None, frame.keyframe_interval)
        encoder.prepare(snapshot, frame.tolerance, frame.inherited_bounds, frame.compress)
        with self._commit("trajstore/g#/frames/{}/tensors.u8.uni") as commit:
            head: dict[str, Any] = {"id": info.id, "label": info.label, "group": self.number}
            if encoder.is_inexact:
                # Each error is relative to the values that it was made on.
                first, second = info.tolerance or 0, frame.tolerance or 0
                head["tolerance"] = first + second + first * second
            if frame.metadata:
                head["metadata"] = frame.metadata
            if snapshot.models:
                head["models"] = self._models.write(commit, snapshot.models, frame.store_models)
            table = encoder.write(commit, head)
            row = frame_json.info_row(info)
            written, specs = encoder.records, snapshot.schema.tensors
            decoded = weights_digest(specs, (one.digest for one in written))
            given = weights_digest(specs, (one.given_digest for one in written))
            row["digests"] = list(dict.fromkeys((decoded, given)))
            if "tolerance" in head:
                row["tolerance"] = head["tolerance"]
            if snapshot.schema.has_state:
                row["state"] = True
            row["table"] = list(table)
            if superseding is None:
                commit.rows.append((self._frames, row))
            else:
                self._supplement(commit, "supersede", superseding, frame=row)
        encoder.committed(table)

    def write_values(self, position: int, snapshot: Snapshot) -> None:
        info = self.info(position)
        encoder = self._encoder(info.location, limits.KEYFRAME_INTERVAL)
        encoder.prepare(snapshot)
        with self._commit("trajstore/g#/frames/{}/supplement.u8.uni") as commit:
            table = encoder.write(commit, {"id": info.id})
            exact = weights_digest(snapshot.schema.tensors, (r.digest for r in encoder.records))
            self._supplement(
                commit,
                "values",
                position,
                id=info.id,
                table=list(table),
                exact=exact in info.digests,
                state=snapshot.schema.has_state,
            )

    def write_tag(self, name: str, position: int) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            self._supplement(commit, "tag", position, id=self.info(position).id, name=name)

    def _supplement(self, commit: Commit, kind: str, position: int, **rest: Any) -> None:
        commit.rows.append((self._supplements, {"kind": kind, "position": position, **rest}))

    def write_model(self, part: ModelPart) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            self._models.write(commit, (part,), True)

    def write_progress(self, counts: Mapping[str, int]) -> None:
        with self._commit(NOTE_MEMBER) as commit:
            commit.rows.append((f"progress/{self.number}", {"counts": dict(counts)}))


def parse_info(row: Any, size: int) -> FrameInfo:
    return frame_json.parse_info(row, pages.ref(pages.fields(row)["table"], size))


def _as_it_is(fault: Fault) -> DamageError:
    return fault
